// What ORT's ROCm provider needs of HIP, beyond what the simulator has. A copy on a stream arrives
// only when that stream is waited for. Of the provider's own kernels, only float32 Neg runs.
#include <cstddef>
#include <cstring>
#include <deque>
#include <mutex>
#include <vector>

namespace {

constexpr int kHostToDevice = 1, kDeviceToHost = 2, kNoSuchKernel = 98;

struct Dim3 {
  unsigned x, y, z;
};

const void* negation;
thread_local void* launch_stream;

}  // namespace

extern "C" {

// The simulator's.
int hipMemcpyHtoDAsync(void* to, const void* from, size_t bytes, void* stream);
int hipMemcpyDtoHAsync(void* to, const void* from, size_t bytes, void* stream);
int hipMemcpyDtoDAsync(void* to, const void* from, size_t bytes, void* stream);
int hipMemsetD8Async(void* to, unsigned char value, size_t bytes, void* stream);
int hipStreamSynchronize(void* stream);
int hipGraphInstantiateWithFlags(void** executable, void* graph, unsigned long long flags);

int hipMemcpyAsync(void* to, const void* from, size_t bytes, int kind, void* stream) {
  if (!bytes) return 0;
  if (kind == kDeviceToHost) return hipMemcpyDtoHAsync(to, from, bytes, stream);
  if (kind != kHostToDevice) return hipMemcpyDtoDAsync(to, from, bytes, stream);
  // HIP has read pageable memory when it returns.
  static std::mutex mutex;
  static auto& staged = *new std::deque<std::vector<char>>;
  const std::lock_guard lock(mutex);
  const char* source = static_cast<const char*>(from);
  return hipMemcpyHtoDAsync(to, staged.emplace_back(source, source + bytes).data(), bytes, stream);
}

int hipMemcpyWithStream(void* to, const void* from, size_t bytes, int kind, void* stream) {
  const int status = hipMemcpyAsync(to, from, bytes, kind, stream);
  return status ? status : hipStreamSynchronize(stream);
}

int hipMemcpy(void* to, const void* from, size_t bytes, int kind) {
  return hipMemcpyWithStream(to, from, bytes, kind, nullptr);
}

int hipMemsetAsync(void* to, int value, size_t bytes, void* stream) {
  return hipMemsetD8Async(to, value, bytes, stream);
}

void __hipRegisterFunction(void*, const void* function, char*, const char* name) {
  if (std::strstr(name, "_UnaryElementWiseIffNS0_6OP_NegIf")) negation = function;
}

int __hipPushCallConfiguration(Dim3, Dim3, size_t, void* stream) {
  launch_stream = stream;
  return 0;
}

int __hipPopCallConfiguration(Dim3*, Dim3*, size_t*, void** stream) {
  *stream = launch_stream;
  return 0;
}

long negations = 0, lost_kernels = 0;

// It reads at once what its own stream has made, and writes when that is next waited for.
int hipLaunchKernel(const void* function, Dim3, Dim3, void** arguments, size_t, void* stream) {
  if (function != negation) return ++lost_kernels, kNoSuchKernel;
  ++negations;
  if (const int status = hipStreamSynchronize(stream)) return status;
  const float* input = *static_cast<float**>(arguments[0]);
  std::vector<float> output(input, input + *static_cast<int*>(arguments[3]));
  for (float& number : output) number = -number;
  return hipMemcpyAsync(*static_cast<float**>(arguments[1]), output.data(),
                        output.size() * sizeof(float), kHostToDevice, stream);
}

// None, so that the provider always sets its own.
int hipGetDevice(int* device) {
  *device = -1;
  return 0;
}

int hipMemGetInfo(size_t* free, size_t* total) {
  *free = *total = size_t{8} << 30;
  return 0;
}

int hipGraphInstantiate(void** executable, void* graph) {
  return hipGraphInstantiateWithFlags(executable, graph, 0);
}

const char* hipGetErrorName(int) { return "hipErrorOfTheSimulator"; }

// An event is the stream that it was last recorded on.
int hipEventCreateWithFlags(void*** event) {
  *event = new void* {};
  return 0;
}

int hipEventRecord(void** event, void* stream) {
  *event = stream;
  return 0;
}

int hipEventSynchronize(void** event) { return hipStreamSynchronize(*event); }
int hipStreamWaitEvent(void*, void** event) { return hipEventSynchronize(event); }

int hipEventDestroy(void** event) {
  delete event;
  return 0;
}

}  // extern "C"

// What ORT's ROCm provider needs of HIP, beyond what the simulator has. A copy on a stream arrives
// only when that stream is waited for. The provider's own kernels do not run: they are counted.
#include <cstddef>
#include <deque>
#include <mutex>
#include <vector>

extern "C" {

// The simulator's.
int hipMemcpyHtoDAsync(void* to, const void* from, size_t bytes, void* stream);
int hipMemcpyDtoHAsync(void* to, const void* from, size_t bytes, void* stream);
int hipMemcpyDtoDAsync(void* to, const void* from, size_t bytes, void* stream);
int hipMemsetD8Async(void* to, unsigned char value, size_t bytes, void* stream);
int hipStreamSynchronize(void* stream);
int hipGraphInstantiateWithFlags(void** executable, void* graph, unsigned long long flags);

long host_kernels = 0;

int hipLaunchKernel() {
  ++host_kernels;
  return 0;
}

int hipMemcpyAsync(void* to, const void* from, size_t bytes, int kind, void* stream) {
  constexpr int kHostToDevice = 1, kDeviceToHost = 2;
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

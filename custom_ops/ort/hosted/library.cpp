// Registers the Program op with ORT's own GPU providers, for wheels that take no plugin.
#include <deque>
#include <map>

#include "ort/hosted/kernel.h"

namespace kvfuse::ort {
namespace {

// A file names its nodes Program, Program_2 and so on, as each has a function body of its own.
// kvfuse/format/programs.py has the same limit.
constexpr int kMostPrograms = 256;

constexpr Host kHosts[] = {{"ROCMExecutionProvider", gpu::Vendor::kAmd, "enable_hip_graph"},
                           {"CUDAExecutionProvider", gpu::Vendor::kNvidia, "enable_cuda_graph"}};

struct ProgramOp : OrtCustomOp {
  using Self = const OrtCustomOp*;
  static const ProgramOp& of(Self op) { return *static_cast<const ProgramOp*>(op); }

  // With no host it is the CPU's, which is there to say why the session cannot open.
  ProgramOp(std::string op_name, const Host* gpu_host, const gpu::ProgramOptions& program_options)
      : OrtCustomOp{}, name(std::move(op_name)), host(gpu_host), options(program_options) {
    version = kApiWithParallelFor;
    GetName = [](Self op) { return of(op).name.c_str(); };
    GetExecutionProviderType = [](Self op) {
      return of(op).host ? of(op).host->provider : "CPUExecutionProvider";
    };
    GetInputTypeCount = GetOutputTypeCount = [](Self) { return size_t{1}; };
    GetInputType =
        GetOutputType = [](Self, size_t) { return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED; };
    GetInputCharacteristic =
        GetOutputCharacteristic = [](Self, size_t) { return INPUT_OUTPUT_VARIADIC; };
    GetInputMemoryType = [](Self, size_t) { return OrtMemTypeDefault; };
    GetVariadicInputMinArity = GetVariadicOutputMinArity = [](Self) { return 1; };
    GetVariadicInputHomogeneity = GetVariadicOutputHomogeneity = [](Self) { return 0; };
    GetStartVersion = [](Self) { return 1; };
    GetEndVersion = [](Self) { return INT32_MAX; };
    CreateKernelV2 = [](Self op, const OrtApi*, const OrtKernelInfo* info, void** created) {
      return guarded([&] {
        require(of(op).host,
                "this library runs the model on ROCMExecutionProvider or CUDAExecutionProvider, "
                "and the session has neither: it was not asked for, or did not load. For the CPU, "
                "register libkvfuse_cpu.so instead");
        *created = new HostedKernel(*of(op).host, info, of(op).options);
      });
    };
    KernelComputeV2 = [](void* kernel, OrtKernelContext* context) {
      return guarded([&] { static_cast<HostedKernel*>(kernel)->compute(context); });
    };
    KernelDestroy = [](void* kernel) { delete static_cast<HostedKernel*>(kernel); };
  }

  std::string name;
  const Host* host;
  const gpu::ProgramOptions& options;
};

// A kernel cannot see its session's options, so each choice of them has a domain. Sessions point
// into it, so it lives as long as the library.
struct Domain {
  explicit Domain(gpu::ProgramOptions program_options)
      : options(std::move(program_options)),
        handle(get<OrtCustomOpDomain*>(api->CreateCustomOpDomain, kHostedDomain)) {
    for (int number = 1; number <= kMostPrograms; ++number) {
      const std::string name = number == 1 ? "Program" : text("Program_", number);
      for (const Host& host : kHosts) ops.emplace_back(name, &host, options);
      ops.emplace_back(name, nullptr, options);
    }
    for (const ProgramOp& op : ops) check(api->CustomOpDomain_Add(handle, &op));
  }
  Domain(const Domain&) = delete;
  ~Domain() { api->ReleaseCustomOpDomain(handle); }

  gpu::ProgramOptions options;
  OrtCustomOpDomain* handle;
  std::deque<ProgramOp> ops;
};

void set_default(OrtSessionOptions* session, const char* key, const char* value) {
  if (config_entry(session, key).empty()) check(api->AddSessionConfigEntry(session, key, value));
}

}  // namespace

KVFUSE_EXPORT OrtStatus* RegisterCustomOps(OrtSessionOptions* session, const OrtApiBase* base) {
  if (OrtStatus* status = connect(base, kApiWithKernelAllocator, "GPU library")) return status;
  return guarded([&] {
    static std::mutex mutex;
    const gpu::ProgramOptions options = gpu::read_options(
        [&](const char* name) { return config_entry(session, text("ep.kvfuse.", name).c_str()); });
    static std::map<decltype(options.choices()), Domain> domains;
    // The arena grows by doubling, so in it the weights could take twice their size.
    set_default(session, "session.use_device_allocator_for_initializers", "1");
    set_default(session, "kvfuse.hosted", "1");  // tells KVCache that the kernels will run
    const std::lock_guard lock(mutex);
    check(api->AddCustomOpDomain(
        session, domains.try_emplace(options.choices(), options).first->second.handle));
  });
}

}  // namespace kvfuse::ort

// A vendor's runtime. HIP and the CUDA driver differ in their names and in a few calls.
#pragma once

#include <functional>
#include <memory>

#include "hip/core/params.h"
#include "runtime/device/search.h"

namespace kvfuse::gpu {

using Handle = void*;  // a stream, graph, module or function

// Device memory, mapped host memory, a module or a graph.
using Owned = std::unique_ptr<void, std::function<void(void*)>>;

struct Properties {
  Vendor vendor;
  int ordinal;
  std::string name, architecture;
  int wave_size, multiprocessors;
  bool overlaps_kernels = false;
  int shared_bytes = 64 << 10;             // the most of a block; every AMD chip has that much
  bool multiplies_asynchronously = false;  // whether its kernels get KVFUSE_ASYNCHRONOUS
};

struct Grid {
  int64_t x, y = 1;
};

struct BlockSize {
  int threads = kThreads;
  int shared_bytes = 0;  // beyond what the kernel declares
};

class Backend {
 public:
  template <class... Arguments>
  using Function = Library::Function<Arguments...>;

  virtual ~Backend() = default;

  const Library& library() const { return library_; }

  // Of HIP, or of the newest CUDA that the driver serves: 12080 is 12.8, and 70226015 is 7.2.26015.
  int version() const {
    int number = 0;
    call(Function<int*>(library_, is_amd_ ? "hipRuntimeGetVersion" : "cuDriverGetVersion"),
         &number);
    return number;
  }
  int major_version() const { return version() / (is_amd_ ? 10'000'000 : 1000); }
  std::string release() const {
    const int minor = is_amd_ ? version() / 100'000 % 100 : version() / 10 % 100;
    return text(is_amd_ ? "HIP " : "CUDA ", major_version(), '.', minor);
  }

  virtual std::vector<Properties> devices() = 0;
  virtual void make_current(int ordinal) = 0;
  virtual void launch(int ordinal, Handle kernel, Grid grid, BlockSize block, Handle stream,
                      void** arguments) = 0;
  virtual void allow_shared_bytes(Handle /*kernel*/, int /*bytes*/) {}
  virtual void prefer_shared_percent(Handle /*kernel*/, int /*percent*/) {}

  // Of the current device.
  size_t free_bytes() const {
    size_t unused = 0, total = 0;
    call(Function<size_t*, size_t*>(library_, second("MemGetInfo")), &unused, &total);
    return unused;
  }

  bool is_capturing(Handle stream) const {
    int status = 0;
    call(Function<Handle, int*>(library_, either("StreamIsCapturing")), stream, &status);
    return status != 0;
  }

  template <class Callee, class... Arguments>
  void call(const Callee& function, Arguments... arguments) const {
    if (const int status = function(arguments...))
      throw Error(text(function.name(), " failed: ", describe(status)));
  }

 protected:
  Backend(Vendor vendor, const Library& library);
  virtual std::string describe(int status) const = 0;

  Library library_;

 private:
  const bool is_amd_;
  std::string either(const char* name) const { return text(is_amd_ ? "hip" : "cu", name); }
  std::string second(const char* name) const { return either(name) + (is_amd_ ? "" : "_v2"); }

 public:
  // Destructors call these directly, not through `call`: they cannot report a failure.
  const Function<void**, size_t> allocate{library_, is_amd_ ? "hipMalloc" : "cuMemAlloc_v2"};
  const Function<void*> free{library_, is_amd_ ? "hipFree" : "cuMemFree_v2"};
  const Function<void**, size_t, unsigned> allocate_host{
      library_, is_amd_ ? "hipHostMalloc" : "cuMemHostAlloc"};
  const Function<void*> free_host{library_, is_amd_ ? "hipHostFree" : "cuMemFreeHost"};
  const Function<void*, const void*, size_t, Handle> upload{library_, second("MemcpyHtoDAsync")};
  const Function<void*, const void*, size_t, Handle> download{library_, second("MemcpyDtoHAsync")};
  const Function<void*, const void*, size_t, Handle> copy{library_, second("MemcpyDtoDAsync")};
  const Function<void*, unsigned char, size_t, Handle> fill{library_, either("MemsetD8Async")};
  const Function<Handle*, unsigned> create_stream{
      library_, is_amd_ ? "hipStreamCreateWithFlags" : "cuStreamCreate"};
  const Function<Handle> synchronise{library_, either("StreamSynchronize")};
  const Function<Handle, int> begin_capture{library_, second("StreamBeginCapture")};
  const Function<Handle, Handle*> end_capture{library_, either("StreamEndCapture")};
  const Function<Handle*, Handle, unsigned long long> instantiate{
      library_, either("GraphInstantiateWithFlags")};
  const Function<Handle, Handle> replay{library_, either("GraphLaunch")};
  const Function<Handle> destroy_graph{library_, either("GraphDestroy")};
  const Function<Handle> destroy_instance{library_, either("GraphExecDestroy")};
  const Function<Handle*, const void*> load_module{library_, either("ModuleLoadData")};
  const Function<Handle*, Handle, const char*> find_kernel{library_, either("ModuleGetFunction")};
  const Function<Handle> unload_module{library_, either("ModuleUnload")};
};

inline Backend::Backend(Vendor vendor, const Library& library)
    : library_(library), is_amd_(vendor == Vendor::kAmd) {}

// Each throws if the library lacks a function.
std::unique_ptr<Backend> open_hip(const Library& library);
std::unique_ptr<Backend> open_cuda(const Library& library);

}  // namespace kvfuse::gpu

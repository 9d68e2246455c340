#include "runtime/device/compiler.h"

#include <memory>
#include <vector>

namespace kvfuse::gpu {
namespace {

Library open(Vendor vendor) {
  if (vendor == Vendor::kAmd)
    return Library(vendor, {"libhiprtc.so", "libhiprtc.so.7", "libhiprtc.so.6"});
  return Library(vendor, {"libnvrtc.so.13", "libnvrtc.so.12"});
}

}  // namespace

Compiler::Compiler(Vendor vendor)
    : vendor_(vendor),
      library_(open(vendor)),
      prefix_(vendor == Vendor::kAmd ? "hiprtc" : "nvrtc") {
  library_.call(prefix_ + "Version", &major_, &minor_);
  if (vendor == Vendor::kNvidia)
    library_.preload_sibling(text("libnvrtc-builtins.so.", major_, '.', minor_));
}

std::string Compiler::compile(const std::string& source, const std::string& architecture) const {
  const bool is_amd = vendor_ == Vendor::kAmd;
  const std::string target = (is_amd ? "--offload-arch=" : "--gpu-architecture=") + architecture;
  std::vector options{target.c_str(), "-std=c++17", is_amd ? "-O3" : "-default-device"};
  // Or an array that a stage may leave unset keeps its registers all round the monokernel's loop.
  if (is_amd) options.push_back("-ftrivial-auto-var-init=zero");
  const char* const* no_headers = nullptr;
  void* program = nullptr;
  library_.call(prefix_ + "CreateProgram", &program, source.c_str(), "kvfuse.hip", 0, no_headers,
                no_headers);
  const Library::Function<void**> destroy(library_, prefix_ + "DestroyProgram");
  const std::unique_ptr<void*, const Library::Function<void**>&> owner(&program, destroy);

  const auto fetch = [&](const std::string& what) {
    size_t size = 0;
    library_.call(prefix_ + what + "Size", program, &size);
    std::string bytes(size, '\0');
    if (size) library_.call(prefix_ + what, program, bytes.data());
    return bytes;
  };
  const Library::Function<void*, int, const char**> build(library_, prefix_ + "CompileProgram");
  if (build(program, static_cast<int>(options.size()), options.data()) != 0)
    throw Error(text(version(), " could not compile the kernels for ", architecture, ":\n",
                     fetch("GetProgramLog").c_str()));
  return fetch(is_amd ? "GetCode" : "GetCUBIN");
}

}  // namespace kvfuse::gpu

#include "runtime/device/inventory.h"

#include <optional>

#include "runtime/device/rocblas_kernels.h"

namespace kvfuse::gpu {
namespace {

constexpr int kOldestCapability = 75, kOldestCuda = 12, kNewestCuda = 13;

const char* name_of(Vendor vendor) { return vendor == Vendor::kAmd ? "AMD" : "NVIDIA"; }

// A driver cannot load what a later CUDA has compiled.
std::vector<std::string> cuda_files(const char* name, const Backend& driver) {
  std::vector<std::string> files;
  for (int major = std::min(driver.major_version(), kNewestCuda); major >= kOldestCuda; --major)
    files.push_back(text(name, ".so.", major));
  return files;
}

std::string cuda_advice(const char* wheel, const Backend& driver) {
  if (driver.major_version() > kOldestCuda) return text("pip install --upgrade ", wheel);
  return text("the driver serves only ", driver.release(), ": pip install --upgrade ", wheel,
              "-cu12");
}

std::shared_ptr<Compiler> find_compiler(const Backend& runtime, const Properties& gpu) {
  const bool is_amd = gpu.vendor == Vendor::kAmd;
  require(is_amd || capability_of(gpu.architecture) >= kOldestCapability, gpu.name, " is ",
          gpu.architecture, ", and kvfuse needs sm_", kOldestCapability, " or later");
  require(is_amd || runtime.major_version() >= kOldestCuda, "the driver serves only ",
          runtime.release(), ", and kvfuse needs driver 525 or later");
  // The hipRTC that came with a runtime knows the chips that this runtime sees.
  const Search search =
      is_amd ? Search{gpu.vendor,
                      {"libhiprtc.so", text("libhiprtc.so.", runtime.major_version()),
                       "libhiprtc.so.7", "libhiprtc.so.6"},
                      "hiprtcCompileProgram",
                      runtime.library().path()}
             : Search{gpu.vendor, cuda_files("libnvrtc", runtime), "nvrtcGetSupportedArchs"};
  std::shared_ptr<Compiler> compiler;
  try {
    find_library(search, [&](const Library& library) {
      compiler = std::make_shared<Compiler>(gpu.vendor, library);
      compiler->require_target(gpu.architecture);
    });
  } catch (const Error& error) {
    throw Error(text(error.what(), " (", gpu.name, " needs it; ",
                     is_amd ? "it comes with ROCm" : cuda_advice("nvidia-cuda-nvrtc", runtime),
                     ")"));
  }
  return compiler;
}

struct Runtime {
  std::shared_ptr<Backend> backend;  // the last that opened
  std::vector<Properties> gpus;
  std::string problem;
};

Runtime find_runtime(Vendor vendor) {
  const bool is_amd = vendor == Vendor::kAmd;
  const Search search = is_amd ? Search{vendor,
                                        {"libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6"},
                                        "hipGetDevicePropertiesR0600"}
                               : Search{vendor, {"libcuda.so.1"}, "cuLaunchKernelEx"};
  Runtime found;
  try {
    find_library(search, [&](const Library& library) {
      found.backend = is_amd ? open_hip(library) : open_cuda(library);
      found.gpus = found.backend->devices();
      require(!found.gpus.empty(), "the runtime sees no GPU");
    });
  } catch (const Error& error) {
    found.problem = text(error.what(), " (it takes a GPU and ",
                         is_amd ? "ROCm 6 or later: from pip, at ROCM_PATH or in /opt/rocm"
                                : "NVIDIA's driver 525 or later",
                         ")");
  }
  return found;
}

void add_once(std::vector<Software>& list, Software added) {
  const auto is_same = [&](const Software& each) { return each.detail == added.detail; };
  if (std::none_of(list.begin(), list.end(), is_same)) list.push_back(std::move(added));
}

Inventory discover() {
  Inventory found;
  const auto note_missing = [&](Vendor vendor, const std::string& problem) {
    const std::string sentence = text(name_of(vendor), ": ", problem, ".");
    if (found.missing.find(sentence) == std::string::npos)
      found.missing += (found.missing.empty() ? "" : " ") + sentence;
  };
  for (const Vendor vendor : {Vendor::kAmd, Vendor::kNvidia}) {
    const auto [backend, gpus, problem] = find_runtime(vendor);
    if (gpus.empty()) note_missing(vendor, problem);
    if (backend) {
      const std::string release = gpus.empty() ? "" : backend->release() + ", ";
      found.software.push_back(
          {text(name_of(vendor), " runtime"), true, release + backend->library().path()});
    }
    for (const Properties& gpu : gpus) {
      found.has_gpu = true;
      const std::string kind = text(name_of(vendor), " compiler");
      try {
        const auto compiler = find_compiler(*backend, gpu);
        add_once(found.software,
                 {kind, true, text(compiler->version(), ", ", compiler->library().path())});
        found.devices.push_back(new Device(backend, compiler, gpu));
      } catch (const Error& error) {
        add_once(found.software, {kind, false, error.what()});
        note_missing(vendor, error.what());
      }
    }
  }
  if (!found.devices.empty()) found.missing.clear();
  return found;
}

}  // namespace

Device* Inventory::find(Vendor vendor, int ordinal) const {
  for (Device* device : devices) {
    if (device->properties().vendor == vendor && device->properties().ordinal == ordinal)
      return device;
  }
  return nullptr;
}

std::vector<Software> Inventory::all_software() const {
  std::vector<Software> all = software;
  for (const Device* device : devices) {
    const Vendor vendor = device->properties().vendor;
    const std::string kind = text(name_of(vendor), " BLAS");
    try {
      add_once(all, {kind, true, find_blas(*device).path()});
    } catch (const Error& error) {
      const std::string advice = vendor == Vendor::kAmd
                                     ? "install ROCm's hipblas, of a release that supports the GPU"
                                     : cuda_advice("nvidia-cublas", device->backend());
      add_once(all, {kind, false, text(error.what(), "; for faster prompts, ", advice)});
    }
  }
  return all;
}

const Inventory& inventory() {
  static const Inventory* const found = new Inventory(discover());
  return *found;
}

Library find_blas(const Device& device) {
  const Properties& gpu = device.properties();
  const Backend& runtime = device.backend();
  std::optional<Library> found;
  if (gpu.vendor == Vendor::kNvidia) {
    find_library({gpu.vendor, cuda_files("libcublas", runtime), "cublasGemmEx"},
                 [&](const Library& library) { found = library; });
    return *found;
  }
  // That of another ROCm would bring its own runtime, to which our streams mean nothing.
  const char* const own = runtime.major_version() < 7 ? "libhipblas.so.2" : "libhipblas.so.3";
  const Search search{
      gpu.vendor, {own, "libhipblas.so"}, "hipblasCreate", runtime.library().path()};
  find_library(search, [&](const Library& library) {
    const std::string linked = library.file_with("hipModuleLoadData");
    require(linked.empty() || linked == runtime.library().file_with("hipModuleLoadData"),
            library.path(), " belongs to another runtime, ", linked);
    require_rocblas_kernels(library, gpu.architecture);
    found = library;
  });
  return *found;
}

}  // namespace kvfuse::gpu

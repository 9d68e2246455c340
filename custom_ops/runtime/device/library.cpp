#include "runtime/device/library.h"

#include <dlfcn.h>
#include <link.h>

#include <cstdlib>
#include <filesystem>

namespace kvfuse::gpu {
namespace {

using Path = std::filesystem::path;

Path site_packages() {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(&site_packages), &info);
  return Path(info.dli_fname).parent_path().parent_path();
}

// The empty path stands for the loader's own search.
std::vector<Path> folders(Vendor vendor) {
  std::vector<Path> result;
  if (const char* root = std::getenv(vendor == Vendor::kAmd ? "ROCM_PATH" : "CUDA_PATH"))
    result = {Path(root) / "lib", Path(root) / "lib64"};
  result.emplace_back();
  if (vendor == Vendor::kAmd) {
    result.emplace_back("/opt/rocm/lib");
    return result;
  }
  for (const char* wheel : {"cu13", "cuda_nvrtc", "cublas"})
    result.push_back(site_packages() / "nvidia" / wheel / "lib");
  result.emplace_back("/usr/local/cuda/lib64");
  return result;
}

}  // namespace

Library::Library(Vendor vendor, const std::vector<std::string>& files) {
  std::string problem;
  for (const Path& folder : folders(vendor)) {
    for (const std::string& file : files) {
      handle_ = dlopen((folder / file).c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
      if (handle_) {
        link_map* map = nullptr;
        dlinfo(handle_, RTLD_DI_LINKMAP, &map);
        path_ = map->l_name;
        return;
      }
      std::error_code ignored;
      if (problem.empty() && !folder.empty() && std::filesystem::exists(folder / file, ignored))
        problem = dlerror();
    }
  }
  throw Error(problem.empty() ? files.front() + " was not found" : problem);
}

void Library::preload_sibling(const std::string& file) const {
  dlopen((Path(path_).parent_path() / file).c_str(), RTLD_NOW | RTLD_NODELETE);
}

bool Library::has(const std::string& name) const { return dlsym(handle_, name.c_str()); }

void* Library::symbol(const std::string& name) const {
  void* address = dlsym(handle_, name.c_str());
  require(address, path_, " has no ", name, "; it is too old");
  return address;
}

}  // namespace kvfuse::gpu

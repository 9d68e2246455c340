#include "runtime/device/library.h"

#include <dlfcn.h>
#include <link.h>

#include <filesystem>

namespace kvfuse::gpu {

Library::Library(void* handle) : handle_(handle) {
  link_map* map = nullptr;
  dlinfo(handle_, RTLD_DI_LINKMAP, &map);
  path_ = map->l_name;
}

std::string Library::release() const {
  std::error_code ignored;
  return std::filesystem::canonical(path_, ignored).filename();
}

void Library::preload_sibling(const std::string& file) const {
  dlopen((std::filesystem::path(path_).parent_path() / file).c_str(), RTLD_NOW | RTLD_NODELETE);
}

bool Library::has(const std::string& name) const { return dlsym(handle_, name.c_str()); }

std::string Library::file_with(const std::string& name) const {
  Dl_info info{};
  return dladdr(dlsym(handle_, name.c_str()), &info) ? info.dli_fname : "";
}

void* Library::symbol(const std::string& name) const {
  void* address = dlsym(handle_, name.c_str());
  require(address, path_, " has no ", name, "; it is too old");
  return address;
}

}  // namespace kvfuse::gpu

#include "runtime/device/search.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <set>

namespace kvfuse::gpu {
namespace {

namespace fs = std::filesystem;

struct Place {
  fs::path folder;  // if empty, the loader searches
  int flags = 0;
};

fs::path site_packages() {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(&site_packages), &info);
  return fs::path(info.dli_fname).parent_path().parent_path();
}

// ROCm's wheels keep the runtime in one tree, and the BLAS in another that is named for its chips.
void add_rocm_wheels(std::vector<Place>& places, const fs::path& packages) {
  std::set<fs::path> trees;
  std::error_code ignored;
  for (const fs::path& tree : fs::directory_iterator(packages, ignored)) {
    if (tree.filename().native().rfind("_rocm_sdk_libraries", 0) == 0) trees.insert(tree);
  }
  places.push_back({packages / "_rocm_sdk_core" / "lib"});
  for (const fs::path& tree : trees) places.push_back({tree / "lib"});
}

std::vector<Place> places_of(const Search& search) {
  const bool is_amd = search.vendor == Vendor::kAmd;
  std::vector<Place> places;
  if (const fs::path folder = fs::path(search.runtime).parent_path(); !folder.empty()) {
    places.push_back({folder});
    const fs::path tree = folder.lexically_normal().parent_path();
    if (tree.filename() == "_rocm_sdk_core") add_rocm_wheels(places, tree.parent_path());
  }
  places.push_back({{}, RTLD_NOLOAD});
  if (const char* root = std::getenv(is_amd ? "ROCM_PATH" : "CUDA_PATH"); root && *root) {
    for (const char* folder : {"lib", "lib64"}) places.push_back({fs::path(root) / folder});
  }
  if (is_amd) {
    add_rocm_wheels(places, site_packages());
  } else {
    for (const char* wheel : {"cu13", "cuda_nvrtc", "cublas"})
      places.push_back({site_packages() / "nvidia" / wheel / "lib"});
  }
  places.emplace_back();
  places.push_back({is_amd ? "/opt/rocm/lib" : "/usr/local/cuda/lib64"});
  return places;
}

}  // namespace

void find_library(const Search& search, const std::function<void(const Library&)>& take) {
  std::set<void*> offered;
  std::string problems;
  const auto note = [&](const std::string& problem) {
    if (problems.find(problem) == problems.npos)
      problems += (problems.empty() ? "" : "; ") + problem;
  };
  for (const auto& [folder, flags] : places_of(search)) {
    for (const std::string& file : search.files) {
      std::error_code ignored;
      if (!folder.empty() && !fs::exists(folder / file, ignored)) continue;
      void* const handle = dlopen((folder / file).c_str(), RTLD_NOW | RTLD_LOCAL | flags);
      if (!handle) {
        if (!folder.empty()) note(dlerror());
        continue;
      }
      const Library library(handle);
      if (!library.has(search.symbol)) {
        note(text(library.path(), " has no ", search.symbol, "; it is too old"));
        dlclose(handle);  // or the next would be linked with what this one has brought
        continue;
      }
      try {
        if (offered.insert(handle).second) return take(library);
      } catch (const Error& error) {
        note(error.what());
      }
    }
  }
  throw Error(problems.empty() ? search.files.front() + " was not found" : problems);
}

}  // namespace kvfuse::gpu

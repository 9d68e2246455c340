#include "runtime/device/rocblas_kernels.h"

#include <cstdlib>
#include <filesystem>

namespace kvfuse::gpu {
namespace {

namespace fs = std::filesystem;

// In the order of rocBLAS's tensile_host.cpp.
fs::path kernel_folder(const fs::path& rocblas) {
  if (const char* chosen = std::getenv("ROCBLAS_TENSILE_LIBPATH")) return chosen;
  std::error_code ignored;
  for (const char* place :
       {"../../Tensile/library", "library", "../rocblas/library", "../Tensile/library"}) {
    if (const fs::path folder = rocblas.parent_path() / place; fs::exists(folder, ignored))
      return folder;
  }
  return rocblas.parent_path() / "rocblas/library";
}

}  // namespace

void require_rocblas_kernels(const Library& hipblas, const std::string& architecture) {
  const fs::path rocblas = hipblas.file_with("rocblas_create_handle");
  if (rocblas.filename().native().find("rocblas") == std::string::npos) return;
  const std::string chip = architecture.substr(0, architecture.find(':'));
  fs::path folder = kernel_folder(rocblas);
  std::error_code ignored;
  if (fs::exists(folder / chip, ignored)) folder /= chip;
  for (const fs::path& file : fs::directory_iterator(folder, ignored)) {
    const std::string name = file.filename(), stem = name.substr(0, name.find('.'));
    for (const std::string& suffix : {"_lazy_" + chip, "_" + chip, std::string()}) {
      if (stem == "TensileLibrary" + suffix) return;
    }
  }
  throw Error(text("rocBLAS has no kernels for ", chip, " in ", folder.native()));
}

}  // namespace kvfuse::gpu

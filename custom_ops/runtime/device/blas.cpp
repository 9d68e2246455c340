#include "runtime/device/blas.h"

#include "runtime/device/inventory.h"

namespace kvfuse::gpu {
namespace {

constexpr size_t kWorkspaceBytes = size_t{32} << 20;  // what cuBLAS asks for on Hopper

struct Enumerators {
  int plain, transposed, compute_float, default_algorithm;
};
constexpr Enumerators kHipblas{111, 112, 2, 160}, kCublas{0, 1, 68, -1};

int type_code(DType type) { return type == DType::kFloat ? 0 : type == DType::kHalf ? 2 : 14; }

// ROCm 7 gave the _v2 function the plain name; before, the plain one took other enumerations.
const char* hip_gemm(const Library& library) {
  return library.has("hipblasGemmEx_v2") ? "hipblasGemmEx_v2" : "hipblasGemmEx";
}

}  // namespace

Blas::Blas(Device& device)
    : is_amd_(device.properties().vendor == Vendor::kAmd),
      library_(find_blas(device)),
      gemm_(library_, is_amd_ ? hip_gemm(library_) : "cublasGemmEx") {
  const Library::Function<Handle> destroy(library_,
                                          is_amd_ ? "hipblasDestroy" : "cublasDestroy_v2");
  Handle handle = nullptr;
  library_.call(is_amd_ ? "hipblasCreate" : "cublasCreate_v2", &handle);
  handle_ = {handle, destroy};
  if (!is_amd_) workspace_ = device.allocate(kWorkspaceBytes);
}

void Blas::send_to(const Stream& stream) {
  if (stream_ == stream.handle()) return;
  library_.call(is_amd_ ? "hipblasSetStream" : "cublasSetStream_v2", handle_.get(),
                stream.handle());
  // Without a workspace of ours, cuBLAS would allocate inside a captured step.
  if (workspace_)
    library_.call("cublasSetWorkspace_v2", handle_.get(), workspace_.get(), kWorkspaceBytes);
  stream_ = stream.handle();
}

void Blas::multiply(const Product& product) {
  const Enumerators& names = is_amd_ ? kHipblas : kCublas;
  const float one = 1, zero = 0;
  const int type = type_code(product.type);
  // In the BLAS's column-major terms, the result is weights^T * x.
  const int status =
      gemm_(handle_.get(), names.transposed, names.plain, product.columns, product.rows,
            product.depth, &one, product.weights, type, product.depth, product.x, type,
            product.depth, &zero, product.result, type_code(product.result_type),
            product.result_stride, names.compute_float, names.default_algorithm);
  require(status == 0, gemm_.name(), " failed with status ", status);
}

}  // namespace kvfuse::gpu

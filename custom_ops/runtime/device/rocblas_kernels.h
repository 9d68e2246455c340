// rocBLAS aborts the process at the first product on a chip that it has no kernels for.
#pragma once

#include "runtime/device/library.h"

namespace kvfuse::gpu {

// Looks where the rocBLAS behind `hipblas` will, and throws if it would find none.
void require_rocblas_kernels(const Library& hipblas, const std::string& architecture);

}  // namespace kvfuse::gpu

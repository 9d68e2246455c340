// hipBLAS or cuBLAS, for products with many rows.
#pragma once

#include <optional>

#include "runtime/device/device.h"

namespace kvfuse::gpu {

struct Product {
  DType type;               // of x and the weights
  const void *x, *weights;  // [rows][depth] and [columns][depth]
  int rows, columns, depth;
  DType result_type;  // float, or the same
  void* result;
  int result_stride;
};

class Blas {
 public:
  explicit Blas(Device& device);

  // Where the products from now on go.
  void send_to(const Stream& stream);

  // x times the transposed weights, summed in float.
  void multiply(const Product& product);

 private:
  const bool is_amd_;
  const Library library_;
  const Library::Function<Handle, int, int, int, int, int, const float*, const void*, int, int,
                          const void*, int, int, const float*, void*, int, int, int, int>
      gemm_;
  Owned workspace_, handle_;
  std::optional<Handle> stream_;
};

}  // namespace kvfuse::gpu

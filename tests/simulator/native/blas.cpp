// hipBLAS's general matrix product, column-major.
#include <cstdint>
#include <numeric>
#include <vector>

#include "api.h"
#include "memory.h"
#include "stream.h"

namespace simulator {
namespace {

constexpr int kPlain = 111, kTransposed = 112;
constexpr int kFloat = 0, kHalf = 2, kBFloat = 14;
constexpr int kComputeFloat = 2, kDefaultAlgorithm = 160;

struct Handle {
  Stream* stream = nullptr;
};

struct Matrix {
  const void* data;
  int type, stride;

  float at(size_t index) const {
    if (type == kFloat) return static_cast<const float*>(data)[index];
    if (type == kHalf) return static_cast<const _Float16*>(data)[index];
    return __builtin_bit_cast(float, uint32_t(static_cast<const uint16_t*>(data)[index]) << 16);
  }

  void check(int rows, int columns) const {
    require(stride >= rows, "a leading dimension below the number of rows");
    check_range(data, (size_t(columns - 1) * stride + rows) * (type == kFloat ? 4 : 2));
  }

  // As `count` consecutive vectors of `depth` floats, which are its columns or else its rows.
  std::vector<float> vectors(int count, int depth, bool are_columns) const {
    are_columns ? check(depth, count) : check(count, depth);
    std::vector<float> result;
    for (size_t i = 0; i < size_t(count); ++i) {
      for (size_t j = 0; j < size_t(depth); ++j)
        result.push_back(at(are_columns ? i * stride + j : j * stride + i));
    }
    return result;
  }
};

void store(void* data, int type, size_t index, float x) {
  const auto bits = __builtin_bit_cast(uint32_t, x);
  if (type == kFloat) static_cast<float*>(data)[index] = x;
  if (type == kHalf) static_cast<_Float16*>(data)[index] = _Float16(x);
  if (type == kBFloat)
    static_cast<uint16_t*>(data)[index] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace

EXPORT int hipblasCreate(Handle** handle) {
  return guarded([&] {
    forbid_in_capture("hipblasCreate");
    *handle = new Handle, ++usage.blas_handles;
  });
}

EXPORT int hipblasDestroy(Handle* handle) {
  return guarded([&] { delete handle, --usage.blas_handles; });
}

EXPORT int hipblasSetStream(Handle* handle, Stream* stream) {
  return guarded([&] { handle->stream = stream; });
}

EXPORT int hipblasGemmEx_v2(Handle* handle, int a_op, int b_op, int m, int n, int k,
                            const float* alpha, const void* a, int a_type, int a_stride,
                            const void* b, int b_type, int b_stride, const float* beta, void* c,
                            int c_type, int c_stride, int compute, int algorithm) {
  return guarded([&] {
    for (int op : {a_op, b_op}) require(op == kPlain || op == kTransposed, "a bad operation");
    require(a_type == b_type && (a_type == kFloat || a_type == kHalf || a_type == kBFloat),
            "A and B must have one floating-point type");
    require((c_type == kFloat || c_type == a_type) && compute == kComputeFloat &&
                algorithm == kDefaultAlgorithm && m > 0 && n > 0 && k > 0,
            "a kind of product that is not simulated");
    const auto run = [=, alpha = *alpha, beta = *beta] {
      const auto left = Matrix{a, a_type, a_stride}.vectors(m, k, a_op == kTransposed);
      const auto right = Matrix{b, b_type, b_stride}.vectors(n, k, b_op == kPlain);
      Matrix{c, c_type, c_stride}.check(m, n);
      for (size_t column = 0; column < size_t(n); ++column) {
        for (size_t row = 0; row < size_t(m); ++row) {
          const float* x = &left[row * k];
          const size_t index = column * c_stride + row;
          const float sum = std::inner_product(x, x + k, &right[column * k], 0.0f);
          store(c, c_type, index,
                alpha * sum + (beta ? beta * Matrix{c, c_type, c_stride}.at(index) : 0));
        }
      }
    };
    submit(handle->stream, {"gemm", run});
  });
}

}  // namespace simulator

// The weight of a Project or an Embed, where the model holds it. Nothing of it is ever copied
// whole.
#pragma once

#include "shared/tensor.h"

namespace kvfuse::cpu {

enum class Format { kDense, kInt, kFloat8, kMxfp4 };

// A row of it makes one column of a product.
struct Matrix {
  Format format;
  DType type;  // of the scales, or without them of the numbers
  int rows, width;
  int bits, block, blocks;  // a dense row is one block
  int64_t row_bytes, scale_row_bytes, zero_row_bytes;
  const uint8_t *data, *scales, *zeros;
  bool zeros_are_floats;
  int zeros_a_row;  // with the padding to a whole byte
};

struct MatrixSettings {
  // Throws unless the tensors are what the settings say.
  Matrix check(const Tensor& weight, const Tensor& scales, const Tensor& zero_points) const;

  int64_t in_features, out_features, bits, block_size;
  std::string format;
};

}  // namespace kvfuse::cpu

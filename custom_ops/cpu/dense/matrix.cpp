#include "cpu/dense/matrix.h"

#include "generated/ops.h"

namespace kvfuse::cpu {
namespace {

int size(const char* name, int64_t value) {
  require(value > 0 && value <= kMostFeatures, name, " is ", value, ", not from 1 to ",
          kMostFeatures);
  return static_cast<int>(value);
}

Format format_of(const MatrixSettings& settings, const Tensor& scales, const Tensor& zero_points) {
  const std::string& name = settings.format;
  const int64_t bits = settings.bits;
  const bool is_int = name == "int" && (bits == 2 || bits == 4 || bits == 8);
  const bool is_float8 = name == "fp8" && bits == 8;
  const bool is_mxfp4 = name == "mxfp4" && bits == 4 && settings.block_size == 32;
  require((is_int || is_float8 || is_mxfp4) && settings.block_size * bits % 8 == 0,
          "there is no weight format ", name, " with blocks of ", settings.block_size, " codes of ",
          bits, " bits");
  require(is_int || !zero_points, "a weight in ", name, " has no zero_points");
  require(is_mxfp4 == (scales.type == DType::kUint8), "uint8 scales go with the format mxfp4");
  return is_int ? Format::kInt : is_float8 ? Format::kFloat8 : Format::kMxfp4;
}

}  // namespace

Matrix MatrixSettings::check(const Tensor& weight, const Tensor& scales,
                             const Tensor& zero_points) const {
  Matrix matrix{};
  matrix.rows = size("out_features", out_features);
  matrix.width = size("in_features", in_features);
  matrix.data = weight.as<uint8_t>();
  require(bool(scales) == (weight.type == DType::kUint8), "scales go with a uint8 weight");
  if (!scales) {
    require(!zero_points, "zero_points go with scales");
    expect_shape("weight", weight, {out_features, in_features});
    matrix.format = Format::kDense;
    matrix.type = weight.type;
    matrix.bits = 8 * static_cast<int>(size_of(weight.type));
    matrix.block = matrix.width, matrix.blocks = 1;
    matrix.row_bytes = in_features * size_of(weight.type);
    return matrix;
  }
  matrix.block = size("block_size", block_size);
  matrix.format = format_of(*this, scales, zero_points);
  matrix.type = scales.type;
  matrix.bits = static_cast<int>(bits);
  matrix.blocks = static_cast<int>(ceil_div(in_features, block_size));
  matrix.row_bytes = matrix.blocks * block_size * bits / 8;
  matrix.scales = scales.as<uint8_t>();
  matrix.zeros = zero_points.as<uint8_t>();
  matrix.zeros_are_floats = zero_points.type == DType::kFloat;
  const int64_t zeros = matrix.zeros_are_floats ? matrix.blocks : ceil_div(matrix.blocks * bits, 8);
  matrix.zeros_a_row = static_cast<int>(matrix.zeros_are_floats ? zeros : zeros * 8 / bits);
  matrix.scale_row_bytes = matrix.blocks * size_of(scales.type);
  matrix.zero_row_bytes = zeros * size_of(zero_points.type);
  expect_shape("weight", weight, {out_features, matrix.blocks, block_size * bits / 8});
  expect_shape("scales", scales, {out_features, matrix.blocks});
  expect_shape("zero_points", zero_points, {out_features, zeros});
  return matrix;
}

}  // namespace kvfuse::cpu

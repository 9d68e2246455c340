// The weight of a Project or an Embed, checked against the node's attributes.
#pragma once

#include "runtime/stage.h"

namespace kvfuse::gpu {

class Weights {
 public:
  Weights(Builder& builder, const Node& node);

  WeightParams params() const {
    return {data_.data, scales_.data, zero_points_.as<unsigned char>()};
  }
  bool is_quantised() const { return bool(scales_); }
  DType type() const { return is_quantised() ? scales_.type : data_.type; }
  // The kernels' Dense or Quantised.
  const std::string& format() const { return format_; }

  const int in_features, out_features;

 private:
  const Operand &data_, &scales_, &zero_points_;
  std::string format_;
};

// Kernels read these before the previous kernel has ended, so they must be constants.
const Operand& read_constant(Builder& builder, ValueId id, const Shape& shape);

}  // namespace kvfuse::gpu

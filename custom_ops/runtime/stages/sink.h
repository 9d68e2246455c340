// Where a kernel's result goes: through the Pointwise node that was folded into it, if any.
#pragma once

#include "generated/gpu_ops.h"

namespace kvfuse::gpu {

class Sink {
 public:
  // `made` are the one or two values that the kernel has in registers; `tail` may be null.
  // Unless `is_stored`, the result only has a shape.
  Sink(Builder& builder, const std::vector<ValueId>& made, const Node* tail, bool is_stored = true);

  // The kernels' Sink.
  const std::string& form() const { return form_; }
  static std::string converting_to(DType type);

  const Operand& output() const { return output_; }
  bool has_formula() const { return !operands_.empty(); }

  void infer(const Shape& shape);
  SinkParams params() const;

 private:
  Operand& output_;
  std::vector<const Operand*> operands_;  // null where the kernel makes it
  std::string form_;
};

}  // namespace kvfuse::gpu

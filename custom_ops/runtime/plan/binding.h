// Gives a plan's operands their shapes and addresses: constants once, inputs and outputs each step.
#pragma once

#include <optional>

#include "runtime/plan/builder.h"

namespace kvfuse::gpu {

// Allocates an output, or throws OutputRefused if the caller bound it with another shape.
using Allocate = std::function<void*(size_t index, const Shape& shape)>;

struct Refusal {
  const Operand* output;
  std::string message;
};

// Returns their memory. It needs the device entered.
std::vector<Owned> upload_constants(Device& device, const Stream& stream, Builder& plan);

class Binder {
 public:
  Binder(Builder& plan, FeedSlots& slots);

  // Also works out every other shape. Like `bind_outputs`, it must be called outside the device.
  void bind_inputs(Device& device, const Stream& stream, const std::vector<Tensor>& inputs);
  // Returns the refusal of the earliest stage's output, if any was refused.
  std::optional<Refusal> bind_outputs(const Allocate& allocate);

  // Lets `work` overwrite the operands and the slots, and then binds them as they were.
  void lend(const std::function<void()>& work);

 private:
  void infer(bool is_reshaped);
  bool keeps_shapes(size_t stage);

  Builder& plan_;
  FeedSlots& slots_;
  std::vector<size_t> fed_stages_;  // those that read an input which has a slot
  bool is_inferred_ = false;        // whether the shapes follow from the inputs'
};

}  // namespace kvfuse::gpu

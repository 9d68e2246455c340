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

// Returns their memory. It needs the device entered; the other two must be called outside it.
std::vector<Owned> upload_constants(Device& device, const Stream& stream, Builder& plan);

// Also works out every other shape.
void bind_inputs(Device& device, const Stream& stream, Builder& plan, FeedSlots& slots,
                 const std::vector<Tensor>& inputs);

// After the operands have been lent out and put back.
void bind_again(Builder& plan, FeedSlots& slots);

// Returns the refusal of the earliest stage's output, if any was refused.
std::optional<Refusal> bind_outputs(Builder& plan, FeedSlots& slots, const Allocate& allocate);

}  // namespace kvfuse::gpu

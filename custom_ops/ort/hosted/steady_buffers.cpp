#include "ort/hosted/steady_buffers.h"

namespace kvfuse::ort {
namespace {

constexpr int64_t kLargestCopy = 32 << 20;  // bytes: a large batch's logits
constexpr size_t kCacheRank = 4;

bool is_worth_copying(const Tensor& tensor) {
  return tensor.shape.rank() < kCacheRank && tensor.bytes() && tensor.bytes() <= kLargestCopy;
}

}  // namespace

SteadyBuffers::SteadyBuffers(gpu::Device& device, const gpu::Builder& plan) : device_(device) {
  for (const gpu::ValueId id : plan.graph().inputs) inputs_.emplace_back(plan.operands[id]);
  for (const gpu::ValueId id : plan.graph().outputs) outputs_.emplace_back(plan.operands[id]);
}

SteadyBuffers::~SteadyBuffers() {
  try {
    const auto entered = device_.enter();
    inputs_.clear();
    outputs_.clear();
  } catch (const Error&) {  // At exit the runtime may be gone, and its memory with it.
  }
}

std::vector<Tensor> SteadyBuffers::take_inputs(std::vector<Tensor> given) {
  for (size_t index = 0; index < given.size(); ++index) {
    Port& port = inputs_[index];
    Tensor& tensor = given[index];
    const bool has_moved =
        port.given && port.given.shape == tensor.shape && port.given.data != tensor.data;
    port.given = tensor;
    if (!port.may_pass || !is_worth_copying(tensor) || !(port.passes |= has_moved)) continue;
    tensor.data = buffer_of(port);
    const auto entered = device_.enter();
    device_.stream().copy(tensor.data, port.given.data, tensor.bytes());
  }
  return given;
}

void* SteadyBuffers::place_output(size_t index, const Tensor& given) {
  Port& port = outputs_[index];
  port.given = given;
  port.passes = port.may_pass && is_worth_copying(given);
  if (!port.passes) return given.data;
  for (Port& input : inputs_) {
    // A state that is written in place stays where its owner keeps it.
    if (input.given.data == given.data) input.may_pass = port.passes = false;
  }
  return port.passes ? buffer_of(port) : given.data;
}

void SteadyBuffers::deliver() {
  const auto entered = device_.enter();
  for (const Port& port : outputs_) {
    if (port.passes) device_.stream().copy(port.given.data, port.buffer.get(), port.given.bytes());
  }
}

void* SteadyBuffers::buffer_of(Port& port) {
  if (port.bytes < port.given.bytes()) {
    const auto entered = device_.enter();
    port.buffer = device_.allocate(port.given.bytes());
    port.bytes = port.given.bytes();
  }
  return port.buffer.get();
}

}  // namespace kvfuse::ort

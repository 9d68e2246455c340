#include "runtime/plan/binding.h"

#include <utility>

namespace kvfuse::gpu {
namespace {

constexpr uintptr_t kVectorBytes = 16;

void check_alignment(const Operand& operand) {
  const bool is_loaded_in_vectors = operand.type != DType::kInt64 &&
                                    operand.type != DType::kInt32 && operand.type != DType::kBool;
  require(!is_loaded_in_vectors || reinterpret_cast<uintptr_t>(operand.data) % kVectorBytes == 0,
          operand.name, " is not aligned to ", kVectorBytes, " bytes");
}

bool differs_in_width_at_most(const Operand& operand, const Shape& shape) {
  return operand.is_only_fed() &&
         operand.shape.with(operand.shape.rank() - 1, shape.last()) == shape;
}

}  // namespace

std::vector<Owned> upload_constants(Device& device, const Stream& stream, Builder& plan) {
  std::vector<Owned> constants;
  for (size_t id = 0; id < plan.operands.size(); ++id) {
    Operand& operand = plan.operands[id];
    const Tensor& host = plan.value(id).tensor;
    if (!plan.value(id).is_constant || !operand.is_addressed) continue;
    if ((operand.data = plan.value(id).on_device)) {
      check_alignment(operand);
      int32_t value = 0;
      if (operand.needs_host_value) stream.download(&value, operand.data, sizeof value);
      operand.host_value = value;
      continue;
    }
    // Scales and zero points are copied in whole words.
    operand.data = constants.emplace_back(device.allocate(ceil_div(host.bytes(), 4) * 4)).get();
    stream.upload(operand.data, host.data, host.bytes());
    if (operand.needs_host_value && host.bytes()) operand.host_value = *host.as<int32_t>();
  }
  return constants;
}

Binder::Binder(Builder& plan, FeedSlots& slots) : plan_(plan), slots_(slots) {
  const auto is_fed = [&](const Node* node) {
    return std::any_of(node->inputs.begin(), node->inputs.end(),
                       [&](ValueId id) { return plan.operands[id].slot >= 0; });
  };
  for (size_t stage = 0; stage < plan.stages.size(); ++stage) {
    const std::vector<const Node*>& nodes = plan.nodes_of_stage[stage];
    if (std::any_of(nodes.begin(), nodes.end(), is_fed)) fed_stages_.push_back(stage);
  }
}

void Binder::bind_inputs(Device& device, const Stream& stream, const std::vector<Tensor>& inputs) {
  bool is_reshaped = !std::exchange(is_inferred_, false);
  for (size_t index = 0; index < inputs.size(); ++index) {
    Operand& operand = plan_.operands[plan_.graph().inputs[index]];
    const Shape& shape = inputs[index].shape;
    is_reshaped |= !(operand.shape == shape || differs_in_width_at_most(operand, shape));
    static_cast<Tensor&>(operand) = inputs[index];
    check_alignment(operand);
    // A bare total_sequence_length sizes the presents, so it is read before the step begins.
    if (operand.needs_host_value && operand.shape.elements() == 1) {
      int32_t value = 0;
      const auto entered = device.enter();
      stream.download(&value, operand.data, sizeof value);
      operand.host_value = value;
    }
    if (operand.slot >= 0) slots_.set(operand.slot, Step::slot_of(operand));
  }
  infer(is_reshaped);
}

// From one token to the next only the mask grows, which few stages see.
void Binder::infer(bool is_reshaped) {
  const auto keeps = [this](size_t stage) { return keeps_shapes(stage); };
  if (is_reshaped || !std::all_of(fed_stages_.begin(), fed_stages_.end(), keeps)) {
    ++plan_.reshapings;
    for (const auto& stage : plan_.stages) stage->infer();
  }
  plan_.steps = 1;
  for (const auto& stage : plan_.stages) plan_.steps = std::max(plan_.steps, stage->steps());
  is_inferred_ = true;
}

// Infers the stage again.
bool Binder::keeps_shapes(size_t stage) {
  const auto outcome = [&] {
    std::vector<Shape> shapes;
    for (const Node* node : plan_.nodes_of_stage[stage]) {
      for (const ValueId id : node->outputs) shapes.push_back(plan_.operands[id].shape);
    }
    return shapes;
  };
  const std::vector<Shape> before = outcome();
  plan_.stages[stage]->infer();
  return outcome() == before;
}

void Binder::lend(const std::function<void()>& work) {
  const std::vector<Operand> bound = plan_.operands;
  is_inferred_ = false, plan_.steps = 1;
  work();
  std::copy(bound.begin(), bound.end(), plan_.operands.begin());
  infer(true);
  for (const Operand& operand : plan_.operands) {
    if (operand.slot >= 0) slots_.set(operand.slot, Step::slot_of(operand));
  }
}

std::optional<Refusal> Binder::bind_outputs(const Allocate& allocate) {
  std::optional<Refusal> earliest;
  for (size_t index = 0; index < plan_.graph().outputs.size(); ++index) {
    Operand& output = plan_.operands[plan_.graph().outputs[index]];
    try {
      output.data = allocate(index, output.shape);  // It may enter the device.
      check_alignment(output);
      if (output.slot >= 0) slots_.set(output.slot, Step::slot_of(output));
    } catch (const OutputRefused& error) {
      if (!earliest || output.first_stage < earliest->output->first_stage)
        earliest = {&output, text(output.name, ": ", error.what())};
    }
  }
  return earliest;
}

}  // namespace kvfuse::gpu

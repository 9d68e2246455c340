#include "runtime/plan/binding.h"

namespace kvfuse::gpu {
namespace {

constexpr uintptr_t kVectorBytes = 16;

void check_alignment(const Operand& operand) {
  const bool is_loaded_in_vectors = operand.type != DType::kInt64 &&
                                    operand.type != DType::kInt32 && operand.type != DType::kBool;
  require(!is_loaded_in_vectors || reinterpret_cast<uintptr_t>(operand.data) % kVectorBytes == 0,
          operand.name, " is not aligned to ", kVectorBytes, " bytes");
}

void infer(Builder& plan) {
  plan.steps = 1;
  for (const auto& stage : plan.stages) {
    stage->infer();
    plan.steps = std::max(plan.steps, stage->steps());
  }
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

void bind_inputs(Device& device, const Stream& stream, Builder& plan, FeedSlots& slots,
                 const std::vector<Tensor>& inputs) {
  for (size_t index = 0; index < inputs.size(); ++index) {
    Operand& operand = plan.operands[plan.graph().inputs[index]];
    static_cast<Tensor&>(operand) = inputs[index];
    check_alignment(operand);
    // A bare total_sequence_length sizes the presents, so it is read before the step begins.
    if (operand.needs_host_value && operand.shape.elements() == 1) {
      int32_t value = 0;
      const auto entered = device.enter();
      stream.download(&value, operand.data, sizeof value);
      operand.host_value = value;
    }
    if (operand.slot >= 0) slots.set(operand.slot, Step::slot_of(operand));
  }
  infer(plan);
}

void bind_again(Builder& plan, FeedSlots& slots) {
  infer(plan);
  for (const Operand& operand : plan.operands) {
    if (operand.slot >= 0) slots.set(operand.slot, Step::slot_of(operand));
  }
}

std::optional<Refusal> bind_outputs(Builder& plan, FeedSlots& slots, const Allocate& allocate) {
  std::optional<Refusal> earliest;
  for (size_t index = 0; index < plan.graph().outputs.size(); ++index) {
    Operand& output = plan.operands[plan.graph().outputs[index]];
    try {
      output.data = allocate(index, output.shape);  // It may enter the device.
      check_alignment(output);
      if (output.slot >= 0) slots.set(output.slot, Step::slot_of(output));
    } catch (const OutputRefused& error) {
      if (!earliest || output.first_stage < earliest->output->first_stage)
        earliest = {&output, text(output.name, ": ", error.what())};
    }
  }
  return earliest;
}

}  // namespace kvfuse::gpu

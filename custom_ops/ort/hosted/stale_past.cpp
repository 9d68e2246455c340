#include "ort/hosted/stale_past.h"

#include "generated/ops.h"

namespace kvfuse::ort {
namespace {

using Home = gpu::Operand::Home;

constexpr size_t kQuery = 0, kPresentKey = 1;  // among Append's outputs
constexpr const char* kRemedy = "keep the cache on the GPU, as kvfuse.KVCache does";

}  // namespace

StalePast::StalePast(const gpu::Builder& plan) {
  for (const gpu::Node& node : plan.graph().nodes) {
    if (node.op != "Append" || node.input(ops::Append::kPages)) continue;
    const gpu::Operand& past = plan.operands[node.input(ops::Append::kPastKey)];
    const gpu::Operand& present = plan.operands[node.outputs[kPresentKey]];
    if (past.home != Home::kInput || present.home != Home::kOutput) continue;
    query_ = &plan.operands[node.outputs[kQuery]];
    past_ = &past, present_ = &present;
    return;
  }
}

// ORT 1.22 would copy the longer present past the end of that buffer. Some exports take a dummy
// past of one slot.
void StalePast::check_room() const {
  const int64_t slots = past_->shape[2], total = present_->shape[2];
  const bool is_exact = total - query_->shape[1] == slots;
  require(is_exact || slots <= 1 || total <= slots, total, " tokens exceed the ", slots,
          " slots of ", past_->name, ". Give a past of just the earlier tokens, or ", kRemedy);
}

void StalePast::check(gpu::Device& device) {
  if (!past_ || past_->data == present_->data || !past_->bytes()) return;
  check_room();
  const bool has_room = past_->shape == present_->shape, is_same_size = past_->shape == shape_;
  if (!has_room && !is_same_size) return;

  const int64_t slot_bytes = past_->shape[3] * size_of(past_->type);
  std::vector<char> before(past_->shape[2] * slot_bytes), after(before.size());
  {
    const auto entered = device.enter();
    device.download(before.data(), past_->data, before.size());
    device.download(after.data(), present_->data, after.size());
  }
  const auto changed = std::mismatch(before.begin(), before.end(), after.begin()).first;
  if (has_room && changed == before.end()) return;
  require(has_room || before != returned_, present_->shape[2], " tokens exceed the ",
          past_->shape[2], " slots of ", past_->name, "; make a larger cache");
  const int64_t first_written = (changed - before.begin()) / slot_bytes;
  require(
      !is_same_size || before != given_ || first_written <= first_written_, past_->name,
      " lacks the tokens of the step before. If it is a buffer in host memory that is also "
      "bound as the present: ONNX Runtime copies an input to the GPU only when it is bound, so ",
      kRemedy);
  shape_ = has_room ? past_->shape : Shape();
  given_ = std::move(before), returned_ = std::move(after);
  first_written_ = first_written;
}

}  // namespace kvfuse::ort

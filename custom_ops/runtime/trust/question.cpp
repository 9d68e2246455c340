#include "runtime/trust/question.h"

#include "runtime/trust/answers.h"
#include "runtime/trust/elements.h"

namespace kvfuse::gpu {
namespace {

constexpr int64_t kElementsReadTogether = 4096;
constexpr double kLargestHalf = 65504;

const std::map<std::string, Pose*> kPoses = {
    {"Append", pose_append},
    {"AppendLatent", pose_append_latent},
    {"AppendGroups", pose_append_groups},
    {"Attention", pose_attention},
    {"CandidateBlocks", pose_candidate_blocks},
    {"CandidateLogits", pose_indexer},
    {"Embed", pose_embed},
    {"GatedDelta", pose_gated_delta},
    {"IndexTokens", pose_index_tokens},
    {"IndexerLogits", pose_indexer},
    {"LastToken", pose_last_token},
    {"LatentAttention", pose_latent_attention},
    {"Locate", pose_locate},
    {"LocateGroups", pose_locate_groups},
    {"LocatePages", pose_locate_pages},
    {"LocateStates", pose_locate_states},
    {"LocateWhole", pose_locate_whole},
    {"MarkovSample", pose_markov_sample},
    {"MergeStreams", pose_merge_streams},
    {"MixExperts", pose_mix_experts},
    {"MixStreams", pose_mix_streams},
    {"Norm", pose_norm},
    {"PackSlots", pose_pack_slots},
    {"Permute", pose_permute},
    {"PickTokens", pose_pick_tokens},
    {"Pointwise", pose_pointwise},
    {"Project", pose_project},
    {"ProjectExperts", pose_project_experts},
    {"ProjectHeads", pose_project_heads},
    {"RotaryAngles", pose_rotary},
    {"RotaryLookup", pose_rotary},
    {"RotateHeads", pose_rotate_heads},
    {"Route", pose_route},
    {"Sample", pose_sample},
    {"SampleRequests", pose_sample_requests},
    {"SelectTop", pose_select_top},
    {"ShortConv", pose_short_conv},
    {"SlotAttention", pose_slot_attention},
    {"WindowSlots", pose_window_slots},
};

Rounding rounding_of(const Builder& plan, const std::vector<const Node*>& nodes) {
  Rounding worst;
  for (const Node* node : nodes) {
    for (const auto* ids : {&node->inputs, &node->outputs}) {
      for (const ValueId id : *ids) {
        for (const DType type : {plan.value(id).tensor.type, plan.operands[id].type}) {
          if (type == DType::kBFloat) worst.precision = 0x1p-8;
          if (type == DType::kHalf) worst.largest = kLargestHalf;
        }
      }
    }
  }
  return worst;
}

}  // namespace

Fill noise(ValueId seed, double spread) {
  return [=](int64_t index) {
    uint64_t bits = index + (uint64_t(seed) << 40);
    for (int round = 0; round < 3; ++round) bits = (bits ^ bits >> 29) * 0x9E3779B97F4A7C15;
    return (double(bits >> 32) * 0x1p-31 - 1) * std::sqrt(3) * spread;
  };
}

Question::Question(Device& device, const Builder& plan, const std::vector<const Node*>& nodes,
                   StepShape shape)
    : step(shape), rounded(rounding_of(plan, nodes)), device_(device), plan_(plan) {
  for (const Node* node : nodes) {
    if (node->op == "Append") is_paged_ |= node->input(ops::Append::kPages) != kOmitted;
    if (node->op == "ShortConv") is_paged_ |= node->input(ops::ShortConv::kOffsets) != kOmitted;
    if (node->op == "GatedDelta") is_paged_ |= node->input(ops::GatedDelta::kOffsets) != kOmitted;
    if (node->op == "Attention") is_paged_ |= node->input(ops::Attention::kPages) != kOmitted;
    if (node->op == "AppendLatent") is_paged_ |= node->input(ops::AppendLatent::kPages) != kOmitted;
    if (node->op == "LatentAttention")
      is_paged_ |= node->input(ops::LatentAttention::kPages) != kOmitted;
    if (node->op == "IndexTokens") is_paged_ |= node->input(ops::IndexTokens::kPages) != kOmitted;
  }
  for (const Node* node : nodes) {
    const auto pose = kPoses.find(node->op);
    if (pose == kPoses.end()) throw Unfit("it has no known answer");
    considered_ = {kOmitted};
    pose->second(*this, *node);
    for (const ValueId id : node->inputs) {
      if (!considered_.count(id)) throw Unfit("it has no known answer with " + operand(id).name);
    }
  }
}

const Shape* Question::shape_of(ValueId id) const {
  if (plan_.value(id).is_constant) return &operand(id).shape;
  if (const auto found = inputs_.find(id); found != inputs_.end()) return &found->second.shape;
  const auto found = answers_.find(id);
  return found == answers_.end() ? nullptr : &found->second.shape;
}

Elements Question::numbers(ValueId id, const Shape& shape, Fill fill) {
  if (id == kOmitted) return nullptr;
  considered_.insert(id);
  if (const Shape* settled = shape_of(id); settled && settled->elements() != shape.elements())
    throw Unfit(text(operand(id).name, " cannot have the shape ", shape));
  if (plan_.value(id).is_constant) return constant(id);
  const DType type = operand(id).type;
  if (answers_.count(id) && operand(id).taker()) {
    handed = id;
    return [this, type](int64_t at) { return Approximate{decode(type, handed_bytes.data(), at)}; };
  }
  if (const auto found = known_.find(id); found != known_.end()) return found->second;
  const int64_t count = shape.elements();
  const auto bytes = [=, made = std::make_shared<std::vector<char>>()]() -> std::vector<char>& {
    if (!made->empty()) return *made;
    made->resize(count * size_of(type));
    for (int64_t index = 0; index < count; ++index) encode(type, fill(index), made->data(), index);
    return *made;
  };
  inputs_[id] = {shape, bytes};
  return known_[id] = [=](int64_t at) { return Approximate{decode(type, bytes().data(), at)}; };
}

Elements Question::indices(ValueId id, const Shape& shape, Fill fill) {
  if (plan_.value(id).is_constant || known_.count(id))
    throw Unfit(operand(id).name + " cannot be made up");
  return numbers(id, shape, std::move(fill));
}

void Question::only_shape(ValueId id, const Shape& shape) {
  considered_.insert(id);
  if (id != kOmitted && !shape_of(id)) inputs_[id] = {shape, nullptr};
}

Elements Question::constant(ValueId id) {
  if (id == kOmitted) return nullptr;
  considered_.insert(id);
  return by_rows(kElementsReadTogether, [this, id](int64_t part) {
    const int64_t first = part * kElementsReadTogether, left = operand(id).shape.elements() - first;
    Row row;
    for (const double number : read_constant(id, first, std::min(left, kElementsReadTogether)))
      row.push_back({number});
    return row;
  });
}

std::vector<double> Question::read_constant(ValueId id, int64_t first, int64_t count) const {
  const Operand& from = operand(id);
  std::vector<char> bytes(count * size_of(from.type));
  device_.download(bytes.data(), from.as<char>() + first * size_of(from.type), bytes.size());
  std::vector<double> numbers(count);
  for (int64_t at = 0; at < count; ++at) numbers[at] = decode(from.type, bytes.data(), at);
  return numbers;
}

void Question::expect(ValueId id, const Shape& shape, Elements elements, ValueId buffer) {
  if (id == kOmitted) return;
  known_[id] = elements;
  answers_[id] = {shape, std::move(elements), buffer};
}

}  // namespace kvfuse::gpu

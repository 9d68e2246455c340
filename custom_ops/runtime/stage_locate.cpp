// Locate, RotaryAngles and RotaryLookup.
#include "runtime/stage.h"

namespace kvfuse::gpu {
namespace {

class Locate : public Stage {
  using In = LocateInputs;

 public:
  Locate(Builder& builder, const Node& node)
      : mask_(builder.feed(node.input(In::kMask))),
        seqlens_(builder.feed(node.input(In::kSeqlens))),
        total_length_(builder.host_scalar(node.input(In::kTotalLength))),
        position_ids_(builder.feed(node.input(In::kPositionIds))),
        position_limit_(builder.read(node.input(In::kPositionLimit))),
        spans_(builder.write(node.outputs[0])),
        positions_(builder.write(node.outputs[1])),
        occupied_(builder.write(node.outputs[2])),
        occupied_leaves_(builder.is_output(node.outputs[2])),
        occupied_is_read_(occupied_leaves_) {
    for (int index : {In::kMask, In::kPositionIds, In::kPositionLimit})
      expect_type(builder.value(node.input(index)), DType::kInt64);
    for (int index : {In::kSeqlens, In::kTotalLength})
      expect_type(builder.value(node.input(index)), DType::kInt32);
    for (ValueId id : node.inputs) inputs_.push_back(&builder.shape_of(id));
    for (const Node& other : builder.graph().nodes)
      occupied_is_read_ |=
          other.op == "Attention" && other.input(AttentionInputs::kOccupied) == node.outputs[2];
    const char* lengths = !mask_                        ? "kSeqlens"
                          : node.integer("mask_counts") ? "kMaskCount"
                                                        : "kMaskWidth";
    kernel_ = builder.kernel("locate", "LocateParams", text("Lengths::", lengths));
  }

  void infer() override {
    const auto total = static_cast<int32_t>(total_length_.host_value);
    const bool has_total = total_length_ && total_length_.shape.elements() == 1;
    step_ = check_locate(tensors(inputs_), has_total ? &total : nullptr);
    const int64_t batch = inputs_[In::kTokens]->shape[0];
    spans_.shape = {batch, 2};
    positions_.shape = {batch, step_.tokens};
    occupied_.shape = {batch, step_.capacity()};
  }

  void launch(const Step& step) const override {
    step.launch(
        kernel_, {spans_.shape[0]},
        LocateParams{step.feed(mask_), step.feed(seqlens_), step.feed(total_length_),
                     step.feed(position_ids_), position_limit_.as<long long>(), step_.tokens,
                     step_.past_length, spans_.as<Span>(), positions_.as<long long>(),
                     occupied_is_read_ ? occupied_.as<bool>() : nullptr, occupied_leaves_,
                     step.verdict});
  }

 private:
  std::vector<const Operand*> inputs_;
  const Operand &mask_, &seqlens_, &total_length_, &position_ids_, &position_limit_;
  Operand &spans_, &positions_, &occupied_;
  bool occupied_leaves_, occupied_is_read_;
  const Kernel* kernel_;
  StepSizes step_{};
};

class Rotary : public Stage {
 public:
  Rotary(Builder& builder, const Node& node)
      : is_lookup_(node.op == "RotaryLookup"),
        amplitude_(is_lookup_ ? 1 : node.real("amplitude")),
        positions_(builder.feed(node.input(0))),
        cos_source_(builder.read(node.input(1))),
        sin_source_(builder.read(node.input(is_lookup_ ? 2 : 1))),
        cos_(builder.write(node.outputs[0])),
        sin_(builder.write(node.outputs[1])),
        kernel_(builder.kernel("rotary", "RotaryParams",
                               is_lookup_ ? cos_source_.type : DType::kUndefined)) {
    expect_type(builder.value(node.input(0)), DType::kInt64);
    expect_type(builder.value(node.input(is_lookup_ ? 2 : 1)),
                is_lookup_ ? cos_source_.type : DType::kFloat);
  }

  void infer() override {
    const size_t rank = is_lookup_ ? 2 : 1;
    require(positions_.shape.rank() == 2, "the positions have shape ", positions_.shape);
    require(cos_source_.shape.rank() == rank && sin_source_.shape.rank() == rank &&
                cos_source_.shape.last() == sin_source_.shape.last(),
            "the rotary tables have shapes ", cos_source_.shape, " and ", sin_source_.shape);
    cos_.shape = sin_.shape = positions_.shape.with(2, cos_source_.shape.last());
  }

  void launch(const Step& step) const override {
    step.launch(kernel_, grid_for(cos_.shape.elements()),
                RotaryParams{step.feed(positions_), cos_source_.data, sin_source_.data, amplitude_,
                             std::min(cos_source_.shape[0], sin_source_.shape[0]),
                             positions_.shape.elements(), static_cast<int>(cos_.shape.last()),
                             cos_.as<float>(), sin_.as<float>(), step.verdict});
  }

 private:
  bool is_lookup_;
  float amplitude_;
  const Operand &positions_, &cos_source_, &sin_source_;
  Operand &cos_, &sin_;
  const Kernel* kernel_;
};

}  // namespace

std::unique_ptr<Stage> make_locate(Builder& builder, const Node& node) {
  return std::make_unique<Locate>(builder, node);
}

std::unique_ptr<Stage> make_rotary(Builder& builder, const Node& node) {
  return std::make_unique<Rotary>(builder, node);
}

}  // namespace kvfuse::gpu

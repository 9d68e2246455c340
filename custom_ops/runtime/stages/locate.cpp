// CheckOperands, Locate, LocatePages, RotaryAngles and RotaryLookup.
#include "hip/cache/params.h"
#include "runtime/stages/stages.h"

namespace kvfuse::gpu {
namespace {

class CheckOperands : public Stage {
 public:
  CheckOperands(Builder& builder, const Node& node)
      : heads_(node), checked_(builder.write(node.outputs[0])) {
    for (int index = 0; index < CheckOperandsInputs::kCount; ++index)
      inputs_.push_back(&builder.shape_of(node.input(index)));
  }

  void infer() override {
    check_operands(tensors(inputs_), heads_);
    const Shape& tokens = inputs_[CheckOperandsInputs::kTokens]->shape;
    checked_.shape = {tokens[0], tokens[1], 0};
  }

  void launch(const Step&) const override {}

 private:
  Heads heads_;
  std::vector<const Operand*> inputs_;
  Operand& checked_;
};

class Locate : public Stage {
  using In = LocateInputs;

 public:
  Locate(Builder& builder, const Node& node)
      : mask_(builder.feed(node.input(In::kMask))),
        seqlens_(builder.feed(node.input(In::kSeqlens))),
        total_length_(builder.host_scalar(node.input(In::kTotalLength))),
        position_ids_(builder.feed(node.input(In::kPositionIds))),
        query_seqlens_(builder.feed(node.input(In::kQuerySeqlens))),
        write_indices_(builder.feed(node.input(In::kWriteIndices))),
        nonpad_lengths_(builder.feed(node.input(In::kNonpadLengths))),
        bias_(builder.feed(node.input(In::kBias))),
        position_limit_(builder.read(node.input(In::kPositionLimit))),
        spans_(builder.write(node.outputs[0])),
        positions_(builder.write(node.outputs[1])),
        occupied_(builder.write(node.outputs[2])),
        mask_counts_(node.integer("mask_counts")),
        occupied_leaves_(builder.is_output(node.outputs[2])),
        occupied_is_read_(occupied_leaves_) {
    for (int index :
         {In::kMask, In::kPositionIds, In::kPositionLimit, In::kWriteIndices, In::kNonpadLengths})
      expect_type(builder.value(node.input(index)), DType::kInt64);
    for (int index : {In::kSeqlens, In::kTotalLength, In::kQuerySeqlens})
      expect_type(builder.value(node.input(index)), DType::kInt32);
    for (ValueId id : node.inputs) inputs_.push_back(&builder.shape_of(id));
    for (const Node& other : builder.graph().nodes)
      occupied_is_read_ |=
          other.op == "Attention" && other.input(AttentionInputs::kOccupied) == node.outputs[2];
    const char* lengths = seqlens_       ? "kSeqlens"
                          : !mask_       ? "kPast"
                          : mask_counts_ ? "kMaskCount"
                                         : "kMaskWidth";
    kernel_ = builder.kernel("locate", "LocateParams", text("Lengths::", lengths), bool(bias_),
                             node.integer("prompt_from_first") && !query_seqlens_);
  }

  void infer() override {
    const auto total = static_cast<int32_t>(total_length_.host_value);
    const bool has_total = total_length_ && total_length_.shape.elements() == 1;
    step_ = check_locate(tensors(inputs_), has_total ? &total : nullptr, mask_counts_);
    const int64_t batch = inputs_[In::kTokens]->shape[0];
    spans_.shape = {batch, 2};
    positions_.shape = {batch, step_.tokens};
    occupied_.shape = {batch, step_.capacity()};
  }

  void launch(const Step& step) const override {
    step.launch(
        kernel_, {spans_.shape[0]},
        LocateParams{step.feed(mask_), step.feed(seqlens_), step.feed(total_length_),
                     step.feed(position_ids_), step.feed(query_seqlens_), step.feed(write_indices_),
                     step.feed(nonpad_lengths_), step.feed(bias_), broadcast_of(position_ids_),
                     position_limit_.as<long long>(), step_.tokens, step_.past_length,
                     spans_.as<Span>(), positions_.as<long long>(),
                     occupied_is_read_ ? occupied_.as<bool>() : nullptr, occupied_leaves_,
                     (seqlens_ ? seqlens_ : mask_).home == Operand::Home::kInput, step.verdict});
  }

 private:
  std::vector<const Operand*> inputs_;
  const Operand &mask_, &seqlens_, &total_length_, &position_ids_;
  const Operand &query_seqlens_, &write_indices_, &nonpad_lengths_, &bias_, &position_limit_;
  Operand &spans_, &positions_, &occupied_;
  bool mask_counts_, occupied_leaves_, occupied_is_read_;
  const Kernel* kernel_;
  StepSizes step_{};
};

class LocatePages : public Stage {
  using In = LocatePagesInputs;

 public:
  LocatePages(Builder& builder, const Node& node)
      : offsets_(builder.feed(node.input(In::kOffsets))),
        past_lengths_(builder.feed(node.input(In::kPastLengths))),
        pages_(builder.feed(node.input(In::kPages))),
        position_limit_(builder.read(node.input(In::kPositionLimit))),
        spans_(builder.write(node.outputs[0])),
        positions_(builder.write(node.outputs[1])),
        token_axis_(node.integer("token_axis")),
        kernel_(builder.kernel("locate_pages", "LocatePagesParams")) {
    for (int index : {In::kOffsets, In::kPastLengths, In::kPages})
      expect_type(builder.value(node.input(index)), DType::kInt32);
    expect_type(builder.value(node.input(In::kPositionLimit)), DType::kInt64);
    for (ValueId id : node.inputs) inputs_.push_back(&builder.shape_of(id));
  }

  void infer() override {
    sizes_ = check_locate_pages(tensors(inputs_), token_axis_);
    spans_.shape = {sizes_.batch, 2};
    positions_.shape = {1, sizes_.tokens};
  }

  void launch(const Step& step) const override {
    step.launch(kernel_, {sizes_.batch},
                LocatePagesParams{step.feed(offsets_), step.feed(past_lengths_), step.feed(pages_),
                                  position_limit_.as<long long>(), sizes_, spans_.as<Span>(),
                                  positions_.as<long long>(), step.verdict});
  }

 private:
  std::vector<const Operand*> inputs_;
  const Operand &offsets_, &past_lengths_, &pages_, &position_limit_;
  Operand &spans_, &positions_;
  int64_t token_axis_;
  const Kernel* kernel_;
  PagedSizes sizes_{};
};

// Inputs: the positions; the usual source; the long one; attention_mask; total_sequence_length.
// A source is two tables, or one list of frequencies.
class Rotary : public Stage {
  struct Source {
    const Operand &cos, &sin;
    float amplitude;

    RotarySource params() const {
      return {cos.data, sin.data, std::min(cos.shape[0], sin.shape[0]), amplitude};
    }
  };

 public:
  Rotary(Builder& builder, const Node& node)
      : is_lookup_(node.op == "RotaryLookup"),
        positions_(builder.feed(node.input(0))),
        usual_(source(builder, node, 1, "amplitude")),
        beyond_(source(builder, node, is_lookup_ ? 3 : 2, "long_amplitude")),
        mask_(builder.feed(node.input(is_lookup_ ? 5 : 3))),
        total_length_(builder.host_scalar(node.input(is_lookup_ ? 6 : 4))),
        switch_above_(node.integer("switch_above")),
        cos_(builder.write(node.outputs[0])),
        sin_(builder.write(node.outputs[1])) {
    expect_type(builder.value(node.input(0)), DType::kInt64);
    expect_type(builder.value(node.input(is_lookup_ ? 6 : 4)), DType::kInt32);
    const DType type = is_lookup_ ? usual_.cos.type : DType::kFloat;
    for (int index = 1; index <= (is_lookup_ ? 4 : 2); ++index)
      expect_type(builder.value(node.input(index)), type);
    const char* rule = !beyond_.cos             ? "kNever"
                       : mask_ || total_length_ ? "kOnLength"
                                                : "kOnPositions";
    kernel_ = builder.kernel("rotary", "RotaryParams", is_lookup_ ? type : DType::kUndefined,
                             text("Switch::", rule));
  }

  void infer() override {
    require(positions_.shape.rank() == 2, "the positions have shape ", positions_.shape);
    require(!mask_ || mask_.shape.rank() == 2, "attention_mask has shape ", mask_.shape);
    require(total_length_.shape.elements() == 1, "total_sequence_length must hold one number");
    check(usual_);
    if (beyond_.cos) check(beyond_);
    cos_.shape = sin_.shape = positions_.shape.with(2, usual_.cos.shape.last());
  }

  void launch(const Step& step) const override {
    step.launch(kernel_, grid_for(cos_.shape.elements()),
                RotaryParams{step.feed(positions_), step.feed(mask_ ? mask_ : total_length_),
                             usual_.params(), beyond_.params(), switch_above_,
                             positions_.shape.elements(), static_cast<int>(cos_.shape.last()),
                             cos_.as<float>(), sin_.as<float>(), step.verdict});
  }

 private:
  Source source(Builder& builder, const Node& node, int first, const char* amplitude) const {
    return {builder.read(node.input(first)), builder.read(node.input(first + is_lookup_)),
            is_lookup_ ? 1 : node.real(amplitude)};
  }

  void check(const Source& source) const {
    for (const Operand* table : {&source.cos, &source.sin})
      require(table->shape.rank() == (is_lookup_ ? 2 : 1) &&
                  table->shape.last() == usual_.cos.shape.last(),
              "the rotary tables have shapes ", usual_.cos.shape, " and ", table->shape);
  }

  bool is_lookup_;
  const Operand& positions_;
  Source usual_, beyond_;
  const Operand &mask_, &total_length_;
  int64_t switch_above_;
  Operand &cos_, &sin_;
  const Kernel* kernel_;
};

}  // namespace

std::unique_ptr<Stage> make_locate(Builder& builder, const Node& node) {
  if (node.op == "CheckOperands") return std::make_unique<CheckOperands>(builder, node);
  if (node.op == "LocatePages") return std::make_unique<LocatePages>(builder, node);
  return std::make_unique<Locate>(builder, node);
}

std::unique_ptr<Stage> make_rotary(Builder& builder, const Node& node) {
  return std::make_unique<Rotary>(builder, node);
}

}  // namespace kvfuse::gpu

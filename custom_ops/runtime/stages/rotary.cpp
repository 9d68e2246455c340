// RotaryAngles and RotaryLookup: the cosines and sines of a step's positions.
#include "generated/gpu_ops.h"
#include "hip/cache/params.h"

namespace kvfuse::gpu {
namespace {

// A source is two tables, or one list of frequencies.
class Rotary : public RepeatableStage {
  using Lookup = ops::RotaryLookup;
  using Angles = ops::RotaryAngles;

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
        positions_(builder.feed(node.input(Lookup::kPositions))),
        usual_(source(builder, node, place(Lookup::kCosTable, Angles::kFrequencies), "amplitude")),
        beyond_(source(builder, node, place(Lookup::kLongCosTable, Angles::kLongFrequencies),
                       "long_amplitude")),
        mask_(builder.feed(node.input(place(Lookup::kAttentionMask, Angles::kAttentionMask)))),
        total_length_(builder.host_scalar(
            node.input(place(Lookup::kTotalSequenceLength, Angles::kTotalSequenceLength)))),
        axes_(builder.read(node.input(place(Lookup::kAxes, Angles::kAxes)))),
        axes_needed_(axes_needed(builder.value(node.input(place(Lookup::kAxes, Angles::kAxes))))),
        switch_above_(node.integer("switch_above")),
        cos_(builder.write(node.outputs[0])),
        sin_(builder.write(node.outputs[1])) {
    const char* rule = !beyond_.cos             ? "kNever"
                       : mask_ || total_length_ ? "kOnLength"
                                                : "kOnPositions";
    kernel_ =
        builder.kernel("rotary", "RotaryParams", is_lookup_ ? usual_.cos.type : DType::kUndefined,
                       text("Switch::", rule));
  }

  void infer() override {
    const Shape& given = positions_.shape;
    require(axes_ ? given.rank() == 3 && given[0] >= axes_needed_ : given.rank() == 2,
            "the positions have shape ", given);
    require(!mask_ || mask_.shape.rank() == 2, "attention_mask has shape ", mask_.shape);
    require(total_length_.shape.elements() == 1, "total_sequence_length must hold one number");
    check(usual_);
    if (beyond_.cos) check(beyond_);
    const int64_t pairs = usual_.cos.shape.last();
    expect_shape("axes", axes_, {pairs});
    cos_.shape = sin_.shape = {given[given.rank() - 2], given.last(), pairs};
  }

  void launch(const Step& step) const override {
    step.launch(kernel_, grid_for(cos_.shape.elements()),
                RotaryParams{.positions = step.feed(positions_),
                             .length = step.feed(mask_ ? mask_ : total_length_),
                             .usual = usual_.params(),
                             .beyond = beyond_.params(),
                             .axes = axes_.as<long long>(),
                             .switch_above = switch_above_,
                             .axis_count = axes_ ? positions_.shape[0] : 1,
                             .tokens = cos_.shape[0] * cos_.shape[1],
                             .pairs = static_cast<int>(cos_.shape.last()),
                             .cos = cos_.as<float>(),
                             .sin = sin_.as<float>(),
                             .verdict = step.verdict});
  }

 private:
  int place(int in_lookup, int in_angles) const { return is_lookup_ ? in_lookup : in_angles; }

  static int64_t axes_needed(const Value& axes) {
    if (!axes.tensor) return 0;
    require(axes.is_constant && axes.tensor.shape.elements() > 0, "axes must be a constant");
    const auto* first = axes.tensor.as<int64_t>();
    if (!first) return 0;  // the plan that only decides what to claim has no data
    const auto [lowest, highest] = std::minmax_element(first, first + axes.tensor.shape.elements());
    require(*lowest >= 0 && *highest < INT32_MAX, "axes goes from ", *lowest, " to ", *highest);
    return *highest + 1;
  }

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
  const Operand &mask_, &total_length_, &axes_;
  int64_t axes_needed_, switch_above_;
  Operand &cos_, &sin_;
  const Kernel* kernel_;
};

}  // namespace

std::unique_ptr<Stage> make_rotary_angles(Builder& builder, const Node& node) {
  return std::make_unique<Rotary>(builder, node);
}

std::unique_ptr<Stage> make_rotary_lookup(Builder& builder, const Node& node) {
  return std::make_unique<Rotary>(builder, node);
}

}  // namespace kvfuse::gpu

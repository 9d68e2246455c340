// SelectTop and CandidateBlocks: the best k of each row, in rounds.
#include <utility>

#include "hip/sparse/params.h"
#include "runtime/stages/sparse.h"

namespace kvfuse::gpu {
namespace {

static_assert(kLargestGpuK <= kMostSelected);

class Select : public RepeatableStage {
  using In = SelectSettings;

 public:
  Select(Builder& builder, const Node& node)
      : of_blocks_(node.op == "CandidateBlocks"),
        settings_(node, of_blocks_),
        in_(builder, node, In::kCount, /*read=*/{In::kScores, In::kLabels}, /*fed=*/{In::kEnds}),
        ids_(builder.write(node.outputs.back())),
        resident_(resident_blocks(builder)) {
    require(settings_.k <= kLargestGpuK, "it selects ", settings_.k, "; the GPU's limit is ",
            kLargestGpuK);
    if (of_blocks_) {
      score_ = builder.bulk_kernel("score_blocks", "SelectParams", settings_.block_size);
    } else {
      values_ = &builder.write_activation(node.outputs[0]);
    }
    for (bool is_first : {false, true}) {
      const DType scores = is_first ? in_[In::kScores].type : DType::kFloat;
      rounds_[is_first][false] =
          builder.bulk_kernel("select_top", "SelectParams", scores, DType::kFloat, false, false);
      rounds_[is_first][true] = builder.bulk_kernel("select_top", "SelectParams", scores,
                                                    values_ ? values_->type : DType::kFloat,
                                                    !of_blocks_, settings_.sorted);
    }
  }

  void infer() override {
    settings_.check(in_.tensors());
    ids_.shape = with_last(in_[In::kScores], settings_.k);
    if (values_) values_->shape = ids_.shape;
  }

  // The blocks' scores, and each round's values and ids.
  int64_t scratch_bytes() const override {
    int64_t bytes = of_blocks_ ? bytes_of(first_width()) : 0;
    for (int width = first_width(); pieces(width) > 1; width = survivors(width, settings_.k))
      bytes += 2 * bytes_of(pieces(width) * settings_.k);
    return bytes;
  }

  void launch(const Step& step) const override {
    const Operand& scores = in_[In::kScores];
    const int rows = rows_of(scores), k = settings_.k;
    if (!rows) return;
    char* scratch = step.scratch;
    const auto take = [&](int width) { return std::exchange(scratch, scratch + bytes_of(width)); };
    int width = first_width();
    SelectParams p{.scores = scores.data,
                   .labels = in_[In::kLabels].as<int>(),
                   .stride = width,
                   .ends = step.feed(in_[In::kEnds]),
                   .columns = int(scores.shape.last()),
                   .block_size = settings_.block_size,
                   .k = k,
                   .round = 0,
                   .drops_lowest = of_blocks_,
                   .values = nullptr,
                   .ids = nullptr,
                   .verdict = step.verdict};
    if (of_blocks_) {
      p.values = take(width);
      step.launch(score_, {rows, shares(8 * resident_, rows, ceil_div(width, kThreads))}, p);
      p.scores = p.values;
    }
    for (; pieces(width) > 1; width = survivors(width, k), ++p.round) {
      const int stride = pieces(width) * k;
      p.values = take(stride), p.ids = take(stride);
      step.launch(rounds_[p.round == 0][false], {rows, pieces(width)}, p);
      p.scores = p.values, p.labels = static_cast<int*>(p.ids), p.stride = stride;
    }
    p.values = values_ ? values_->data : nullptr, p.ids = ids_.data;
    step.launch(rounds_[p.round == 0][true], {rows}, p);
  }

 private:
  static int pieces(int width) { return parts_of(width, kSelectPiece); }
  int first_width() const {
    return parts_of(int(in_[In::kScores].shape.last()), settings_.block_size);
  }
  int64_t bytes_of(int64_t width) const { return aligned(4 * width * rows_of(in_[In::kScores])); }

  bool of_blocks_;
  SelectSettings settings_;
  Inputs in_;
  Operand &ids_, *values_ = nullptr;
  int resident_;
  const Kernel *score_ = nullptr, *rounds_[2][2];  // [is the first][is the last]
};

}  // namespace

std::unique_ptr<Stage> make_select_top(Builder& builder, const Node& node) {
  return std::make_unique<Select>(builder, node);
}

std::unique_ptr<Stage> make_candidate_blocks(Builder& builder, const Node& node) {
  return std::make_unique<Select>(builder, node);
}

}  // namespace kvfuse::gpu

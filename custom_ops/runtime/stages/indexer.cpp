// IndexerLogits and CandidateLogits: the sparse indexer's score for each token.
#include "hip/sparse/params.h"
#include "runtime/stages/sparse.h"

namespace kvfuse::gpu {
namespace {

class Indexer : public RepeatableStage {
  using In = IndexerSettings;

 public:
  Indexer(Builder& builder, const Node& node)
      : settings_(node, node.op == "CandidateLogits"),
        in_(builder, node, In::kCount,
            /*read=*/{In::kQuery, In::kWeights, In::kKeys, In::kKeyScale, In::kCandidates},
            /*fed=*/{In::kEnds, In::kBlockTable, In::kRequests}),
        logits_(builder.write(node.outputs[0])),
        resident_(resident_blocks(builder)) {
    if (settings_.block_size) tokens_ = &builder.write(node.outputs[1]);

    // The products are in the query's declared type, which must hold the keys exactly.
    const DType element = builder.value(node.input(In::kQuery)).tensor.type;
    const DType keys = in_[In::kKeys].type;
    require(
        keys == element || keys == DType::kFloat8 || (element == DType::kFloat && is_float(keys)),
        "the keys are neither fp8 nor of the query's type");
    require(settings_.size % kChunk == 0 &&
                parts_of(settings_.heads, 16) * settings_.size <= kMostHeldChannels,
            "the GPU takes a head_size that is a multiple of ", kChunk, ", and up to ",
            16 * kMostHeldChannels, " channels in all");
    kernel_ =
        builder.bulk_kernel("indexer_logits", "IndexerParams", in_[In::kQuery].type,
                            in_[In::kWeights].type, element, keys, settings_.heads, settings_.size);
  }

  void infer() override {
    const auto inputs = in_.tensors();
    table_ = settings_.check(inputs);
    logits_.shape = settings_.output_shape(inputs, table_);
    if (tokens_) tokens_->shape = logits_.shape;
  }

  void launch(const Step& step) const override {
    const int rows = rows_of(logits_), width = int(logits_.shape.last());
    if (!rows) return;
    const Operand& scale = in_[In::kKeyScale];
    step.launch(kernel_, {rows, shares(resident_, rows, ceil_div(width, 2 * kKeysARound))},
                IndexerParams{.query = in_[In::kQuery].data,
                              .weights = in_[In::kWeights].data,
                              .keys = in_[In::kKeys].data,
                              .scales = scale.as<float>(),
                              .has_scale_a_key = scale.shape.elements() > 1,
                              .ends = step.feed(in_[In::kEnds]),
                              .requests = step.feed(in_[In::kRequests]),
                              .table = FedTable{step.feed(in_[In::kBlockTable]), table_},
                              .candidates = in_[In::kCandidates].as<int>(),
                              .block_size = settings_.block_size,
                              .width = width,
                              .logits = logits_.as<float>(),
                              .tokens = tokens_ ? tokens_->as<int>() : nullptr,
                              .verdict = step.verdict});
  }

 private:
  IndexerSettings settings_;
  Inputs in_;
  Operand &logits_, *tokens_ = nullptr;
  int resident_;
  PageTable table_{};
  const Kernel* kernel_;
};

}  // namespace

std::unique_ptr<Stage> make_indexer_logits(Builder& builder, const Node& node) {
  return std::make_unique<Indexer>(builder, node);
}

std::unique_ptr<Stage> make_candidate_logits(Builder& builder, const Node& node) {
  return std::make_unique<Indexer>(builder, node);
}

}  // namespace kvfuse::gpu

// MarkovSample: draft tokens, each drawn from logits that the one before has shifted.
#include "hip/sampling/params.h"
#include "runtime/stages/sparse.h"

namespace kvfuse::gpu {
namespace {

class Markov : public RepeatableStage {
  using In = MarkovSettings;

 public:
  Markov(Builder& builder, const Node& node)
      : settings_(node),
        in_(builder, node, In::kCount, /*read=*/{In::kBase, In::kEmbedding, In::kProjection},
            /*fed=*/{In::kAnchors, In::kTemperatures, In::kSeeds, In::kPositions}),
        tokens_(builder.write(node.outputs[0])),
        logits_(builder.write(node.outputs[1])),
        resident_(resident_blocks(builder)) {
    require(builder.value(node.input(In::kEmbedding)).is_constant &&
                builder.value(node.input(In::kProjection)).is_constant,
            "its matrices are not constants");
    const Operand& projection = in_[In::kProjection];
    In::check_matrices(in_[In::kEmbedding], projection);
    const int64_t rank = projection.shape[1];
    require(rank % kChunk == 0 && rank <= kMostHeldChannels,
            "the GPU takes a rank that is a multiple of ", kChunk, ", up to ", kMostHeldChannels);
    kernel_ = builder.bulk_kernel("markov_step", "MarkovParams", in_[In::kBase].type, logits_.type,
                                  projection.type, int(rank));
  }

  void infer() override {
    settings_.check(in_.tensors());
    tokens_.shape = {batch(), settings_.steps}, logits_.shape = in_[In::kBase].shape;
  }

  int64_t zero_bytes() const override { return sizeof(unsigned); }
  int64_t scratch_bytes() const override { return batch() * grid().x * sizeof(Entry); }

  void launch(const Step& step) const override {
    const auto fed = [&](int index) { return step.feed(in_[index]); };
    for (int draft_step = 0; draft_step < settings_.steps; ++draft_step)
      step.launch(kernel_, grid(),
                  MarkovParams{.base = in_[In::kBase].data,
                               .embedding = in_[In::kEmbedding].data,
                               .projection = in_[In::kProjection].data,
                               .anchors = fed(In::kAnchors),
                               .temperatures = fed(In::kTemperatures),
                               .seeds = fed(In::kSeeds),
                               .positions = fed(In::kPositions),
                               .batch = int(batch()),
                               .steps = settings_.steps,
                               .vocabulary = int(vocabulary()),
                               .step = draft_step,
                               .tokens = tokens_.as<long long>(),
                               .logits = logits_.data,
                               .winners = reinterpret_cast<Entry*>(step.scratch),
                               .arrivals = reinterpret_cast<unsigned*>(step.zeros),
                               .verdict = step.verdict});
  }

 private:
  int64_t batch() const { return in_[In::kBase].shape[0]; }
  int64_t vocabulary() const { return in_[In::kProjection].shape[0]; }
  Grid grid() const {
    const int64_t groups = ceil_div(batch(), 16);
    return {shares(resident_, groups, ceil_div(vocabulary(), kKeysARound)), groups};
  }

  MarkovSettings settings_;
  Inputs in_;
  Operand &tokens_, &logits_;
  int resident_;
  const Kernel* kernel_;
};

}  // namespace

std::unique_ptr<Stage> make_markov_sample(Builder& builder, const Node& node) {
  return std::make_unique<Markov>(builder, node);
}

}  // namespace kvfuse::gpu

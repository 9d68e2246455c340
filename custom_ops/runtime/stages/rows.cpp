// Embed, Norm and Pointwise: the stages that make each token's row with no matrix product.
#include "runtime/stages/sink.h"
#include "runtime/stages/weights.h"

namespace kvfuse::gpu {
namespace {

class Embed : public RepeatableStage {
 public:
  Embed(Builder& builder, const Node& node, const Node* tail)
      : weights_(builder, node),
        ids_(builder.feed(node.input(ops::Embed::kIds))),
        offset_(node.integer("offset")),
        sink_(builder, node.outputs, tail),
        kernel_(builder.kernel("embed", "EmbedParams", weights_.format(), sink_.form())) {}

  void infer() override { sink_.infer(ids_.shape.with(ids_.shape.rank(), weights_.in_features)); }

  void launch(const Step& step) const override {
    EmbedParams params{};
    params.ids = step.feed(ids_);
    params.weights = weights_.params();
    params.first_row = offset_;
    params.rows = ids_.shape.elements();
    params.sink = sink_.params();
    params.verdict = step.verdict;
    params.ids_are_input = ids_.home == Operand::Home::kInput;
    step.launch(kernel_, grid_for(sink_.output().shape.elements() / kChunk), params);
  }

 private:
  Weights weights_;
  const Operand& ids_;
  int64_t offset_;
  Sink sink_;
  const Kernel* kernel_;
};

class Norm : public RepeatableStage {
 public:
  Norm(Builder& builder, const Node& node, const Node* tail)
      : width_(static_cast<int>(builder.value(node.input(ops::Norm::kWeight)).tensor.shape.last())),
        input_(builder, node, ops::Norm::kWeight, width_),
        sink_(builder, node.outputs, tail),
        kernel_(builder.kernel("normalise", "NormParams", input_.x.type, input_.form(),
                               sink_.form(), width_)) {
    require(width_ > 0, "its weight is empty");
  }

  void infer() override {
    input_.check();
    sink_.infer(input_.x.shape);
  }

  void launch(const Step& step) const override {
    step.launch(kernel_, {input_.rows()}, NormParams{input_.params(), sink_.params()});
  }

 private:
  int width_;
  NormedInput input_;
  Sink sink_;
  const Kernel* kernel_;
};

class Pointwise : public RepeatableStage {
 public:
  Pointwise(Builder& builder, const Node& node)
      : first_(builder.shape_of(node.input(0))),
        sink_(builder, {}, &node),
        kernel_(builder.kernel("pointwise", "PointwiseParams", sink_.form())) {}

  void infer() override { sink_.infer(first_.shape); }

  void launch(const Step& step) const override {
    PointwiseParams params{};
    params.sink = sink_.params();
    params.elements = first_.shape.elements();
    params.width = first_.shape.last();
    step.launch(kernel_, grid_for(params.elements), params);
  }

 private:
  const Operand& first_;
  Sink sink_;
  const Kernel* kernel_;
};

}  // namespace

std::unique_ptr<Stage> make_embed(Builder& builder, const Fusion& fusion) {
  return std::make_unique<Embed>(builder, *fusion.producer, fusion.tails[0]);
}

std::unique_ptr<Stage> make_norm(Builder& builder, const Fusion& fusion) {
  return std::make_unique<Norm>(builder, *fusion.producer, fusion.tails[0]);
}

std::unique_ptr<Stage> make_pointwise(Builder& builder, const Node& node) {
  return std::make_unique<Pointwise>(builder, node);
}

}  // namespace kvfuse::gpu

// Embed and RmsNorm: the stages that read weights but multiply no matrices.
#include "runtime/weights.h"

namespace kvfuse::gpu {
namespace {

class Embed : public Stage {
 public:
  Embed(Builder& builder, const Node& node)
      : weights_(builder, node),
        ids_(builder.feed(node.input(0))),
        output_(builder.write_activation(node.outputs[0])),
        kernel_(builder.kernel("embed", "EmbedParams", weights_.format(), output_.type)) {
    expect_type(builder.value(node.input(0)), DType::kInt64);
  }

  void infer() override {
    output_.shape = ids_.shape.with(ids_.shape.rank(), weights_.in_features);
  }

  void launch(const Step& step) const override {
    step.launch(kernel_, grid_for(output_.shape.elements() / kChunk),
                EmbedParams{step.feed(ids_), weights_.params(), 0, ids_.shape.elements(),
                            output_.data, step.verdict});
  }

 private:
  Weights weights_;
  const Operand& ids_;
  Operand& output_;
  const Kernel* kernel_;
};

class Norm : public Stage {
 public:
  Norm(Builder& builder, const Node& node)
      : width_(static_cast<int>(builder.value(node.input(1)).tensor.shape.last())),
        epsilon_(node.real("epsilon")),
        x_(builder.read(node.input(0))),
        weight_(read_constant(builder, node.input(1), {width_})),
        output_(builder.write_activation(node.outputs[0])),
        kernel_(builder.kernel("normalise", "NormParams", x_.type, weight_.type, output_.type,
                               width_)) {}

  void infer() override {
    require(x_.shape.last() == width_, x_.name, " has shape ", x_.shape, ", but is not ", width_,
            " wide");
    output_.shape = x_.shape;
  }

  void launch(const Step& step) const override {
    step.launch(kernel_, {x_.shape.elements() / width_},
                NormParams{x_.data, weight_.data, epsilon_, output_.data});
  }

 private:
  int width_;
  float epsilon_;
  const Operand &x_, &weight_;
  Operand& output_;
  const Kernel* kernel_;
};

}  // namespace

std::unique_ptr<Stage> make_embed(Builder& builder, const Node& node) {
  return std::make_unique<Embed>(builder, node);
}

std::unique_ptr<Stage> make_norm(Builder& builder, const Node& node) {
  return std::make_unique<Norm>(builder, node);
}

}  // namespace kvfuse::gpu

// Permute: an activation's channels, in the order of a quantised weight's columns.
#include "runtime/stages/weights.h"

namespace kvfuse::gpu {
namespace {

class Permute : public RepeatableStage {
  using In = ops::Permute;

 public:
  Permute(Builder& builder, const Node& node)
      : width_(builder.value(node.input(In::kOrder)).tensor.shape.elements()),
        x_(builder.read(node.input(In::kX))),
        order_(read_constant(builder, node.input(In::kOrder), {width_})),
        y_(builder.write(node.outputs[0])) {
    require(width_ > 0 && width_ <= kMostFeatures, "its order has ", width_, " entries");
    kernel_ = builder.kernel("permute", "PermuteParams", static_cast<int>(width_));
  }

  void infer() override {
    require(x_.shape.rank() && x_.shape.last() == width_, x_.name, " has shape ", x_.shape,
            ", but is not ", width_, " wide");
    y_.shape = x_.shape;
  }

  void launch(const Step& step) const override {
    step.launch(kernel_, grid_for(x_.shape.elements()),
                PermuteParams{.x = x_.as<float>(),
                              .order = order_.as<int>(),
                              .y = y_.as<float>(),
                              .elements = x_.shape.elements()});
  }

 private:
  int64_t width_;
  const Operand &x_, &order_;
  Operand& y_;
  const Kernel* kernel_;
};

}  // namespace

std::unique_ptr<Stage> make_permute(Builder& builder, const Node& node) {
  return std::make_unique<Permute>(builder, node);
}

}  // namespace kvfuse::gpu

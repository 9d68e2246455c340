#include "runtime/stages/route.h"

namespace kvfuse::gpu {

Router::Router(Builder& builder, const Node& node)
    : settings_(node),
      logits_(builder.read(node.input(ops::Route::kLogits))),
      bias_(builder.read(node.input(ops::Route::kBias))),
      expert_scales_(builder.read(node.input(ops::Route::kExpertScales))),
      token_ids_(builder.feed(node.input(ops::Route::kTokenIds))),
      table_(builder.read(node.input(ops::Route::kTable))),
      experts_(builder.write(node.outputs[0])),
      shares_(builder.write(node.outputs[1])),
      form_(Builder::instance(
          "Router", logits_.type, bias_.type, expert_scales_.type, settings_.experts, settings_.k,
          Builder::instance("Scoring", settings_.is_sigmoid, settings_.is_softplus,
                            settings_.renormalises, settings_.shared, settings_.has_shared_gate,
                            bool(table_)),
          Builder::instance("ExpertGroups", settings_.groups, settings_.kept_groups,
                            settings_.group_best))),
      wave_size_(builder.properties().wave_size),
      kernel_(builder.kernel("route", "RouteParams", form_)) {}

void Router::infer() {
  experts_.shape = shares_.shape =
      settings_.check({logits_, bias_, expert_scales_, token_ids_, table_});
}

RouteParams Router::params(const Step& step) const {
  return {.logits = logits_.data,
          .bias = bias_.data,
          .expert_scales = expert_scales_.data,
          .experts = experts_.as<int>(),
          .shares = shares_.as<float>(),
          .tokens = experts_.shape.elements() / experts_.shape.last(),
          .scale = settings_.scale,
          .token_ids = step.feed(token_ids_),
          .table = table_.as<int>(),
          .vocabulary = int(table_.shape[0]),
          .verdict = step.verdict};
}

void Router::launch(const Step& step) const {
  const RouteParams launched = params(step);
  step.launch(kernel_, grid_for(launched.tokens * wave_size_), launched);
}

int likely_k(const Builder& builder, ValueId experts) {
  constexpr int kUsual = 8;
  if (const Node* route = builder.route_of(experts))
    return static_cast<int>(route->integer("k") + route->integer("shared"));
  const Shape& shape = builder.value(experts).tensor.shape;
  const bool is_declared = shape.rank() && shape.last() > 0 && shape.last() <= kMostChosenExperts;
  return is_declared ? static_cast<int>(shape.last()) : kUsual;
}

namespace {

class Route : public RepeatableStage {
 public:
  Route(Builder& builder, const Node& node) : router_(builder, node) {}

  void infer() override { router_.infer(); }
  void launch(const Step& step) const override { router_.launch(step); }

 private:
  Router router_;
};

}  // namespace

std::unique_ptr<Stage> make_route(Builder& builder, const Node& node) {
  return std::make_unique<Route>(builder, node);
}

}  // namespace kvfuse::gpu

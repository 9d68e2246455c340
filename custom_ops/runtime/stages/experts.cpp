// ProjectExperts and MixExperts. For a few tokens each is one kernel, and the first also routes.
#include <optional>

#include "runtime/stages/expert_products.h"
#include "runtime/stages/project_outputs.h"

namespace kvfuse::gpu {
namespace {

const Operand& read_bias(Builder& builder, const Node& node, const Weights& weights) {
  return read_constant(builder, node.input(ops::Project::kBias),
                       {weights.experts, weights.out_features});
}

class ProjectExperts : public RepeatableStage {
  using In = ops::ProjectExperts;

 public:
  ProjectExperts(Builder& builder, const Fusion& fusion)
      : weights_(builder, *fusion.producer, Weights::kOfExperts),
        input_(builder, *fusion.producer, In::kNormWeight, weights_.in_features),
        bias_(read_bias(builder, *fusion.producer, weights_)),
        experts_(builder.read(fusion.producer->input(In::kExperts))),
        outputs_(builder, fusion, {weights_.out_features / 2, weights_.out_features / 2},
                 bias_.type),
        products_(builder, weights_, experts_,
                  {input_.x.type, bias_.type, input_.form(), outputs_.epilogue()}) {
    if (fusion.route) router_.emplace(builder, *fusion.route);
    products_.add_choice_kernel(builder, router_ ? &*router_ : nullptr,
                                likely_k(builder, fusion.producer->input(In::kExperts)));
  }

  void infer() override {
    if (router_) router_->infer();
    outputs_.infer(
        check_project_experts(input_.x, experts_, weights_.in_features, weights_.out_features));
  }

  int64_t scratch_bytes() const override { return products_.scratch_bytes(); }

  void launch(const Step& step) const override {
    ExpertParams params{};
    params.in = input_.params();
    params.choices_of_row = static_cast<int>(experts_.shape.last());
    params.bias = bias_.data;
    outputs_.describe(params.sinks);
    if (products_.routes()) {
      params.route = router_->params(step);
    } else if (router_) {
      router_->launch(step);
    }
    products_.launch(step, params);
  }

 private:
  Weights weights_;
  NormedInput input_;
  const Operand &bias_, &experts_;
  ProjectOutputs outputs_;
  ExpertProducts products_;
  std::optional<Router> router_;
};

class MixExperts : public RepeatableStage {
  using In = ops::MixExperts;

 public:
  MixExperts(Builder& builder, const Node& node, const Node* tail)
      : weights_(builder, node, Weights::kOfExperts),
        x_(builder.read(node.input(In::kX))),
        bias_(read_bias(builder, node, weights_)),
        experts_(builder.read(node.input(In::kExperts))),
        shares_(builder.read(node.input(In::kShares))),
        sink_(builder, node.outputs, tail),
        products_(builder, weights_, experts_,
                  {x_.type, bias_.type, NormedInput::no_norm(),
                   epilogue(bias_.type, Sink::converting_to(DType::kFloat))}),
        mix_products_(
            builder.bulk_kernel("mix_products", "MixParams", sink_.form(), weights_.out_features)),
        k_(likely_k(builder, node.input(In::kExperts))),
        prefetches_(builder.prefetch_plan.add_experts()) {
    if (weights_.type() == DType::kFloat) {
      products_.add_choice_kernel(builder, nullptr, k_);
      mix_products_->is_in_monokernel = true;
      return;
    }
    const std::string form =
        Builder::instance("ProjectForm", weights_.format(), x_.type, NormedInput::no_norm(),
                          epilogue(DType::kUndefined, sink_.form()));
    mix_choices_.declare(
        builder,
        [&](int tokens) {
          return StreamShape::of_one_row(weights_, builder.properties(), tokens, k_);
        },
        [&](const std::string& shape) {
          return builder.kernel("mix_choices", "MixParams", form, shape, bias_.type, k_);
        });
  }

  void infer() override {
    sink_.infer(
        check_mix_experts(x_, experts_, shares_, weights_.in_features, weights_.out_features));
  }

  int64_t scratch_bytes() const override {
    if (is_one_kernel()) return 0;
    return products_.scratch_bytes() + products_.count() * weights_.out_features * sizeof(float);
  }

  void launch(const Step& step) const override {
    if (products_.count() == 0) return;
    MixParams params{.x = x_.data,
                     .weights = weights_.params(),
                     .bias = bias_.data,
                     .shares = shares_.as<float>(),
                     .choices = products_.choices(step),
                     .sink = sink_.params(),
                     .prefetches = prefetches_.params()};
    const int64_t tokens = products_.tokens();
    if (is_one_kernel()) {
      const auto [kernel, blocks] = mix_choices_.best_for(tokens);
      return step.launch(kernel, {blocks, tokens}, params);
    }

    ExpertParams each{};
    each.in.x = x_.data;
    each.choices_of_row = 1;
    each.bias = bias_.data;
    params.x = each.sinks[0].output = step.scratch + products_.scratch_bytes();
    products_.launch(step, each);
    step.launch(mix_products_,
                grid_for(tokens * weights_.out_features / mixed_run(weights_.out_features)),
                params);
  }

 private:
  std::string epilogue(DType bias, const std::string& sink) const {
    const std::string part = Builder::instance("Part", weights_.out_features, sink);
    return Builder::instance("StoreEpilogue", Builder::instance("Cell", bias, part));
  }

  bool is_one_kernel() const {
    return !mix_choices_.empty() && experts_.shape.last() == k_ && products_.are_few();
  }

  Weights weights_;
  const Operand &x_, &bias_, &experts_, &shares_;
  Sink sink_;
  ExpertProducts products_;
  Kernel* mix_products_;
  int k_;  // that mix_choices takes
  TokenKernels mix_choices_;
  const PrefetchPlan::Projection& prefetches_;
};

}  // namespace

std::unique_ptr<Stage> make_project_experts(Builder& builder, const Fusion& fusion) {
  return std::make_unique<ProjectExperts>(builder, fusion);
}

std::unique_ptr<Stage> make_mix_experts(Builder& builder, const Fusion& fusion) {
  return std::make_unique<MixExperts>(builder, *fusion.producer, fusion.tails[0]);
}

}  // namespace kvfuse::gpu

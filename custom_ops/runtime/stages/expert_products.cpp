#include "runtime/stages/expert_products.h"

namespace kvfuse::gpu {
namespace {

constexpr int64_t kMostGridRows = 65535;
constexpr int kFloatGroupRows = 8;

}  // namespace

ExpertProducts::ExpertProducts(Builder& builder, const Weights& weights, const Operand& experts,
                               Forms forms)
    : weights_(weights),
      experts_(experts),
      forms_(std::move(forms)),
      tuning_(tuning_of(builder.properties())),
      grouping_cost_bytes_(int64_t{tuning_.grouping_cost_bytes} *
                           builder.properties().multiprocessors),
      on_matrix_units_(weights.type() != DType::kFloat),  // they would round it
      group_(builder.bulk_kernel("group_choices", "ExpertParams", weights.experts)),
      arrange_(builder.bulk_kernel("arrange_groups", "ExpertParams", weights.format(), forms_.input,
                                   forms_.norm)) {
  if (on_matrix_units_) {
    staged_ = StagedShape::declare_all(builder, weights, "project_staged_groups", "ExpertParams",
                                       form(true), {Builder::spell(forms_.bias)});
    return;
  }
  const RowsShape shape(weights, kFloatGroupRows, builder.properties(),
                        tuning_.rows_bytes_in_flight);
  Kernel* kernel =
      builder.bulk_kernel("project_groups", "ExpertParams", form(true), shape.form(), forms_.bias);
  kernel->resident = shape.resident;
  by_group_ = {kernel, shape.blocks};
}

void ExpertProducts::add_choice_kernel(Builder& builder, const Router* router, int likely_k) {
  if (!on_matrix_units_) {  // These blocks are too many and too short for each to route.
    const RowsShape shape(weights_, 1, builder.properties(), tuning_.rows_bytes_in_flight);
    Kernel* kernel = builder.kernel("project_float_choices", "ExpertParams", form(false),
                                    shape.form(), forms_.bias);
    kernel->resident = shape.resident;
    by_choice_.add({kernel, shape.blocks}, 1);
    return;
  }
  // A router that has more experts than the weights needs its choices checked.
  routes_ = router && router->expert_count() <= weights_.experts;
  const std::string routing = routes_ ? router->form() : Builder::spell(DType::kUndefined);
  by_choice_.declare(
      builder,
      [&](int tokens) {
        return StreamShape::of_one_row(weights_, builder.properties(), tokens * likely_k);
      },
      [&](const std::string& shape) {
        return builder.kernel("project_choices", "ExpertParams", form(false), shape, forms_.bias,
                              routing);
      });
}

// A group's input is normalised by then.
std::string ExpertProducts::form(bool of_group) const {
  return Builder::instance("ProjectForm", weights_.format(),
                           of_group ? weights_.type() : forms_.input,
                           of_group ? NormedInput::no_norm() : forms_.norm,
                           Builder::instance("ByChoice", forms_.epilogue, of_group));
}

Choices ExpertProducts::choices(const Step& step) const {
  return {.experts = experts_.as<int>(),
          .count = static_cast<int>(count()),
          .k = static_cast<int>(experts_.shape.last()),
          .layer_experts = weights_.experts,
          .verdict = step.verdict};
}

bool ExpertProducts::are_few() const {
  if (tokens() <= 1 || count() > weights_.experts) return tokens() <= 1;
  const int64_t repeated = count() * count() / (2 * weights_.experts);  // roughly, by chance
  return repeated * (weights_.bytes() / weights_.experts) <= grouping_cost_bytes_;
}

// The tile for which the groups cost least, if the experts' loads are uneven.
const StagedKernel& ExpertProducts::staged() const {
  const auto cost = [this](const StagedKernel& staged) {
    int64_t groups = 0;
    for (int quarters : {1, 3, 5, 7})
      groups += ceil_div(count() * quarters, int64_t{4} * weights_.experts * staged.shape.rows());
    return groups * staged.shape.column_tiles() * staged.shape.tile_cost() /
           staged.shape.most_blocks();
  };
  return *std::min_element(staged_.begin(), staged_.end(),
                           [&](const auto& a, const auto& b) { return cost(a) < cost(b); });
}

int ExpertProducts::group_rows() const {
  return on_matrix_units_ ? staged().shape.rows() : kFloatGroupRows;
}

// Only an expert's last group may have room.
int64_t ExpertProducts::most_groups() const {
  const int64_t begun = std::min<int64_t>(count(), weights_.experts);
  return begun + (count() - begun) / group_rows();
}

ExpertProducts::Scratch ExpertProducts::scratch() const {
  Scratch at{};
  at.places = aligned(count() * (on_matrix_units_ ? staged_[0].shape.input_row_bytes()
                                                  : weights_.in_features * size_of(DType::kFloat)));
  at.sorted = at.places + aligned(count() * sizeof(int));
  at.groups = at.sorted + aligned(count() * sizeof(int));
  at.end = at.groups + aligned(most_groups() * sizeof(Group));
  return at;
}

int64_t ExpertProducts::scratch_bytes() const { return is_grouped() ? scratch().end : 0; }

void ExpertProducts::launch(const Step& step, ExpertParams params) const {
  if (count() == 0) return;
  params.weights = weights_.params();
  params.choices = choices(step);
  if (is_grouped()) return launch_groups(step, params);
  const auto [kernel, blocks] = by_choice_.best_for(tokens());
  step.launch(kernel, {blocks, count()}, params);
}

void ExpertProducts::launch_groups(const Step& step, ExpertParams params) const {
  const Scratch at = scratch();
  const int64_t groups = most_groups();
  params.arranged = step.scratch;
  params.grouping = {.places = reinterpret_cast<int*>(step.scratch + at.places),
                     .sorted = reinterpret_cast<int*>(step.scratch + at.sorted),
                     .groups = reinterpret_cast<Group*>(step.scratch + at.groups),
                     .most_groups = static_cast<int>(groups),
                     .most_rows = group_rows()};
  step.launch(group_, {1}, params);
  step.launch(arrange_, {count()}, params);
  if (on_matrix_units_) {
    const auto& [shape, kernel] = staged();
    const int64_t tiles = groups * shape.column_tiles();
    require(tiles + shape.most_blocks() <= INT32_MAX,
            "the step is too large; send fewer tokens at once");
    return step.launch(kernel, {std::min(tiles, shape.most_blocks())}, params);
  }
  for (int64_t first = 0; first < groups; first += kMostGridRows) {
    params.first_group = static_cast<int>(first);
    step.launch(by_group_.kernel, {by_group_.blocks, std::min(groups - first, kMostGridRows)},
                params);
  }
}

}  // namespace kvfuse::gpu

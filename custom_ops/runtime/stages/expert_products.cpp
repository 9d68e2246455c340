#include "runtime/stages/expert_products.h"

namespace kvfuse::gpu {
namespace {

constexpr int64_t kMostGridRows = 65535;

}  // namespace

ExpertProducts::ExpertProducts(Builder& builder, const Weights& weights, const Operand& experts,
                               Forms forms)
    : weights_(weights),
      experts_(experts),
      forms_(std::move(forms)),
      tuning_(tuning_of(builder.properties())),
      multiprocessors_(builder.properties().multiprocessors),
      wave_size_(builder.properties().wave_size),
      on_matrix_units_(weights.type() != DType::kFloat),  // they would round it
      input_row_bytes_(on_matrix_units_
                           ? BatchShape(weights, 1, builder.properties()).arranged_row_bytes()
                           : weights.in_features * size_of(DType::kFloat)),
      group_(builder.bulk_kernel("group_choices", "ExpertParams", weights.experts)),
      arrange_(builder.bulk_kernel("arrange_groups", "ExpertParams", weights.format(), forms_.input,
                                   forms_.norm)) {
  for (int rows : {8, 32}) {
    if (rows > 8 && !on_matrix_units_) break;
    Product& product = by_group_.emplace_back(product_of(rows, builder.properties()));
    product.kernel = builder.bulk_kernel("project_groups", "ExpertParams", product.form,
                                         product.shape, forms_.bias);
    product.kernel->resident = product.resident;
  }
}

void ExpertProducts::add_choice_kernel(Builder& builder, const Router* router) {
  if (on_matrix_units_ && input_row_bytes_ > kMostSharedInputBytes) return;
  // Float32's blocks are too many and too short for each to route. A router that has more experts
  // than the weights needs its choices checked.
  routes_ = router && on_matrix_units_ && router->expert_count() <= weights_.experts;
  by_choice_ = product_of(1, builder.properties());
  by_choice_.kernel =
      builder.kernel("project_choices", "ExpertParams", by_choice_.form, by_choice_.shape,
                     forms_.bias, routes_ ? router->form() : Builder::spell(DType::kUndefined));
  by_choice_.kernel->resident = by_choice_.resident;
}

ExpertProducts::Product ExpertProducts::product_of(int rows, const Properties& gpu) const {
  const bool is_group = rows > 1;  // whose input arrange_groups has normalised
  const std::string form =
      Builder::instance("ProjectForm", weights_.format(), is_group ? weights_.type() : forms_.input,
                        is_group ? NormedInput::no_norm() : forms_.norm,
                        Builder::instance("ByChoice", forms_.epilogue, is_group));
  if (on_matrix_units_) {
    const BatchShape shape(weights_, rows, gpu);
    return {form, shape.form(), rows, shape.resident(), shape.tiles(), true};
  }
  const RowsShape shape(weights_, rows, gpu, tuning_.rows_bytes_in_flight);
  return {form, shape.form(), rows, shape.resident, shape.blocks, false};
}

Choices ExpertProducts::choices(const Step& step) const {
  return {.experts = experts_.as<int>(),
          .count = static_cast<int>(count()),
          .k = static_cast<int>(experts_.shape.last()),
          .layer_experts = weights_.experts,
          .verdict = step.verdict};
}

bool ExpertProducts::are_few() const {
  return tokens() <= 1 || count() * tuning_.experts_for_each_choice <= weights_.experts;
}

const ExpertProducts::Product& ExpertProducts::grouped() const {
  const Product& narrow = by_group_.front();
  return count() <= int64_t{narrow.rows} * weights_.experts ? narrow : by_group_.back();
}

// Only an expert's last group may have room.
int64_t ExpertProducts::most_groups() const {
  const int64_t begun = std::min<int64_t>(count(), weights_.experts);
  return begun + (count() - begun) / grouped().rows;
}

ExpertProducts::Scratch ExpertProducts::scratch() const {
  Scratch at{};
  at.sorted = aligned(count() * input_row_bytes_);
  at.group_of = at.sorted + aligned(count() * sizeof(int));
  at.groups = at.group_of + aligned(count() * sizeof(int));
  at.end = at.groups + aligned(most_groups() * sizeof(Group));
  return at;
}

int64_t ExpertProducts::scratch_bytes() const { return is_grouped() ? scratch().end : 0; }

void ExpertProducts::launch(const Step& step, ExpertParams params) const {
  if (count() == 0) return;
  params.weights = weights_.params();
  params.choices = choices(step);
  if (is_grouped()) return launch_groups(step, params);
  const int64_t resident = int64_t{by_choice_.resident} * multiprocessors_;
  const int64_t routing_blocks = routes_ ? ceil_div(tokens() * wave_size_, kThreads) : 0;
  const int64_t blocks = by_choice_.blocks((resident - routing_blocks) / count());
  step.launch(by_choice_.kernel, {blocks, count() + ceil_div(routing_blocks, blocks)}, params);
}

void ExpertProducts::launch_groups(const Step& step, ExpertParams params) const {
  const Product& product = grouped();
  const Scratch at = scratch();
  const int64_t groups = most_groups();
  params.arranged = step.scratch;
  params.grouping = {.sorted = reinterpret_cast<int*>(step.scratch + at.sorted),
                     .group_of = reinterpret_cast<int*>(step.scratch + at.group_of),
                     .groups = reinterpret_cast<Group*>(step.scratch + at.groups),
                     .most_groups = static_cast<int>(groups),
                     .most_rows = product.rows};
  step.launch(group_, {1}, params);
  step.launch(arrange_, {count()}, params);
  const int64_t wanted = int64_t{tuning_.group_blocks_each} * multiprocessors_;
  for (int64_t first = 0; first < groups; first += kMostGridRows) {
    params.first_group = static_cast<int>(first);
    step.launch(product.kernel,
                {product.blocks(ceil_div(wanted, groups)), std::min(groups - first, kMostGridRows)},
                params);
  }
}

}  // namespace kvfuse::gpu

// Project: the kernels for a few rows, and the choice between them and the products of more.
#include "runtime/stages/cache_store.h"
#include "runtime/stages/large_product.h"
#include "runtime/stages/project_outputs.h"
#include "runtime/stages/project_shapes.h"
#include "runtime/stages/staged_product.h"

namespace kvfuse::gpu {
namespace {

static_assert(kMostProjectOutputs <= kMostParts);

std::vector<int64_t> widths_of(const Node& node, int64_t out_features) {
  const std::vector<int64_t> widths = node.integers("widths");
  int64_t rest = out_features;
  for (int64_t width : widths) rest = width > 0 && width <= rest ? rest - width : -1;
  require(widths.size() == node.outputs.size() && rest == 0, "its widths do not fit its outputs");
  return widths;
}

class Project : public RepeatableStage {
 public:
  Project(Builder& builder, const Fusion& fusion)
      : tuning_(tuning_of(builder.properties())),
        weights_(builder, *fusion.producer),
        input_(builder, *fusion.producer, ops::Project::kNormWeight, weights_.in_features),
        bias_(read_constant(builder, fusion.producer->input(ops::Project::kBias),
                            {weights_.out_features})),
        prefetches_(builder.prefetch_plan.add_projection(
            builder.shape_of(fusion.producer->input(ops::Project::kWeight)), builder.properties())),
        outputs_(builder, fusion, widths_of(*fusion.producer, weights_.out_features), bias_.type) {
    if (fusion.append) store_.emplace(builder, *fusion.append);
    const std::string epilogue =
        store_ ? Builder::instance("CacheEpilogue", outputs_.cell(), store_->layout())
               : outputs_.epilogue();
    if (weights_.type() == DType::kFloat) {  // matrix units would round it
      for (int rows : {1, 2, 4, 8}) add_rows_kernel(builder, epilogue, rows);
    } else {
      weights_.is_quantised() ? add_kernel_for_one(builder, epilogue)
                              : add_rows_kernel(builder, epilogue, 1);
      if (fusion.is_gate()) offer_order(builder);
      take_order(builder);
      add_batch_kernel(builder, arranging(epilogue, "Arranged"), tuning_.row_lanes);
      // With codes to unpack, project_staged is as fast for these.
      if (!weights_.is_quantised() && tuning_.row_lanes < kSide)
        add_batch_kernel(builder, epilogue, kSide);
      staged_.emplace(builder, weights_, input_, arranging(epilogue, "Lines"));
      staged_->take_lines(builder, weights_, few_rows_.back().most + 1, most_staged_rows());
      if (const auto id = store_ ? std::nullopt : outputs_.only_result(builder, DType::kFloat);
          id && !fusion.is_gate())
        builder.operands[*id].lines_offer = staged_->offer_lines(outputs_.cell());
    }
    if (most_staged_rows() == INT32_MAX) return;
    const DType declared = builder.value(fusion.producer->outputs[0]).tensor.type;
    const DType sum_type = declared == weights_.type() ? declared : DType::kFloat;
    const bool has_epilogue = store_ || bias_ || !outputs_.are_plain(sum_type);
    large_.emplace(builder, weights_, input_, sum_type,
                   has_epilogue ? std::optional(epilogue) : std::nullopt);
  }

  void infer() override {
    input_.check();
    require(rows() <= INT32_MAX, "the step is too large; send fewer tokens at once");
    outputs_.infer(input_.x.shape);
    if (store_) store_->infer();
  }

  int64_t scratch_bytes() const override {
    if (const FewRows* few = few_rows()) return rows() * few->arranged_row_bytes;
    // Only a launch finds out whether there is a BLAS.
    return std::max(staged_ ? staged_->scratch_bytes() : 0,
                    rows() > most_staged_rows() ? large_->scratch_bytes() : 0);
  }

  size_t last_scratch_reader() const override {
    return staged_ ? staged_->last_scratch_reader() : 0;
  }

  void launch(const Step& step) const override {
    ProjectParams params = prepare(step);
    if (staged_) staged_->withdraw_lines();
    if (rows() == 0) return;
    const bool is_arranged = step.is_in_order(input_.x);
    if (const FewRows* few = few_rows()) {
      if (few->arrange && !is_arranged) {
        params.arranged = step.scratch;
        step.launch(few->arrange, {rows()}, params);
      }
      return step.launch(few->kernel, few->grid, params);
    }
    Blas* blas = rows() > most_staged_rows() ? step.blas() : nullptr;
    if (staged_ && !blas) return staged_->launch(step, params, is_arranged);
    large_->launch(step, blas, params);
  }

  void explain_refusal(Device& device, const Operand& output) const override {
    if (store_) store_->explain_refusal(device, output);
  }

 private:
  struct FewRows {
    int most;
    Grid grid;
    const Kernel *kernel, *arrange = nullptr;
    int64_t arranged_row_bytes = 0;
  };

  ProjectParams prepare(const Step& step) const {
    ProjectParams params{};
    params.in = input_.params();
    params.weights = weights_.params();
    params.bias = bias_.data;
    params.rows = static_cast<int>(rows());
    params.arranged = input_.x.data;
    params.arranges_output = offered_ && step.is_in_order(*offered_);
    outputs_.describe(params.sinks);
    if (store_) params.cache = store_->prepare(step);
    params.prefetches = prefetches_.params();
    if (input_.x.offer) params.unmerged = input_.x.offer->launched;
    return params;
  }

  // The kernels' ProjectForm.
  std::string form(const std::string& input, const std::string& epilogue) const {
    return Builder::instance("ProjectForm", weights_.format(), input, input_.form(), epilogue);
  }

  // Its kernels can store in the order in which they read, if the width needs no padding.
  void offer_order(Builder& builder) {
    const int width = weights_.out_features / 2;
    if (!weights_.is_quantised() || staged_row_chunks(width) * kChunk != width) return;
    if (const auto id = outputs_.only_result(builder, weights_.type());
        id && builder.is_read_once(*id)) {
      order_offer_ = {weights_.bits, weights_.run_chunks, [this] { return input_order(); }, {}};
      builder.operands[*id].order_offer = &order_offer_;
      offered_ = &builder.operands[*id];
    }
  }

  void take_order(const Builder& builder) {
    OrderOffer* offer = input_.x.order_offer;
    if (!offer || input_.is_normed() || input_.x.type != weights_.type()) return;
    if (!offer->bits && weights_.is_quantised())
      offer->bits = weights_.bits, offer->run_chunks = weights_.run_chunks;
    if (offer->bits != weights_.bits || offer->run_chunks != weights_.run_chunks) return;
    offer->wanted = [this] { return input_order(); };
    offer->stage = builder.stages.size();
  }

  std::string arranging(const std::string& epilogue, const char* order) const {
    if (!offered_) return epilogue;
    return Builder::instance("Arranging", epilogue, Builder::instance(order, weights_.format()));
  }

  InputOrder input_order() const {
    if (const FewRows* few = few_rows())
      return few->arrange ? InputOrder::kOfBatch : InputOrder::kAsDeclared;
    return rows() > most_staged_rows() ? InputOrder::kAsDeclared : InputOrder::kOfLines;
  }

  void add_rows_kernel(Builder& builder, const std::string& epilogue, int rows) {
    RowsShape shape(weights_, rows, builder.properties(), tuning_.rows_bytes_in_flight);
    std::string input = Builder::spell(input_.x.type);
    if (UnmergedOffer* offer = input_.x.offer; offer && shape.is_small && !input_.is_normed()) {
      const RowsShape merging(weights_, rows, builder.properties(),
                              tuning_.merging_bytes_in_flight);
      if (merging.is_small) {
        offer->take(builder), shape = merging;
        input = Builder::instance("Splits", offer->heads, offer->size);
      }
    }
    Kernel* kernel =
        builder.bulk_kernel("project_rows", "ProjectParams", form(input, epilogue), shape.form());
    kernel->is_in_monokernel = rows == 1;
    kernel->resident = shape.resident;
    few_rows_.push_back({rows, {shape.blocks}, kernel});
  }

  void add_kernel_for_one(Builder& builder, const std::string& epilogue) {
    const auto shape = StreamShape::of_one_row(weights_, builder.properties());
    if (!shape.fits(builder.properties())) return;
    Kernel* kernel = builder.kernel("project_one", "ProjectParams",
                                    form(Builder::spell(input_.x.type), epilogue), shape.form());
    few_rows_.push_back({1, {shape.blocks}, shape.sized(kernel)});
  }

  void add_batch_kernel(Builder& builder, const std::string& epilogue, int rows) {
    const auto shape = StreamShape::of_batch(weights_, rows, builder.properties());
    Kernel* kernel = builder.bulk_kernel("project_batch", "ProjectParams",
                                         weights_.arranged_form(epilogue), shape.form(), rows);
    kernel->is_on_demand = rows > tuning_.row_lanes;
    FewRows& few = few_rows_.emplace_back(FewRows{rows, {shape.blocks}, shape.sized(kernel)});
    if (input_.is_as_read(weights_, shape.arranged_row_bytes)) return;
    few.arrange = builder.bulk_kernel("arrange", "ProjectParams", weights_.format(), input_.x.type,
                                      input_.form());
    few.arranged_row_bytes = shape.arranged_row_bytes;
  }

  int64_t rows() const { return input_.rows(); }

  const FewRows* few_rows() const {
    for (const FewRows& few : few_rows_) {
      if (rows() <= few.most) return &few;
    }
    return nullptr;
  }

  int most_staged_rows() const {
    if (!staged_) return 0;
    if (!weights_.is_quantised()) return tuning_.staged_dense_rows;
    return weights_.unpacks_fast() ? tuning_.staged_quantised_rows : tuning_.staged_slow_codes_rows;
  }

  Tuning tuning_;
  Weights weights_;
  NormedInput input_;
  const Operand& bias_;
  const PrefetchPlan::Projection& prefetches_;
  ProjectOutputs outputs_;
  std::optional<CacheStore> store_;
  std::vector<FewRows> few_rows_;
  std::optional<StagedProduct> staged_;
  std::optional<LargeProduct> large_;
  OrderOffer order_offer_{};
  const Operand* offered_ = nullptr;
};

}  // namespace

std::unique_ptr<Stage> make_project(Builder& builder, const Fusion& fusion) {
  return std::make_unique<Project>(builder, fusion);
}

}  // namespace kvfuse::gpu

// Project: one kernel for a few rows; for more, a matrix product between a norm and an epilogue.
#include "runtime/blas.h"
#include "runtime/cache_store.h"
#include "runtime/weights.h"

namespace kvfuse::gpu {
namespace {

enum Input { kX, kBias = 4, kNormWeight, kResidual };

constexpr int kRowCounts[] = {1, 2, 4, 8};
constexpr int64_t kMostUnpackedBytes = int64_t{64} << 20;

// How project_rows divides its work; the kernel explains the names.
struct RowsShape {
  int pairs, split, depth;
};

RowsShape choose_shape(const Weights& weights, int rows, const Properties& gpu) {
  // More columns a wave reuse each loaded input more, which matters as inputs outweigh weights.
  const int pairs = std::min(4, (rows == 1   ? 1
                                 : rows <= 4 ? 2
                                             : 4) *
                                    (weights.is_quantised() ? 2 : 1));
  const int64_t teams = ceil_div(weights.out_features, 2 * pairs);
  const int64_t steps = ceil_div(weights.in_features / kChunk, gpu.wave_size);
  const int registers = weights.is_quantised() ? 2 : 2 * static_cast<int>(size_of(weights.type()));
  const int depth = std::max(1, 32 / (2 * pairs * registers));
  // Split a column among waves until the chip is full, or all of it is in flight at once.
  const int64_t wanted_waves = int64_t{gpu.multiprocessors} * 512 / gpu.wave_size;
  int split = 1;
  while (2 * split * gpu.wave_size <= kThreads && teams * split < wanted_waves &&
         split * depth < steps)
    split *= 2;
  return {pairs, split, static_cast<int>(std::min<int64_t>(depth, ceil_div(steps, split)))};
}

class Project : public Stage {
 public:
  Project(Builder& builder, const Node& node, const Node* append)
      : weights_(builder, node),
        is_gated_(!node.string("gate").empty()),
        epsilon_(node.real("epsilon")),
        x_(builder.read(node.input(kX))),
        bias_(read_constant(builder, node.input(kBias), {weights_.out_features})),
        norm_weight_(read_constant(builder, node.input(kNormWeight), {weights_.in_features})),
        residual_(builder.read(node.input(kResidual))),
        output_(append ? builder.operands[node.outputs[0]]
                       : builder.write_activation(node.outputs[0])) {
    const int out = weights_.out_features;
    require(!is_gated_ || (node.string("gate") == "silu" && out % 2 == 0),
            "its gate is not supported");
    if (append) store_.emplace(builder, *append);
    const std::string epilogue =
        store_ ? Builder::instance("CacheEpilogue", store_->layout(), bias_.type)
               : Builder::instance("StoreEpilogue", out, is_gated_, bias_.type, residual_.type,
                                   output_.type);
    const Properties& gpu = builder.properties();
    for (int rows : kRowCounts) {
      const RowsShape shape = choose_shape(weights_, rows, gpu);
      const int columns_per_block = 2 * shape.pairs * kThreads / gpu.wave_size / shape.split;
      few_rows_.push_back({rows,
                           {ceil_div(out, columns_per_block)},
                           builder.kernel("project_rows", "ProjectParams", weights_.format(),
                                          x_.type, norm_weight_.type, epilogue, rows, shape.pairs,
                                          shape.split, shape.depth)});
    }
    const DType type = weights_.type();
    normalise_ = builder.kernel("normalise", "NormParams", x_.type, norm_weight_.type, type,
                                weights_.in_features);
    tiles_ = builder.kernel("project_tiles", "ProjectParams", weights_.format(), type);
    finish_ = builder.kernel("project_finish", "ProjectParams", epilogue, out);
    if (weights_.is_quantised())
      unpack_ = builder.kernel("embed", "EmbedParams", weights_.format(), type);
  }

  void infer() override {
    require(x_.shape.last() == weights_.in_features, x_.name, " has shape ", x_.shape,
            ", but is not ", weights_.in_features, " wide");
    require(rows() <= INT32_MAX, "the step is too large; send fewer tokens at once");
    output_.shape = x_.shape.with(x_.shape.rank() - 1, weights_.out_features / (is_gated_ ? 2 : 1));
    expect_shape("the residual", residual_, output_.shape);
    if (store_) store_->infer();
  }

  int64_t scratch_bytes() const override {
    return few_rows() ? 0 : input_bytes() + sums_bytes() + unpacked_rows() * row_bytes();
  }

  void launch(const Step& step) const override {
    ProjectParams params{x_.data,
                         norm_weight_.data,
                         epsilon_,
                         weights_.params(),
                         bias_.data,
                         residual_.data,
                         static_cast<int>(rows()),
                         nullptr,
                         output_.data,
                         store_ ? store_->prepare(step) : CacheParams{}};
    if (rows() == 0) return;
    if (const FewRows* few = few_rows()) return step.launch(few->kernel, few->grid, params);

    step.launch(normalise_, {rows()},
                NormParams{x_.data, norm_weight_.data, epsilon_, step.scratch});
    params.x = step.scratch;
    params.sums =
        reinterpret_cast<float*>(sums_bytes() ? step.scratch + input_bytes() : output_.data);
    if (Blas* blas = step.blas()) {
      multiply(step, *blas, params);
    } else {
      step.launch(tiles_,
                  {ceil_div(rows(), kTileSide) * ceil_div(weights_.out_features, kTileSide)},
                  params);
    }
    if (sums_bytes())
      step.launch(finish_, grid_for(rows() * ceil_div(weights_.out_features, 2)), params);
  }

  void explain_refusal(Device& device, const Operand& output) const override {
    if (store_) store_->explain_refusal(device, output);
  }

 private:
  struct FewRows {
    int most;
    Grid grid;
    const Kernel* kernel;
  };

  int64_t rows() const { return x_.shape.elements() / weights_.in_features; }
  int64_t row_bytes() const { return weights_.in_features * size_of(weights_.type()); }
  int64_t input_bytes() const { return aligned(rows() * row_bytes()); }

  // Zero if the sums are the output as they are.
  int64_t sums_bytes() const {
    const bool has_epilogue =
        store_ || is_gated_ || bias_ || residual_ || output_.type != DType::kFloat;
    return has_epilogue ? aligned(rows() * weights_.out_features * size_of(DType::kFloat)) : 0;
  }

  // The BLAS takes quantised weights a slab at a time, unpacked.
  int64_t unpacked_rows() const {
    const int64_t most =
        std::max<int64_t>(kMostUnpackedBytes / row_bytes() / kTileSide, 1) * kTileSide;
    return unpack_ ? std::min<int64_t>(most, weights_.out_features) : 0;
  }

  const FewRows* few_rows() const {
    for (const FewRows& few : few_rows_) {
      if (rows() <= few.most) return &few;
    }
    return nullptr;
  }

  void multiply(const Step& step, Blas& blas, const ProjectParams& params) const {
    const int out = weights_.out_features, slab = unpack_ ? static_cast<int>(unpacked_rows()) : out;
    void* unpacked = step.scratch + input_bytes() + sums_bytes();
    for (int first = 0; first < out; first += slab) {
      const int count = std::min(slab, out - first);
      if (unpack_)
        step.launch(unpack_, grid_for(int64_t{count} * weights_.in_features / kChunk),
                    EmbedParams{{}, params.weights, first, count, unpacked, step.verdict});
      blas.multiply({weights_.type(), params.x, unpack_ ? unpacked : params.weights.data,
                     params.rows, count, weights_.in_features, params.sums + first, out});
    }
  }

  Weights weights_;
  bool is_gated_;
  float epsilon_;
  const Operand &x_, &bias_, &norm_weight_, &residual_;
  Operand& output_;  // only a shape, if the result goes into the cache
  std::optional<CacheStore> store_;
  std::vector<FewRows> few_rows_;
  const Kernel *normalise_, *tiles_, *finish_, *unpack_ = nullptr;
};

}  // namespace

bool can_store_into_cache(const Node& project, const Node& append) {
  return append.input(AppendInputs::kQuery) == project.outputs[0] &&
         append.input(AppendInputs::kKey) == kOmitted &&
         append.input(AppendInputs::kQueryNorm) == kOmitted &&
         append.input(AppendInputs::kKeyNorm) == kOmitted && project.string("gate").empty() &&
         project.input(kResidual) == kOmitted;
}

std::unique_ptr<Stage> make_project(Builder& builder, const Node& node, const Node* append) {
  return std::make_unique<Project>(builder, node, append);
}

}  // namespace kvfuse::gpu

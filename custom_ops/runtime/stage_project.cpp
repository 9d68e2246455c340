// Project: one kernel for a few rows; for more, a matrix product between a norm and an epilogue.
#include "runtime/blas.h"
#include "runtime/cache_store.h"
#include "runtime/sink.h"
#include "runtime/weights.h"

namespace kvfuse::gpu {
namespace {

enum Input { kBias = 4, kNormWeight };

constexpr int kTileColumns = 16;
constexpr int64_t kMostSharedInputBytes = 40 << 10;
constexpr int64_t kMostUnpackedBytes = int64_t{64} << 20;

// How project_rows divides its work; the kernel explains the names.
struct RowsShape {
  int pairs, split, depth;
};

// Memory is fastest with short blocks that have all of a few adjacent columns in flight at once.
RowsShape choose_shape(const Weights& weights, int rows, const Properties& gpu) {
  const int64_t chunks = weights.in_features / kChunk;
  const int most_split = std::min(kThreads / gpu.wave_size, TUNE("KVT_SPLIT", 8));
  int split = 1;
  while (split < most_split && 2 * split * gpu.wave_size <= chunks * TUNE("KVT_SLACK", 4) / 4)
    split *= 2;
  const int steps = static_cast<int>(ceil_div(chunks, split * gpu.wave_size));
  const int loads = weights.bits == 32 ? 4 : TUNE("KVT_LOADS", 8);
  int pairs = std::min(loads / 2, gpu.wave_size / rows);
  while (pairs > 1 && 2 * pairs * steps > loads) pairs /= 2;
  // More columns a wave reuse each loaded input more.
  pairs = std::max(pairs, rows == 1 ? TUNE("KVT_PAIRS", 1) : 2);
  return {pairs, split, std::clamp(TUNE("KVT_DEEP", loads) / (2 * pairs), 1, steps)};
}

// How project_batch divides its work.
struct BatchShape {
  int in_flight;
  int64_t blocks, arranged_row_bytes;
};

BatchShape choose_batch_shape(const Weights& weights, const Properties& gpu) {
  const int lanes_of_row = gpu.wave_size / (gpu.vendor == Vendor::kNvidia ? 8 : kTileColumns);
  const int64_t segment = int64_t{weights.run_chunks} * kChunk * lanes_of_row;
  const int64_t segments = ceil_div(weights.in_features, segment);
  const int64_t steps = ceil_div(segments, kThreads / gpu.wave_size);
  const int64_t tiles = ceil_div(weights.out_features, kTileColumns);
  const int64_t most_blocks = TUNE("KVT_pblocks", 2) * gpu.multiprocessors;
  const int64_t blocks = ceil_div(tiles, ceil_div(tiles, most_blocks));
  const int most_in_flight = TUNE(tiles > gpu.multiprocessors ? "KVT_FLIGHT" : "KVT_LONE", 4);
  return {static_cast<int>(ceil_div(steps, ceil_div(steps, most_in_flight))), blocks,
          segments * segment * 2};
}

class Project : public Stage {
 public:
  Project(Builder& builder, const Fusion& fusion)
      : weights_(builder, *fusion.producer),
        input_(builder, *fusion.producer, kNormWeight, weights_.in_features),
        bias_(read_constant(builder, fusion.producer->input(kBias), {weights_.out_features})),
        widths_(fusion.producer->integers("widths")),
        batch_(choose_batch_shape(weights_, builder.properties())) {
    const int out = weights_.out_features;
    const std::string epilogue = make_sinks(builder, fusion);
    const Properties& gpu = builder.properties();
    const DType type = weights_.type();
    const auto add_rows_kernel = [&](int rows) {
      const RowsShape shape = choose_shape(weights_, rows, gpu);
      const int columns_per_block = 2 * shape.pairs * kThreads / gpu.wave_size / shape.split;
      few_rows_.push_back(
          {rows,
           {ceil_div(out, columns_per_block)},
           builder.kernel("project_rows", "ProjectParams", weights_.format(), input_.x.type,
                          input_.form(), epilogue, rows, shape.pairs, shape.split, shape.depth),
           nullptr});
    };
    const auto add_batch_kernel = [&](int rows) {
      Kernel* kernel =
          builder.kernel("project_batch", "ProjectParams", weights_.format(), input_.x.type,
                         input_.form(), epilogue, rows, batch_.in_flight);
      kernel->resident = TUNE("KVT_PRES", 2);
      few_rows_.push_back({rows,
                           {batch_.blocks},
                           kernel,
                           rows == 1 ? nullptr
                                     : builder.kernel("arrange", "ProjectParams", weights_.format(),
                                                      input_.x.type, input_.form())});
    };
    if (type == DType::kFloat) {  // matrix units would round it
      for (int rows : {1, 2, 4, 8}) add_rows_kernel(rows);
    } else {
      if (!weights_.is_quantised() && !TUNE("KVT_MMA", 0)) {
        add_rows_kernel(1);
        const_cast<Kernel*>(few_rows_.back().kernel)->resident = TUNE("KVT_RRES", 4);
      } else if (batch_.arranged_row_bytes <= kMostSharedInputBytes) {
        add_batch_kernel(1);
      }
      if (!TUNE("KVT_ONE", 0))
        for (int rows : {8, 16, 32}) add_batch_kernel(rows);
    }
    normalise_ = builder.kernel("normalise", "NormParams", input_.x.type, input_.form(),
                                Sink::converting_to(type), weights_.in_features);
    tiles_ = builder.kernel("project_tiles", "ProjectParams", weights_.format(), type);
    finish_ = builder.kernel("project_finish", "ProjectParams", epilogue, out);
    if (weights_.is_quantised())
      unpack_ =
          builder.kernel("embed", "EmbedParams", weights_.format(), Sink::converting_to(type));
  }

  void infer() override {
    input_.check();
    require(rows() <= INT32_MAX, "the step is too large; send fewer tokens at once");
    const Shape& shape = input_.x.shape;
    for (size_t part = 0; part < sinks_.size(); ++part)
      sinks_[part].infer(shape.with(shape.rank() - 1, widths_[part]));
    if (store_) store_->infer();
  }

  int64_t scratch_bytes() const override {
    if (const FewRows* few = few_rows())
      return few->arrange ? rows() * batch_.arranged_row_bytes : 0;
    return input_bytes() + sums_bytes() + unpacked_rows() * row_bytes();
  }

  void launch(const Step& step) const override {
    ProjectParams params{input_.params(),
                         weights_.params(),
                         bias_.data,
                         static_cast<int>(rows()),
                         step.scratch,
                         nullptr,
                         {},
                         store_ ? store_->prepare(step) : CacheParams{}};
    for (size_t part = 0; part < sinks_.size(); ++part) params.sinks[part] = sinks_[part].params();
    if (rows() == 0) return;
    if (const FewRows* few = few_rows()) {
      if (few->arrange) step.launch(few->arrange, {rows()}, params);
      return step.launch(few->kernel, few->grid, params);
    }

    step.launch(normalise_, {rows()}, NormParams{params.in, {step.scratch, {}}});
    params.in.x = step.scratch;
    params.sums = reinterpret_cast<float*>(sums_bytes() ? step.scratch + input_bytes()
                                                        : params.sinks[0].output);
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
    const Kernel *kernel, *arrange;
  };

  // Returns the kernels' epilogue.
  std::string make_sinks(Builder& builder, const Fusion& fusion) {
    const std::vector<ValueId>& outputs = fusion.producer->outputs;
    int64_t rest = weights_.out_features;
    for (int64_t width : widths_) rest = width > 0 && width <= rest ? rest - width : -1;
    require(widths_.size() == outputs.size() && rest == 0, "its widths do not fit its outputs");
    const auto add_part = [&](size_t part, const std::vector<ValueId>& made) {
      const Sink& sink = sinks_.emplace_back(builder, made, fusion.tails[part], !fusion.append);
      return Builder::instance("Part", static_cast<int>(widths_[part]), sink.form());
    };
    if (fusion.is_gate()) {
      require(widths_[0] == widths_[1], "a Pointwise reads two outputs of different widths");
      return Builder::instance("GateEpilogue", bias_.type, add_part(0, outputs));
    }
    std::vector<std::string> parts;
    for (size_t part = 0; part < outputs.size(); ++part)
      parts.push_back(add_part(part, {outputs[part]}));
    const std::string cell = Builder::instance("Cell", bias_.type, parts);
    if (!fusion.append) return Builder::instance("StoreEpilogue", cell);
    store_.emplace(builder, *fusion.append);
    return Builder::instance("CacheEpilogue", cell, store_->layout());
  }

  int64_t rows() const { return input_.rows(); }
  int64_t row_bytes() const { return weights_.in_features * size_of(weights_.type()); }
  int64_t input_bytes() const { return aligned(rows() * row_bytes()); }

  // Zero if the sums are the output as they are.
  int64_t sums_bytes() const {
    const bool has_epilogue = store_ || bias_ || widths_.size() > 1 || sinks_[0].has_formula() ||
                              sinks_[0].output().type != DType::kFloat;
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
                    EmbedParams{{}, params.weights, first, count, {unpacked, {}}, step.verdict});
      blas.multiply({weights_.type(), params.in.x, unpack_ ? unpacked : params.weights.data,
                     params.rows, count, weights_.in_features, params.sums + first, out});
    }
  }

  Weights weights_;
  NormedInput input_;
  const Operand& bias_;
  std::vector<int64_t> widths_;
  BatchShape batch_;
  std::vector<Sink> sinks_;
  std::optional<CacheStore> store_;
  std::vector<FewRows> few_rows_;
  const Kernel *normalise_, *tiles_, *finish_, *unpack_ = nullptr;
};

}  // namespace

std::unique_ptr<Stage> make_project(Builder& builder, const Fusion& fusion) {
  return std::make_unique<Project>(builder, fusion);
}

}  // namespace kvfuse::gpu

// LatentAttention, with the ProjectHeads that alone reads it if there is one.
#include <optional>

#include "runtime/stages/cache_store.h"
#include "runtime/stages/project_heads.h"
#include "runtime/stages/shared_experts.h"
#include "runtime/stages/sparse.h"
#include "shared/latent_contracts.h"

namespace kvfuse::gpu {
namespace {

class LatentAttention : public RepeatableStage {
  using In = LatentSettings;

  struct Variant {
    LatentBlock block;
    const Kernel* kernel;
  };

  // One launch of the attention kernel. Nothing in it depends on the lengths, so a captured step
  // serves them all.
  struct Pass {
    const Kernel* kernel;
    LatentRowSet set;
    int64_t jobs, rows;  // a row is a head of a token
    int splits, usual_splits;
  };

 public:
  LatentAttention(Builder& builder, const Node& node, const Node* heads)
      : settings_(node),
        in_(builder, node, In::kCount,
            {In::kQuery, In::kRotaryQuery, In::kKeyCache, In::kSpans, In::kOccupied, In::kCos,
             In::kSin, In::kKeyScale, In::kPages, In::kOffsets, In::kSelected},
            {}),
        gpu_(builder.properties()),
        tuning_(tuning_of(gpu_)),
        shared_experts_(builder, node) {
    builder.prefetch_plan.add_attention();
    if (heads) {
      heads_.emplace(builder, *heads);
      type_ = heads_->type();
      project_ = builder.bulk_kernel("project_heads", "HeadsParams", heads_->form(type_));
      merge_and_project_ = builder.bulk_kernel("merge_and_project_heads", "MergedHeadsParams",
                                               mean_type(), heads_->form());
    } else {
      output_ = &builder.write_activation(node.outputs[0]);
      type_ = output_->type;
    }
    merge_ = builder.bulk_kernel("merge_latent", "LatentParams", mean_type(), type_,
                                 settings_.heads, settings_.latent_size);
    if (settings_.heads <= 16) variants_.push_back(declare(builder, false));
    if (settings_.heads > 16 || !in_[In::kSelected]) variants_.push_back(declare(builder, true));
  }

  void infer() override {
    settings_.check(in_.tensors());
    if (heads_) {
      heads_->infer(in_[In::kQuery]);
    } else {
      output_->shape = in_[In::kQuery].shape;
    }
  }

  // The results that a product is still to take, and then the splits.
  int64_t scratch_bytes() const override {
    int64_t shares = 0;
    for (const Pass& pass : passes())
      if (pass.splits > 1) shares = std::max(shares, pass.rows * pass.splits);
    return result_bytes() + shares * (mean_bytes() + sizeof(LatentSplits::Summary));
  }

  void launch(const Step& step) const override {
    LatentParams params = params_of(step);
    for (const Pass& pass : passes()) {
      params.rows = pass.set;
      params.splits.count = pass.splits, params.splits.usual = pass.usual_splits;
      if (pass.splits > 1) {
        char* const means = step.scratch + result_bytes();
        params.splits.means = means;
        params.splits.summaries = reinterpret_cast<LatentSplits::Summary*>(
            means + pass.rows * pass.splits * mean_bytes());
      }
      step.launch(pass.kernel, {pass.jobs, pass.splits}, params);
      if (pass.splits == 1) continue;
      if (heads_ && pass.set == LatentRowSet::kAll) {
        // Each block repeats the merge and the loads of weights, so this is for few.
        const Grid grid{heads_->grid().x, heads_->tokens()};
        MergedHeadsParams merged{heads_->params(nullptr), params.splits, {}};
        shared_experts_.describe(merged.ahead, grid.x);
        if (grid.x * grid.y <= gpu_.multiprocessors)
          return step.launch(merge_and_project_, grid, merged);
      }
      step.launch(merge_, {pass.rows, ceil_div(settings_.latent_size, kMergedChannels)}, params);
    }
    if (heads_) step.launch(project_, heads_->grid(), heads_->params(params.output));
  }

 private:
  LatentBlock block_of(bool is_wide) const {
    constexpr int kParts = 4, kLineChannels = kLineChunks * kChunk;
    const int bytes = int(size_of(in_[In::kKeyCache].type));
    LatentBlock block{};
    block.is_lined = gpu_.vendor == Vendor::kNvidia && bytes == 2 &&
                     settings_.latent_size % (kParts * kLineChannels) == 0 &&
                     settings_.rotary_size % kLineChannels == 0;
    const bool is_together = is_wide && block.is_lined && gpu_.multiplies_asynchronously;
    block.row_tiles = is_together ? 4 : is_wide ? 2 : 1;
    block.parts = is_together ? 2 : kParts;
    block.slots = is_together || (bytes <= 2 && tuning_.latent_stages > 1) ? 32 : 16;
    block.stages = 1;
    block.key_bytes = settings_.attention.heads.size * bytes;
    block.wave = gpu_.wave_size;
    const int room = gpu_.shared_bytes / resident(is_wide) - Tuning::kKiB;
    block.stages = std::clamp(1 + (room - block.shared_bytes()) / block.tile_bytes(), 1,
                              std::min(tuning_.latent_stages, block.threads() / block.slots));
    return block;
  }

  // One block's tiles in flight keep the memory busy, unless it has codes to convert too.
  int resident(bool is_wide) const {
    const bool streams = tuning_.latent_stages > 1 && size_of(in_[In::kKeyCache].type) == 2;
    return is_wide || streams ? 1 : tuning_.latent_blocks_each;
  }

  Variant declare(Builder& builder, bool is_wide) const {
    const LatentBlock block = block_of(is_wide);
    Kernel* kernel = builder.bulk_kernel(
        "latent_attention", "LatentParams",
        Builder::instance("LatentForm", in_[In::kQuery].type, in_[In::kRotaryQuery].type,
                          in_[In::kKeyCache].type, type_, settings_.heads, settings_.latent_size,
                          settings_.rotary_size, bool(in_[In::kPages]), bool(in_[In::kOccupied]),
                          bool(in_[In::kSelected]), block.row_tiles, block.parts, block.slots,
                          block.stages, block.is_lined));
    kernel->threads = block.threads();
    kernel->shared_bytes = block.shared_bytes();
    kernel->resident = resident(is_wide);
    return {block, kernel};
  }

  DType mean_type() const {
    return is_float(in_[In::kKeyCache].type) ? in_[In::kKeyCache].type : DType::kHalf;
  }
  int64_t mean_bytes() const { return settings_.latent_size * size_of(mean_type()); }
  int64_t result_bytes() const {
    return heads_ ? aligned(in_[In::kQuery].shape.elements() * size_of(type_)) : 0;
  }

  Slots slots() const {
    return slots_of(in_[In::kQuery], in_[In::kKeyCache], in_[In::kSpans], in_[In::kPages],
                    in_[In::kOffsets]);
  }

  LatentParams params_of(const Step& step) const {
    const Operand& selected = in_[In::kSelected];
    LatentParams params{};
    params.query = in_[In::kQuery].data;
    params.rotary_query = in_[In::kRotaryQuery].data;
    params.keys = in_[In::kKeyCache].data;
    params.cos = in_[In::kCos].as<float>();
    params.sin = in_[In::kSin].as<float>();
    params.slots = slots();
    params.holds_past = in_[In::kKeyCache].written_spans == &in_[In::kSpans];
    params.occupied = in_[In::kOccupied].as<bool>();
    params.selected = selected.as<long long>();
    params.selected_count = int(selected.shape.last());
    params.key_scale = in_[In::kKeyScale].as<float>();
    params.splits.is_transposed = variants_.front().block.is_lined;
    params.scale = settings_.attention.scale;
    params.output = heads_ ? step.scratch : output_->data;
    params.verdict = step.verdict;
    return params;
  }

  // Beside a prompt, a long row that decodes would have a single block, so such rows follow apart.
  std::vector<Pass> passes() const {
    const PagedSizes sizes = slots().sizes;
    const bool is_packed = bool(in_[In::kPages]), selects = bool(in_[In::kSelected]);
    const int64_t batch = sizes.batch, tokens = is_packed ? sizes.tokens : batch * sizes.tokens;
    if (!tokens) return {};
    const bool is_narrow = tokens * settings_.heads <= batch * variants_.front().block.rows();
    const Variant& variant = is_narrow ? variants_.front() : variants_.back();
    const int each = selects ? 1 : QueryTile(settings_.heads, variant.block.rows()).tokens;
    const int64_t runs =
        is_packed ? (tokens + batch * (each - 1)) / each : batch * ceil_div(sizes.tokens, each);
    const bool decodes = tokens <= tuning_.decoded_tokens * batch;
    if (decodes || !is_packed || selects || batch == 1)
      return {pass_of(variant, LatentRowSet::kAll, runs, tokens, decodes && batch > 1)};
    return {pass_of(variant, LatentRowSet::kOthers, runs, tokens, false),
            pass_of(variants_.front(), LatentRowSet::kSingles, batch, batch, true)};
  }

  // Rows of unlike lengths get spare splits, which only the long ones use.
  Pass pass_of(const Variant& variant, LatentRowSet set, int64_t runs, int64_t tokens,
               bool has_spares) const {
    constexpr int kMostRounds = 8;  // of blocks, on a multiprocessor
    const Operand& selected = in_[In::kSelected];
    const int64_t jobs = runs * QueryTile(settings_.heads, variant.block.rows()).head_tiles;
    const int64_t entries = selected ? selected.shape.last() : slots().sizes.capacity();
    const int blocks = gpu_.multiprocessors * variant.kernel->resident;
    const int64_t usual = shares(blocks, jobs, ceil_div(entries, LatentSplits::kTurn));
    const int64_t most =
        has_spares ? shares(kMostRounds * blocks, jobs, entries / LatentSplits::kLong) : 1;
    return {variant.kernel, set, jobs, tokens * settings_.heads, int(std::max(usual, most)),
            int(usual)};
  }

  LatentSettings settings_;
  Inputs in_;
  Properties gpu_;
  Tuning tuning_;
  SharedExperts shared_experts_;
  std::optional<HeadProjection> heads_;
  Operand* output_ = nullptr;  // unless those take it
  DType type_;                 // of the attention's results
  const Kernel *merge_, *project_ = nullptr, *merge_and_project_ = nullptr;
  std::vector<Variant> variants_;  // the narrowest first
};

}  // namespace

std::unique_ptr<Stage> make_latent_attention(Builder& builder, const Fusion& fusion) {
  return std::make_unique<LatentAttention>(builder, *fusion.producer, fusion.heads);
}

}  // namespace kvfuse::gpu

// What the stages of Attention and SlotAttention share: the decode kernel's form, grid and
// argument.
#pragma once

#include "hip/attention/params.h"
#include "runtime/device/tuning.h"
#include "runtime/stages/cache_store.h"

namespace kvfuse::gpu {

// Tensors are in the order of Attention's inputs.
class Attending : public RepeatableStage {
 public:
  int64_t zero_bytes() const override {
    const int slice = std::max(kWidestSlice, tuning_.widest_whole_head);
    return starts_bytes() + most_split_blocks() * kTileRows * (slice / 2 + 4) * 8;
  }

 protected:
  using In = ops::Attention;
  static constexpr int kTileRows = 16;

  struct Variant {
    Kernel* kernel;
    int rows, slice = kWidestSlice;
  };

  Attending(Builder& builder, const Node& node, const AttentionSettings& settings)
      : settings_(settings),
        tuning_(tuning_of(builder.properties())),
        output_(builder.write_activation(node.outputs[0])),
        multiprocessors_(builder.properties().multiprocessors),
        waves_(kThreads / builder.properties().wave_size),
        weight_bytes_before_(builder.prefetch_plan.add_attention()) {}

  std::string form(DType query, DType cache, DType bias, DType sinks, bool paged, bool masked,
                   bool shifted, DType gate = DType::kUndefined, int slice = kWidestSlice) const {
    const Heads& heads = settings_.heads;
    return Builder::instance("AttentionForm", query, cache, output_.type, bias, sinks, gate,
                             heads.queries, heads.kv, heads.size, paged, masked,
                             settings_.softcap > 0, shifted, slice, heads.value_size);
  }

  // The rows of the smallest tile that holds a token's group of heads.
  int narrowest_tile() const {
    return settings_.heads.group() <= tuning_.row_lanes ? tuning_.row_lanes : kTileRows;
  }

  int64_t jobs(const Slots& slots, const Variant& variant) const {
    const QueryTile tile(settings_.heads.group(), variant.rows);
    const int64_t batch = slots.sizes.batch, tokens = slots.sizes.tokens;
    const int64_t runs = slots.pages ? (tokens + batch * (tile.tokens - 1)) / tile.tokens
                                     : batch * ceil_div(tokens, tile.tokens);
    return tokens ? runs * jobs_of_run(variant) : 0;
  }

  int jobs_of_run(const Variant& variant) const {
    const Heads& heads = settings_.heads;
    return heads.kv * QueryTile(heads.group(), variant.rows).head_tiles *
           parts_of(heads.value_size, variant.slice);
  }

  // A split has a tile of slots for each wave, so a small cache has work for few.
  Grid split(int64_t jobs, const Slots& slots) const {
    int64_t splits = multiprocessors_ / std::max<int64_t>(jobs, 1);
    if (!slots.pages)
      splits = std::min(splits, ceil_div(slots.sizes.page_size, kTileRows * waves_));
    return {jobs, std::max<int64_t>(splits, 1)};
  }

  // A last round of few jobs would take as long as a full one, so those are split.
  Grid split_last_round(int64_t jobs, const Slots& slots, AttentionParams& launched) const {
    const Grid last = split(jobs % multiprocessors_, slots);
    launched.whole_jobs = static_cast<unsigned>(jobs - last.x);
    launched.last_splits = static_cast<unsigned>(last.y);
    return {launched.whole_jobs + last.x * last.y};
  }

  AttentionParams params(const Step& step, const std::vector<Tensor>& in, const Slots& slots,
                         Feed bias) const {
    const Shape& shape = in[In::kBias].shape;
    AttentionParams params{};
    params.query = in[In::kQuery].data;
    params.keys = in[In::kKeyCache].data;
    params.values = in[In::kValueCache].data;
    params.slots = slots;
    params.occupied = in[In::kOccupied].as<bool>();
    params.key_scale = scale_of(in[In::kKeyScale]);
    params.value_scale = scale_of(in[In::kValueScale]);
    params.key_offset = in[In::kKeyOffset].as<float>();
    params.bias = bias;
    params.bias_row_stride = shape[0] == 1 ? 0 : shape[1] * shape[2];
    params.bias_head_stride = shape[1] == 1 ? 0 : shape[2];
    params.sinks = in[In::kSinks].data;
    params.gate = in[In::kGate].data;
    params.scale = settings_.scale;
    params.softcap = settings_.softcap;
    params.window = settings_.window;
    params.causal = settings_.causal;
    params.starts = reinterpret_cast<unsigned*>(step.zeros);
    params.boxes = reinterpret_cast<unsigned long long*>(step.zeros + starts_bytes());
    params.output = output_.data;
    params.verdict = step.verdict;
    return params;
  }

  AttentionSettings settings_;
  Tuning tuning_;
  std::vector<const Operand*> inputs_;  // in the node's order
  Operand& output_;
  int multiprocessors_, waves_;
  int64_t weight_bytes_before_;  // since the attention before

  int split_blocks_each_ = 1;  // at most, for a multiprocessor

 private:
  int64_t most_split_blocks() const { return split_blocks_each_ * multiprocessors_; }
  int64_t starts_bytes() const { return aligned(most_split_blocks() * sizeof(unsigned)); }
};

}  // namespace kvfuse::gpu

// Latent attention, for single tokens and for prompts. A head is too wide for one wave, so each has
// a part of its channels: the parts' products meet in shared memory, and then each repeats the
// softmax and sums its own slice of the values. The launch is the same for every length.
#pragma once

#include "hip/attention/attention.h"
#include "hip/latent/append.h"
#include "hip/latent/key_stream.h"

namespace kvfuse {

// One wave's part of 16 rows of a job.
template <class Form>
class LatentRows {
  using Job = LatentJob<Form>;
  using Tile = decltype(Form::tile_at(nullptr));
  using Element = typename Tile::Element;
  static constexpr int kSteps = Tile::kSteps, kParts = Form::kParts;
  static constexpr int kRowTiles = Form::block().row_tiles;
  static constexpr int kSlotTiles = Form::kSlots / kSide, kFours = kHeldRows * kDepth / 4;
  // As AttentionForm's.
  static constexpr float kLift = kReadsSubnormalsAsZero && kSame<Element, Half> ? 0x1p14f : 1;
  // Each wave's products, four numbers of each lane at a time.
  using Products = Packed<4>[kSlotTiles * kFours][kWave];

 public:
  KVFUSE_DEVICE LatentRows(const Job& job, char* memory)
      : job_(job),
        row_tile_(own_wave() % kRowTiles),
        part_(own_wave() / kRowTiles),
        products_(reinterpret_cast<Products*>(memory) + row_tile_ * kParts) {
#pragma unroll
    for (float& maximum : maximum_) maximum = kLowest;
  }

  KVFUSE_DEVICE void load_queries() {
    float x[kHeldRows][kSteps][kDepth] = {};
#pragma unroll
    for (int j = 0; j < kHeldRows; ++j) read_query(x[j], job_.has(row(j)) ? row(j) : 0);
#pragma unroll
    for (int j = 0; j < kHeldRows; ++j) hold_query(j, x[j]);
  }

  KVFUSE_DEVICE void multiply_keys(const Tile& tile) {
#pragma unroll
    for (Sums<>& scores : scores_) scores = {};
    tile.multiply_keys(scores_, queries_, part_);
#pragma unroll
    for (int four = 0; four < kSlotTiles * kFours; ++four) {
      float own[4];
#pragma unroll
      for (int n = 0; n < 4; ++n)
        own[n] = score(4 * four + n) * factor_[(4 * four + n) / kDepth % kHeldRows];
      products_[part_][four][own_lane()] = pack<float>(own);
    }
  }

  // Whether every row sees every slot of the stream's tile.
  KVFUSE_DEVICE bool sees_all(const KeyStream<Form>& stream, int tile) const {
    const bool is_past =
        Job::kTokens == 1 || job_.entry(tile * Form::kSlots) + Form::kSlots <= job_.seen_by(0);
    return in_all_lanes(stream.holds(tile, own_lane() % Form::kSlots) && is_past);
  }

  KVFUSE_DEVICE void hide(const KeyStream<Form>& stream, int tile) {
#pragma unroll
    for (int at = 0; at < kSlotTiles * kHeldRows * kDepth; ++at) {
      const int slot = at / kDepth / kHeldRows * kSide + column_of(lane_group(), at % kDepth);
      const int seen = job_.seen_by(row(at / kDepth % kHeldRows));
      if (!stream.holds(tile, slot) ||
          (Job::kTokens > 1 && job_.entry(tile * Form::kSlots) + slot >= seen))
        score(at) = minus_infinity();
    }
  }

  // In one order, as the parts must come to the same maxima.
  KVFUSE_DEVICE void add_up_parts() {
#pragma unroll
    for (int n = 0; n < kParts * kSlotTiles * kFours; ++n) {
      const int part = n / (kSlotTiles * kFours), four = n % (kSlotTiles * kFours);
      const Packed<4> run = products_[part][four][own_lane()];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float product = __uint_as_float(run.words[i]);
        score(4 * four + i) = part ? score(4 * four + i) + product : product;
      }
    }
  }

  template <class Work>
  KVFUSE_DEVICE void add_values(const Tile& tile, Work meanwhile) {
    weigh();
    tile.add_values(mixed_, weights_, part_, meanwhile);
  }

  // Writes the results, or this split's share of them.
  KVFUSE_DEVICE void finish(bool has_slots) {
    const LatentParams& p = job_.p;
#pragma unroll
    for (int j = 0; j < kHeldRows; ++j) {
      const float total = reduce_row(total_[j], [](float a, float b) { return a + b; });
      if (!job_.has(row(j))) continue;
      const float factor = total == 0 ? 0 : reciprocal(total * kLift);
      if (p.splits.count == 1) {
        Tile::each_run(mixed_, j, part_,
                       writer<typename Form::Output>(p.output, job_.head(row(j)), factor));
        continue;
      }
      const Index share = job_.share(row(j));
      if (has_slots)
        Tile::each_mean(mixed_, j, part_, writer<Element>(p.splits.means, share, factor));
      if (part_ == 0 && lane_group() == 0)
        p.splits.summaries[share] = {maximum_[j], has_slots ? total : LatentSplits::kUnused};
    }
  }

 private:
  KVFUSE_DEVICE int row(int j) const { return row_tile_ * kSide + j * kRowLanes + row_lane(); }
  KVFUSE_DEVICE float& score(int at) {
    return scores_[at / kDepth / kHeldRows].at[at / kDepth % kHeldRows][at % kDepth];
  }

  template <int kCount>
  KVFUSE_DEVICE void apply_scale(float (&x)[kCount], int channel) const {
    if constexpr (Form::kScaled) {
      float factors[kCount];
      load_run<float>(job_.p.key_scale, channel, factors);
#pragma unroll
      for (int i = 0; i < kCount; ++i) x[i] *= factors[i];
    }
  }

  // The cache's scale goes into the query.
  KVFUSE_DEVICE void read_query(float (&x)[kSteps][kDepth], int row) const {
    constexpr int kRun = Tile::kQueryRun;
    const LatentParams& p = job_.p;
#pragma unroll
    for (int at = 0; at < kSteps * kDepth; at += kRun) {
      const int floor = at / kDepth * kParts * kSide, ceiling = floor + kParts * kSide;
      const int channel = floor + part_ * kSide + Tile::in_step(at % kDepth);
      const int turned = channel - Form::kLatent;
      if (ceiling > Form::kSize && channel >= Form::kSize) continue;
      float run[kRun];
      if (ceiling <= Form::kLatent || (floor < Form::kLatent && turned < 0)) {
        load_run<typename Form::Query>(p.query, job_.head(row) * Form::kLatent + channel, run);
      } else {
        load_run<typename Form::RotaryQuery>(p.rotary_query,
                                             job_.head(row) * Form::kRotary + turned, run);
        NeighbourTurn<kRun>::at(p.cos, p.sin, job_.token(row) * Form::kRotary + turned).apply(run);
      }
      apply_scale(run, channel);
#pragma unroll
      for (int i = 0; i < kRun; ++i) x[at / kDepth][at % kDepth + i] = run[i];
    }
  }

  // A power of two brings it into the range of a half.
  KVFUSE_DEVICE void hold_query(int j, float (&x)[kSteps][kDepth]) {
    factor_[j] = job_.p.scale * kLog2E;
    if constexpr (kSame<Element, Half>) {
      float peak = 0;
#pragma unroll
      for (int i = 0; i < kSteps * kDepth; ++i)
        peak = fmaxf(peak, fabsf(x[i / kDepth][i % kDepth]));
      peak = reduce_row(peak, [](float a, float b) { return fmaxf(a, b); });
      const unsigned bits = __float_as_uint(least(most(peak, 0x1p-60f), 0x1p100f)) & 0x7f800000;
      factor_[j] *= __uint_as_float(bits) / kLift;
      const float inverse = __uint_as_float(0x7f000000 - bits) * kLift;
#pragma unroll
      for (int i = 0; i < kSteps * kDepth; ++i) x[i / kDepth][i % kDepth] *= inverse;
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) queries_[step].rows[j] = pack<Element>(x[step]);
  }

  // Also brings the sums so far to the weights' scale. A maximum is raised only when a score is far
  // above it, which is rare.
  KVFUSE_DEVICE void weigh() {
    constexpr float kSlack = kLift == 1 ? 4 : 1;
    float highest[kHeldRows];
    bool is_steady = true;
#pragma unroll
    for (int j = 0; j < kHeldRows; ++j) {
      highest[j] = maximum_[j];
#pragma unroll
      for (int i = 0; i < kSlotTiles * kDepth; ++i)
        highest[j] = fmaxf(highest[j], scores_[i / kDepth].at[j][i % kDepth]);
      is_steady &= highest[j] <= maximum_[j] + kSlack;
    }
    if (!in_all_lanes(is_steady)) {
#pragma unroll
      for (int j = 0; j < kHeldRows; ++j) {
        highest[j] = reduce_row(highest[j], [](float a, float b) { return fmaxf(a, b); });
        const float decay = power_of_two(maximum_[j] - highest[j]);
        maximum_[j] = highest[j], total_[j] *= decay;
#pragma unroll
        for (int i = 0; i < Tile::kValueTiles * kDepth; ++i)
          mixed_[i / kDepth].at[j][i % kDepth] *= decay;
      }
    }
#pragma unroll
    for (int n = 0; n < kSlotTiles * kHeldRows; ++n) {
      const int j = n % kHeldRows;
#pragma unroll
      for (float& score : scores_[n / kHeldRows].at[j]) {
        total_[j] += score = power_of_two(score - maximum_[j]);
        score *= kLift;
      }
      weights_[n / kHeldRows].rows[j] = pack<Element>(scores_[n / kHeldRows].at[j]);
    }
  }

  template <class T>
  KVFUSE_DEVICE auto writer(void* array, Index row, float factor) const {
    return [this, array, row, factor](int channel, auto& run) {
#pragma unroll
      for (float& sum : run) sum *= factor;
      apply_scale(run, channel);
      store_run<T>(array, row * Form::kLatent + channel, run);
    };
  }

  const Job& job_;
  int row_tile_, part_;
  Products* products_;  // of this row tile's parts
  Operand<Element> queries_[kSteps], weights_[kSlotTiles];
  Sums<> scores_[kSlotTiles], mixed_[Tile::kValueTiles] = {};
  float factor_[kHeldRows];                           // from a product to a power of two
  float maximum_[kHeldRows], total_[kHeldRows] = {};  // the total is over this lane's columns
};

// One block for each job and split.
template <class Form>
KVFUSE_DEVICE void latent_attention(const LatentParams& p, char* memory) {
  if constexpr (Form::block().is_lined) memory = &aligned_in<char>(memory);
  LatentJob<Form> job(p);
  KeyStream<Form> stream(job, memory);
  LatentRows<Form> rows(job, memory + Form::block().stages * Form::block().tile_bytes());
  stream.guess();

  await_inputs_then_start_next();
  if (job.run.count == 0) return;
  const int tiles = stream.start([&] { rows.load_queries(); });
  report(p.verdict, job.check());
#pragma unroll 1
  for (int index = 0; index < tiles; ++index) {
    const auto tile = stream.arrive(index);
    const bool sees_all = rows.sees_all(stream, index);
    rows.multiply_keys(tile);
    __syncthreads();
    rows.add_up_parts();
    if (!sees_all) rows.hide(stream, index);
    rows.add_values(tile, [&] { stream.fetch_after(index); });
  }
  rows.finish(tiles > 0);
}

}  // namespace kvfuse

// Attention for a few tokens a row. The slots are split over blocks and then over waves, and each
// wave reads its own straight into registers. The launch is the same for every length.
#pragma once

#include "hip/merge.h"

namespace kvfuse {

// A block's slots. Splits are whole steps of a wave and not too short, so a short context uses
// few of the blocks. A span that is out of bounds has none.
struct Split : SlotRange {
  int count;

  template <class Job>
  KVFUSE_DEVICE Split(const Job& job, Span span, int step) {
    const bool is_valid = job.run.count && job.check(span).kind == FaultKind::kNone;
    const SlotRange all = is_valid ? job.seen_by_any(span) : SlotRange{};
    const int length = most(all.end - all.begin, 1);
    const int each = most(parts_of(length, int(gridDim.y) * step) * step, job.p.shortest_split);
    count = is_valid ? parts_of(length, each) : 0;
    begin = all.begin + int(blockIdx.y) * each, end = least(begin + each, all.end);
  }
};

// Brings a tile of slots into L2: half of the lanes its keys, and half its values.
template <class Form, int kRows>
KVFUSE_DEVICE void prefetch_tile(const Job<Form, kRows>& job, int first, int end) {
  constexpr int kLine = 128 / sizeof(typename Form::Stored);
  if (!kOverlaps || first >= end) return;
  const bool is_key = own_lane() < kSide;
  const auto* slot = (is_key ? job.keys : job.values) +
                     Index(job.own_place(first, end)) * (Form::Where::kStride * Form::kSize);
#pragma unroll
  for (int channel = 0; channel < Form::kSize; channel += kLine)
    if (is_key || channel < job.channels) prefetch(slot + channel);
}

// The products of the queries with one tile of keys.
template <class Form, int kRows, class Keys>
KVFUSE_DEVICE Sums<kRows> products(const Queries<Form, kRows>& queries, const Keys& keys) {
  using Tiles = typename Form::Tiles;
  Sums<> chains[2] = {};  // of dependent instructions
#pragma unroll
  for (int step = 0; step < Tiles::kSteps; ++step) {
    // Half a tile of rows is stacked on its next step. Each chain keeps the half that it needs.
    Operand<typename Form::Element> stacked;
#pragma unroll
    for (int j = 0; j < kHeldRows; ++j)
      stacked.rows[j] = kRows == kSide ? queries.operands[step].rows[j % (kRows / kRowLanes)]
                                       : queries.operands[step / 2 * 2 + j].rows[0];
    multiply(chains[step % 2], stacked,
             keys.operand(step / Tiles::kStepsEach, step % Tiles::kStepsEach));
  }
  Sums<kRows> sums;
#pragma unroll
  for (int j = 0; j < kRows / kRowLanes; ++j)
#pragma unroll
    for (int i = 0; i < kDepth; ++i)
      sums.at[j][i] = chains[0].at[j][i] + chains[1].at[kRows == kSide ? j : 1][i];
  return sums;
}

// A wave takes kCount tiles of slots at a step, and loads the next step's as it uses them up.
template <class Form, int kRows, int kOwnWaves, int kCount>
KVFUSE_DEVICE void decode(const AttentionParams& p) {
  using Tiles = typename Form::Tiles;
  constexpr int kStep = kCount * kSide, kRound = kOwnWaves * kStep;
  start_next_kernel();
  // While the kernel before still runs, the span may be the last step's, or anything. Work starts
  // from that guess, which is nearly always right, and starts again if it was wrong.
  const int likely_row = Job<Form, kRows>::likely_row(p, blockIdx.x);
  const unsigned long long guess =
      load_coherent(reinterpret_cast<const unsigned long long*>(p.slots.spans + likely_row));
  const Job<Form, kRows> job(p, blockIdx.x);
  const int wave = own_wave();
  typename Tiles::template Keys<> keys[kCount];
  typename Tiles::template Values<> values[kCount];
  decltype(job.places(0, 0)) places[kCount], next_places[kCount];

  Span span{int(guess), int(guess >> 32)};
  Split split(job, span, kStep);
  int slot = split.begin + wave * kStep;
  const auto look_up = [&](auto& to, int first) {
#pragma unroll
    for (int t = 0; t < kCount; ++t) to[t] = job.places(first + t * kSide, split.end);
  };
  const auto load_first_step = [&] {
    if (slot >= split.end) return;
#pragma unroll
    for (int t = 0; t < kCount; ++t) keys[t].load(job.keys, places[t]);
#pragma unroll
    for (int t = 0; t < kCount; ++t) values[t].load(job.values, places[t], job.channels);
  };
  const auto look_up_first_steps = [&] {
    look_up(places, slot), look_up(next_places, slot + kRound);
  };
  if (!Form::kMasked) look_up_first_steps();
#ifndef ROUNDS
#define ROUNDS 2
#endif
#ifndef AHEAD
#define AHEAD 0
#endif
#pragma unroll
  for (int t = 0; t < ROUNDS * kCount; ++t)
    prefetch_tile(job, slot + t / kCount * kRound + t % kCount * kSide, split.end);
  await_inputs();
  if (job.run.count == 0) return;

  const Span actual = kOverlaps || job.run.row != likely_row ? p.slots.spans[job.run.row] : span;
  const float tensor_scale = job.of_tensor(p.value_scale);
  if (Form::kMasked) look_up_first_steps();
  load_first_step();
  Queries<Form, kRows> queries(job, 0);
  if (actual.start != span.start || actual.total != span.total) {
    span = actual, split = Split(job, span, kStep), slot = split.begin + wave * kStep;
    look_up_first_steps();
    load_first_step();
  }
  if (int(blockIdx.y) >= split.count) {
    report(p.verdict, job.check(span));
    return;
  }

  // The split that starts last merges them all. It waits only for blocks that already run.
  unsigned started_before = 0;
  if (threadIdx.x == kOwnWaves * kWave - 1 && split.count > 1)
    started_before = atomicAdd(p.starts + blockIdx.x, 1u);

  queries.see(job, span, 0);
  const SlotRange common = job.seen_by_all(span);
  for (; slot < split.end; slot += kRound) {
    const bool has_next = slot + kRound < split.end;
    Sums<kRows> scores[kCount];
#pragma unroll
    for (int t = 0; t < kCount; ++t) {
      scores[t] = products(queries, keys[t]);
#pragma unroll
      for (int i = 0; Form::kMasked && i < kDepth; ++i) {
        if (places[t][column_of(lane_group(), i)] != kNowhere) continue;
#pragma unroll
        for (int j = 0; j < kRows / kRowLanes; ++j) scores[t].at[j][i] = minus_infinity();
      }
      places[t] = next_places[t];
      if (has_next) keys[t].load(job.keys, places[t]);
    }
    if (has_next) look_up(next_places, slot + 2 * kRound);

    Operand<typename Form::Element, kRows> weights[kCount];
    queries.weigh(job, scores, slot, slot < common.begin || slot + kStep > common.end, weights);
#pragma unroll
    for (int t = 0; t < kCount; ++t) {
#pragma unroll
      for (int tile = 0; tile < Tiles::kValueTiles; ++tile)
        multiply(queries.mixed[tile], weights[t],
                 values[t].operand(tile / Tiles::kTilesEach, tile % Tiles::kTilesEach));
      if (has_next) values[t].load(job.values, places[t], job.channels);
      if (AHEAD) prefetch_tile(job, slot + AHEAD * kRound + t * kSide, split.end);
    }
  }

  __shared__ bool last;
  if (threadIdx.x == kOwnWaves * kWave - 1) {
    last = started_before == unsigned(split.count - 1);
    if (last && split.count > 1) p.starts[blockIdx.x] = 0;
  }
  merge<kOwnWaves>(job, queries, wave, split.count, last, tensor_scale);
}

}  // namespace kvfuse

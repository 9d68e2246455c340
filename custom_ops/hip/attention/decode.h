// Attention for a few tokens a row. The slots are split over blocks and then over waves, and each
// wave reads its own straight into registers. The launch is the same for every length.
#pragma once

#include "hip/attention/merge.h"

namespace kvfuse {

// A block's slots. Splits are whole tiles, at least one for each wave, so a short context uses
// few of the blocks. A span that is out of bounds has none.
struct Split : SlotRange {
  int count;

  template <class Job>
  KVFUSE_DEVICE Split(const Job& job, Span span) {
    const bool is_valid = job.run.count && job.check(span).kind == FaultKind::kNone;
    const SlotRange all = is_valid ? job.seen_by_any(span) : SlotRange{};
    const int length = most(all.end - all.begin, 1);
    const int each = most(parts_of(length, int(grid_size().y) * kSide) * kSide, kWaves * kSide);
    count = is_valid ? parts_of(length, each) : 0;
    begin = all.begin + int(own_block().y) * each, end = least(begin + each, all.end);
  }
};

// Brings a tile of slots into L2: half of the lanes its keys, and half its values.
template <class Form, int kRows>
KVFUSE_DEVICE void prefetch_tile(const Job<Form, kRows>& job,
                                 const typename Job<Form, kRows>::Lookup& tile) {
  constexpr int kLine = 128 / sizeof(typename Form::Stored);
  if (!kOverlaps || tile.first >= tile.end) return;
  const bool is_key = own_lane() < kSide;
  const auto* slot = (is_key ? job.keys : job.values) +
                     Index(job.own_place(tile)) * (Form::Where::kStride * Form::kSize);
#pragma unroll
  for (int channel = 0; channel < Form::kSize; channel += kLine)
    if (is_key || channel < job.channels) prefetch(slot + channel);
}

// The products of the queries with one tile of keys.
template <class Form, int kRows, class Keys>
KVFUSE_DEVICE Sums<kRows> products(const Queries<Form, kRows>& queries, const Keys& keys) {
  using Tiles = typename Form::Tiles;
  using Shared = DecodeShared<Form, kRows>;
  const int lane = Shared::kHoldsQueries ? own_lane() + unhoisted(0) : 0;
  const auto query = [&](int step) -> const typename Shared::Query& {
    return Shared::kHoldsQueries ? large_shared<Shared>().queries[step][lane]
                                 : queries.operands[step];
  };
  Sums<> chains[2] = {};  // of dependent instructions
#pragma unroll
  for (int step = 0; step < Tiles::kSteps; ++step) {
    // Half a tile of rows is stacked on its next step. Each chain keeps the half that it needs.
    Operand<typename Form::Element> stacked;
#pragma unroll
    for (int j = 0; j < kHeldRows; ++j)
      stacked.rows[j] = kRows == kSide ? query(step).rows[j % (kRows / kRowLanes)]
                                       : query(step / 2 * 2 + j).rows[0];
    multiply_now(chains[step % 2], stacked,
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

// A wave takes a tile of slots in each round, and loads the next as it uses this one up.
template <class Form, int kRows, bool kMerges = true>
KVFUSE_DEVICE void decode(const AttentionParams& p) {
  using Tiles = typename Form::Tiles;
  constexpr int kRound = kWaves * kSide;
  start_next_kernel();
  // While the kernel before still runs, the span may be the last step's, or anything. Work starts
  // from that guess, which is nearly always right, and starts again if it was wrong.
  const int likely_row = Job<Form, kRows>::likely_row(p, own_block().x);
  const unsigned long long guess =
      load_guess(reinterpret_cast<const unsigned long long*>(p.slots.spans + likely_row));
  const Job<Form, kRows> job(p, own_block().x);
  const int wave = own_wave();
  Span span{int(guess), int(guess >> 32)};
  Split split(job, span);
  int slot = split.begin + wave * kSide;

  typename Tiles::template Keys<> keys;
  typename Tiles::template Values<> values;
  typename Job<Form, kRows>::Lookup first, next;
  decltype(job.places(first)) places;
  const auto look_up_first_tiles = [&] {
    first = job.look_up(slot, split.end), next = job.look_up(slot + kRound, split.end);
  };
  const auto load_first_tile = [&] {
    places = job.places(first);
    if (slot < split.end)
      keys.load(job.keys, places), values.load(job.values, places, job.channels);
  };
  look_up_first_tiles();
  if (!kMerges) prefetch_tile(job, first), give_way(1500);
  const bool is_early = kOverlaps && !Form::kMasked && !Form::Where::kPaged && p.past_is_settled &&
                        least(slot + kSide, split.end) <= span.start;
  is_early ? load_first_tile() : prefetch_tile(job, first);
  if (Form::kSize * Tiles::kBytes <= 256) prefetch_tile(job, next);
  const typename Queries<Form, kRows>::Addresses addresses(job, 0);
  for (const auto* address : addresses.of_row) compute_here(address);
  await_inputs();
  if (job.run.count == 0) return;

  const Span actual = kOverlaps || job.run.row != likely_row ? p.slots.spans[job.run.row] : span;
  const float tensor_scale = job.of_tensor(p.value_scale);
  if (Form::kMasked && kOverlaps) look_up_first_tiles();  // the mask may be new
  if (!is_early) load_first_tile();
  Queries<Form, kRows> queries(job, addresses);
  if constexpr (DecodeShared<Form, kRows>::kHoldsQueries) {
    auto& shared = large_shared<DecodeShared<Form, kRows>>().queries;
#pragma unroll
    for (int step = 0; step < Tiles::kSteps; ++step)
      if (wave == 0) shared[step][own_lane()] = queries.operands[step];
    __syncthreads();
  }
  queries.see(job, span, 0);  // while the loads are in flight
  SlotRange common = job.seen_by_all(span);
  if (actual.start != span.start || actual.total != span.total) {
    span = actual, split = Split(job, span), slot = split.begin + wave * kSide;
    look_up_first_tiles();
    load_first_tile();
    queries.see(job, span, 0), common = job.seen_by_all(span);
  }
  if (int(own_block().y) >= split.count) {
    report(p.verdict, job.check(span));
    return;
  }

  // The split that starts last merges them all. It waits only for blocks that already run.
  unsigned started_before = 0;
  if (kMerges && threadIdx.x == kThreads - 1 && split.count > 1)
    started_before = atomicInc(p.starts + own_block().x, split.count - 1);
  if (!kMerges && threadIdx.x == kThreads - 1 && own_block().y == 0)
    store_coherent(p.unmerged.splits, split.count);

  for (; slot < split.end; slot += kRound) {
    const bool has_next = slot + kRound < split.end;
    Sums<kRows> scores[] = {products(queries, keys)};
#pragma unroll
    for (int i = 0; Form::kMasked && i < kDepth; ++i) {
      if (places[column_of(lane_group(), i)] != kNowhere) continue;
#pragma unroll
      for (int j = 0; j < kRows / kRowLanes; ++j) scores[0].at[j][i] = minus_infinity();
    }
    places = job.places(next);
    if (has_next) next = job.look_up(slot + 2 * kRound, split.end), keys.load(job.keys, places);

    Operand<typename Form::Element, kRows> weights[1];
    queries.weigh(job, scores, slot, slot < common.begin || slot + kSide > common.end, weights);
#pragma unroll
    for (int tile = 0; tile < Tiles::kValueTiles; ++tile)
      multiply_now(queries.mixed[tile], weights[0],
                   values.operand(tile / Tiles::kTilesEach, tile % Tiles::kTilesEach));
    if (has_next) values.load(job.values, places, job.channels);
  }

  __shared__ bool last;
  if (kMerges && threadIdx.x == kThreads - 1) last = started_before == unsigned(split.count - 1);
  merge<kMerges>(job, queries, wave, split.count, last, tensor_scale);
}

}  // namespace kvfuse

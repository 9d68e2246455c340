// Attention for a few tokens a row. The slots are split over blocks and then over waves, and each
// wave reads its own straight into registers. The launch is the same for every length.
#pragma once

#include "hip/attention/merge.h"
#include "hip/attention/slot_stream.h"

namespace kvfuse {

// Where registers are too few for the queries, `products` reads them from shared memory.
template <class Form, int kRows>
KVFUSE_DEVICE void share_if_many(const Queries<Form, kRows>& queries, int wave) {
  if constexpr (DecodeShared<Form, kRows>::kHoldsQueries) {
    auto& shared = large_shared<DecodeShared<Form, kRows>>().queries;
#pragma unroll
    for (int step = 0; step < Form::Tiles::kSteps; ++step)
      if (wave == 0) shared[step][own_lane()] = queries.operands[step];
    __syncthreads();
  }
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

// Adds one tile of values to the queries' sums.
template <class Form, int kRows, class Values>
KVFUSE_DEVICE void mix(Queries<Form, kRows>& queries,
                       const Operand<typename Form::Element, kRows>& weights,
                       const Values& values) {
  using Tiles = typename Form::Tiles;
#pragma unroll
  for (int tile = 0; tile < Tiles::kValueTiles; ++tile)
    multiply_now(queries.mixed[tile], weights,
                 values.operand(tile / Tiles::kTilesEach, tile % Tiles::kTilesEach));
}

// Unless it `kMerges` its splits, the next projection does.
template <class Form, int kRows, bool kMerges = true>
KVFUSE_DEVICE void decode(const AttentionParams& p) {
  start_next_kernel();
  const Assignment<Job<Form, kRows>> assigned(p);
  if (assigned.is_spare()) return;
  const Job<Form, kRows> job = assigned.job();
  const int wave = own_wave();
  typename Form::Tiles::template Keys<> keys;
  typename Form::Tiles::template Values<> values;
  SlotStream<Form, kRows> stream(job, assigned.place, wave, assigned.guess(), keys, values);
  stream.template start<!kMerges>();
  const bool is_early = p.past_is_settled && stream.is_first_tile_past();
  is_early ? stream.load_guessed_tile() : stream.prefetch_first_tile();
  stream.prefetch_second_tile();
  job.prefetch_scales();
  const typename Queries<Form, kRows>::Addresses addresses(job, 0);
  for (const auto* address : addresses.of_row) compute_here(address);

  await_inputs();
  if (job.run.count == 0) return;
  const Span span = assigned.actual();
  const float tensor_scale = job.of_tensor(p.value_scale);
  if (!is_early) stream.load_guessed_tile();
  stream.read_mask();
  Queries<Form, kRows> queries(job, addresses);
  share_if_many(queries, wave);
  queries.see(job, stream.span, 0);  // by the guess, while the loads are in flight
  SlotRange common = job.seen_by_all(stream.span);
  if (stream.guessed_wrong(span)) {
    stream.restart(span);
    queries.see(job, span, 0), common = job.seen_by_all(span);
  } else {
    stream.follow_mask();
  }
  if (assigned.place.own >= stream.split.count) {
    report(p.verdict, job.check(stream.span));
    return;
  }
  const Arrival<kMerges> arrival(p, assigned.place, stream.split.count);
  stream.prefetch_next_layer();

  for (; stream.has_tile(); stream.advance()) {
    Sums<kRows> scores[] = {products(queries, keys)};
    stream.hide_unoccupied(scores[0]);
    stream.load_next_keys();
    Operand<typename Form::Element, kRows> weights[1];
    const bool is_partial = stream.slot < common.begin || stream.slot + kSide > common.end;
    queries.weigh(job, scores, stream.slot, is_partial, weights);
    mix(queries, weights[0], values);
    stream.load_next_values();
  }
  merge(job, queries, wave, stream.split.count, arrival, tensor_scale);
}

}  // namespace kvfuse

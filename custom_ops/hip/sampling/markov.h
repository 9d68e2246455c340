// One step of Markov sampling. Waves stream the projection through the matrix units, once for up
// to 16 rows, and keep each row's best token. The block that ends last compares the blocks' best.
#pragma once

#include "hip/sampling/logits.h"
#include "hip/sparse/indexer.h"

namespace kvfuse {

template <class T>
KVFUSE_DEVICE float rounded_to(float x) {
  T narrowed;
  narrow(x, narrowed);
  return widen(narrowed);
}

KVFUSE_DEVICE Entry exchange_entry(Entry entry, int lane_mask) {
  const auto half = [&](int shift) {
    return Entry(__float_as_uint(exchange(__uint_as_float(unsigned(entry >> shift)), lane_mask)));
  };
  const Entry high = half(32);
  return high << 32 | half(0);
}

// By all threads of every block, after it has stored its winners.
KVFUSE_DEVICE void choose_tokens(const MarkovParams& p) {
  __shared__ bool is_last;
  fence();
  __syncthreads();
  if (threadIdx.x == 0) is_last = atomicAdd(p.arrivals, 1u) == grid_size().x * grid_size().y - 1;
  __syncthreads();
  if (!is_last) return;
  fence();
  if (threadIdx.x == 0) *p.arrivals = 0;
  for (int row = own_wave(); row < p.batch; row += kWaves) {
    Entry best = 0;
#pragma unroll 8
    for (unsigned block = own_lane(); block < grid_size().x; block += kWave)
      best = most(best, load_coherent(p.winners + Index(row) * grid_size().x + block));
#pragma unroll
    for (int distance = kWave / 2; distance > 0; distance /= 2)
      best = most(best, exchange_entry(best, distance));
    if (own_lane() == 0) p.tokens[Index(row) * p.steps + p.step] = column_in(best);
  }
}

// One block for each share of the vocabulary and 16 rows.
template <class Base, class Logit, class Weight, int kRank>
KVFUSE_DEVICE void markov_step(const MarkovParams& p) {
  using Tiles = CacheTiles<Weight, kRank, kRank, 1>;
  __shared__ unsigned seeds[kSide];
  __shared__ float temperatures[kSide];
  __shared__ Entry of_wave[kWaves][kSide];
  start_next_kernel();
  const int wave = own_wave(), stride = grid_size().x * kWaves * kSide;
  int turn = (own_block().x * kWaves + wave) * kSide;
  const auto* projection = static_cast<const Weight*>(p.projection);
  // Every other step goes backwards, and so starts with what is still in L2.
  const int last_tile = (p.vocabulary - 1) / kSide * kSide;
  const auto token_at = [&](int turn) { return p.step % 2 ? most(last_tile - turn, 0) : turn; };
  typename Tiles::template Keys<> tile;
  tile.load(projection, AdjacentPlaces{token_at(turn), p.vocabulary - 1});
  const auto prefetch_tile = [&](int later) {
    const int first = token_at(later);
    if (own_lane() == 0 && later < p.vocabulary)
      prefetch_range(projection + Index(first) * kRank,
                     least(p.vocabulary - first, kSide) * kRank * sizeof(Weight));
  };
  prefetch_tile(turn + stride);
  await_inputs();

  const int first_row = own_block().y * kSide, rows = least(p.batch - first_row, kSide);
  HeldVectors<Weight, Tiles, kRank> before[1];
#pragma unroll
  for (int j = 0; j < kHeldRows; ++j) {
    const int row = first_row + least(j * kRowLanes + row_lane(), rows - 1);
    const long long token =
        p.step ? p.tokens[Index(row) * p.steps + p.step - 1] : data_of<long long>(p.anchors)[row];
    const bool is_known = !report(p.verdict, check_token_id(row, token, p.vocabulary));
    before[0].template load<Weight>(j, p.embedding, is_known ? token : -1);
  }
  if (int(threadIdx.x) < rows) {
    const int row = first_row + threadIdx.x;
    temperatures[threadIdx.x] = data_of<float>(p.temperatures)[row];
    seeds[threadIdx.x] =
        step_seed(data_of<long long>(p.seeds)[row], data_of<long long>(p.positions)[row], p.step);
  }
  __syncthreads();

  const auto place = [&](int row, int token) {
    return (Index(first_row + row) * p.steps + p.step) * p.vocabulary + token;
  };
  Entry best[kDepth] = {};
#pragma unroll 1
  for (; turn < p.vocabulary; turn += stride) {
    const int first = token_at(turn);
    float base[kHeldRows][kDepth];
#pragma unroll
    for (int n = 0; n < kHeldRows * kDepth; ++n) {
      const int row = least(column_of(lane_group(), n % kDepth), rows - 1);
      const int token = least(first + n / kDepth * kRowLanes + row_lane(), p.vocabulary - 1);
      base[n / kDepth][n % kDepth] = load<Base>(p.base, place(row, token));
    }
    prefetch_tile(turn + 2 * stride);
    Sums<> sums[1] = {};
    multiply_keys(sums, tile, before);
    if (turn + stride < p.vocabulary)
      tile.load(projection, AdjacentPlaces{token_at(turn + stride), p.vocabulary - 1});
#pragma unroll
    for (int n = 0; n < kHeldRows * kDepth; ++n) {
      const int j = n / kDepth, i = n % kDepth;
      const int row = column_of(lane_group(), i), token = first + j * kRowLanes + row_lane();
      if (row >= rows || token >= p.vocabulary) continue;
      float z =
          rounded_to<Logit>(rounded_to<Logit>(base[j][i]) + rounded_to<Logit>(sums[0].at[j][i]));
      store<Logit>(p.logits, place(row, token), z);
      if (temperatures[row] > 0) z = z / temperatures[row] + gumbel_noise(seeds[row], token);
      best[i] = most(best[i], entry_of(rank_of(z), token));
    }
  }

#pragma unroll
  for (int i = 0; i < kDepth; ++i) {
#pragma unroll
    for (int distance = 1; distance < kRowLanes; distance *= 2)
      best[i] = most(best[i], exchange_entry(best[i], lane_of(distance, 0)));
    if (row_lane() == 0) of_wave[wave][column_of(lane_group(), i)] = best[i];
  }
  __syncthreads();
  if (int(threadIdx.x) < rows) {
    Entry winner = 0;
#pragma unroll
    for (int other = 0; other < kWaves; ++other) winner = most(winner, of_wave[other][threadIdx.x]);
    store_coherent(p.winners + Index(first_row + threadIdx.x) * grid_size().x + own_block().x,
                   winner);
  }
  choose_tokens(p);
}

}  // namespace kvfuse

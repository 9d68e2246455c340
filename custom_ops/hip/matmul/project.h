// Projections: for a few rows one kernel, and for more a product and then its epilogue.
#pragma once

#include "hip/core/norm.h"
#include "hip/matmul/epilogue.h"
#include "hip/matmul/unmerged.h"
#include "hip/matmul/weights.h"

namespace kvfuse {

// Up to kRows rows, reading the weights once. kSplit waves share kPairs pairs of columns, and
// each lane keeps kDepth chunks of each column in flight. A plain RMS norm's divisor is applied
// last, so the product never waits for it.
template <class Weights, class Input, class Norm, class Epilogue, bool kIsSmall, int kRows,
          int kPairs, int kSplit, int kDepth>
KVFUSE_DEVICE void project_rows(const ProjectParams& p) {
  constexpr int kColumns = 2 * kPairs, kStride = kSplit * kWave, kTeams = kWaves / kSplit;
  constexpr int kSteps = parts_of(Weights::kChunks, kStride);
  constexpr int kBusy = least(kSplit, parts_of(Weights::kChunks, kWave));  // waves of a team
  static_assert(kRows * kPairs <= kWave, "each lane finishes at most one row of one pair");
  start_next_kernel();
  const int lane = own_lane(), wave = own_wave(), part = wave % kSplit;
  const int first_pair = (own_block().x * kTeams + wave / kSplit) * kPairs;
  const auto chunk_at = [&](int step) { return step * kStride + part * kWave + lane; };
  const auto exists = [&](int step) {
    return step < kSteps && (Weights::kChunks % kStride == 0 || chunk_at(step) < Weights::kChunks);
  };

  typename Weights::Held held[kDepth][kColumns] = {};
  const auto fetch = [&](int step, typename Weights::Held(&to)[kColumns]) {
    if (!exists(step)) return;
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      const int column = Epilogue::column(least(first_pair + c / 2, Epilogue::kPairs - 1), c % 2);
      to[c] = Weights::fetch(p.weights, column, chunk_at(step));
    }
  };
  // The down projection, the deep one, gets its place last and has little time to spare.
  if (kIsSmall && kIsLight<Weights>) give_way(kBusy > kWaves / 2 ? 400 : 1000);
#pragma unroll
  for (int step = 0; step < kDepth; ++step) fetch(step, held[step]);
  Norm::template prefetch_constants<Weights::kIn>(p.in);

  // A small product waits on latency, so there all that needs no input is done beforehand.
  constexpr bool kDividesLast = Norm::kExists && !Norm::kCentred && !kPresent<typename Norm::Bias>;
  static_assert(!kIsSmall || (kRows == 1 && kSteps == 1));
  constexpr bool kIsEarly = kIsSmall && kDividesLast == Norm::kExists;
  const SmallInput<Input> small_input(p, least(chunk_at(0), Weights::kChunks - 1));
  float factors[kColumns][kChunk] = {};
  if (kIsEarly && exists(0)) {
    float gain[kChunk] = {1, 1, 1, 1, 1, 1, 1, 1};
    load_chunk<typename Norm::Weight>(gain, p.in.weight, chunk_at(0));
    unsigned later = 0;
#pragma unroll
    for (int i = 0; i < kColumns * kChunk; ++i) {
      float& factor = factors[i / kChunk][i % kChunk];
      compute_here(factor = held[0][i / kChunk][i % kChunk] * gain[i % kChunk]);
      later |= __float_as_uint(factor);
    }
    // Zero, but only once these weights have come: sooner, more loads would hold attention up.
    prefetch_weights(p.prefetches.waiting, later & (p.rows - 1));
  }
  if (!kIsEarly) prefetch_weights(p.prefetches.waiting);
  const int own_row = lane % kRows, own_pair = first_pair + lane / kRows;
  // A team's last wave has the fewest chunks, and often none.
  const bool finishes = part == kSplit - 1 && lane < kRows * kPairs &&
                        (kRows == 1 || own_row < p.rows) && own_pair < Epilogue::kPairs;
  if (kIsEarly) small_input.get_ready();

  await_inputs();
  if (!kIsEarly && !kIsLight<Weights>) prefetch_while_working(p.prefetches);
  decltype(small_input.chunk()) early_input{};
  if (kIsEarly && small_input.kIsStored && exists(0)) early_input = small_input.chunk();
  Epilogue epilogue;
  if (finishes) epilogue.prepare(p, own_row, own_pair);
  if (!small_input.kIsStored) early_input = small_input.chunk();

  float sums[kRows][kColumns] = {}, squares[kRows] = {};
  if constexpr (kIsEarly) {
    if (exists(0)) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        squares[0] += early_input[i] * early_input[i];
#pragma unroll
        for (int c = 0; c < kColumns; ++c) sums[0][c] += early_input[i] * factors[c][i];
      }
    }
  } else {
    const auto row_of = [&](int r) { return kRows == 1 ? 0 : least(r, p.rows - 1); };
    Moments moments[kRows];
    if constexpr (!kDividesLast) {
#pragma unroll
      for (int r = 0; r < kRows; ++r)
        moments[r] = Norm::template moments<Input, Weights::kIn, kWave>(
            p.in, row_of(r), lane, [](float x) { return sum_lanes(x); });
    }
#pragma unroll 1
    for (int base = 0; base < kSteps; base += kDepth) {
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        if (!exists(base + d)) continue;
        const int chunk = chunk_at(base + d);
        float gain[kChunk], shift[kChunk] = {};
        load_chunk<typename Norm::Weight>(gain, p.in.weight, chunk);
        load_chunk<typename Norm::Bias>(shift, p.in.bias, chunk);
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const auto input = Chunk<Input>::at(p.in.x, row_of(r) * Weights::kChunks + chunk);
#pragma unroll
          for (int i = 0; i < kChunk; ++i) {
            float x = input[i];
            if constexpr (kDividesLast) {
              squares[r] += x * x;
              x *= gain[i];
            } else if constexpr (Norm::kExists) {
              x = (x - moments[r].mean) * moments[r].factor * gain[i] + shift[i];
            }
#pragma unroll
            for (int c = 0; c < kColumns; ++c) sums[r][c] += x * held[d][c][i];
          }
        }
        if constexpr (kSteps > kDepth) fetch(base + d + kDepth, held[d]);
      }
    }
  }

  __shared__ float shares[kWaves][kRows][kColumns + 1];  // the last is the sum of squares
#pragma unroll
  for (int r = 0; r < kRows && part < kBusy; ++r) {
    shares[wave][r][lane / (kWave / kColumns)] = scatter_sums(sums[r]);
    if constexpr (kDividesLast) shares[wave][r][kColumns] = sum_lanes(squares[r]);
  }
  if (kIsEarly && !kIsLight<Weights>) prefetch_while_working(p.prefetches);
  if (finishes) epilogue.aim(p, own_row, own_pair);
  __syncthreads();
  if (!finishes) return;
  float a = 0, b = 0, square = 0;
#pragma unroll
  for (int other = 0; other < kBusy; ++other) {
    const float* share = shares[wave - part + other][own_row];
    a += share[lane / kRows * 2], b += share[lane / kRows * 2 + 1];
    if constexpr (kDividesLast) square += share[kColumns];
  }
  const float factor = kDividesLast ? rsqrtf(square * (1.0f / Weights::kIn) + p.in.epsilon) : 1;
  epilogue.finish(p, own_row, own_pair, a * factor, b * factor);
}

// The large product where there is no BLAS: a block makes a square of `sums`, a thread 4 by 4.
template <class Weights, class Input, class Sum>
KVFUSE_DEVICE void project_tiles(const ProjectParams& p) {
  constexpr int kSlabChunks = kThreads / kTileSide, kSlab = kSlabChunks * kChunk;
  constexpr int kOwn = 4, kAcross = kTileSide / kOwn,
                kColumnTiles = parts_of(Weights::kOut, kTileSide);
  __shared__ float inputs[kSlab][kTileSide + 1], weights[kSlab][kTileSide + 1];
  start_next_kernel();
  await_inputs();
  const int first_row = own_block().x / kColumnTiles * kTileSide;
  const int first_column = own_block().x % kColumnTiles * kTileSide;
  const int line = threadIdx.x / kSlabChunks, part = threadIdx.x % kSlabChunks;
  const int down = threadIdx.x / kAcross, across = threadIdx.x % kAcross;
  float sums[kOwn][kOwn] = {};
  for (int base = 0; base < Weights::kChunks; base += kSlabChunks) {
    const bool exists = base + part < Weights::kChunks;
    const int chunk = exists ? base + part : 0;
    const Index row = least(first_row + line, p.rows - 1);
    const auto x = Chunk<Input>::at(p.in.x, row * Weights::kChunks + chunk);
    const auto w = Weights::fetch(p.weights, least(first_column + line, Weights::kOut - 1), chunk);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      inputs[part * kChunk + i][line] = exists ? x[i] : 0;
      weights[part * kChunk + i][line] = exists ? w[i] : 0;
    }
    __syncthreads();
#pragma unroll 8
    for (int k = 0; k < kSlab; ++k)
#pragma unroll
      for (int r = 0; r < kOwn; ++r)
#pragma unroll
        for (int c = 0; c < kOwn; ++c)
          sums[r][c] += inputs[k][down + r * kAcross] * weights[k][across + c * kAcross];
    __syncthreads();
  }
#pragma unroll
  for (int r = 0; r < kOwn; ++r)
#pragma unroll
    for (int c = 0; c < kOwn; ++c) {
      const int row = first_row + down + r * kAcross, column = first_column + across + c * kAcross;
      if (row < p.rows && column < Weights::kOut)
        store<Sum>(p.sums, Index(row) * Weights::kOut + column, sums[r][c]);
    }
}

// The epilogue of a large product. A thread takes one pair of a few rows, to have more in flight.
template <class Epilogue, class Sum, int kOut>
KVFUSE_DEVICE void project_finish(const ProjectParams& p) {
  start_next_kernel();
  await_inputs();
  const Index at = global_thread(), first_row = at / Epilogue::kPairs * kFinishedRows;
  if (first_row >= p.rows) return;
  const int pair = int(at % Epilogue::kPairs);
  Epilogue epilogues[kFinishedRows];
  float sums[kFinishedRows][2];
#pragma unroll
  for (int r = 0; r < kFinishedRows; ++r) {
    const int row = least(int(first_row) + r, p.rows - 1);
    epilogues[r].prepare(p, row, pair);
    for (int side = 0; side < 2; ++side)
      sums[r][side] = load<Sum>(p.sums, Index(row) * kOut + Epilogue::column(pair, side));
  }
#pragma unroll
  for (int r = 0; r < kFinishedRows; ++r) {
    if (first_row + r >= p.rows) continue;
    epilogues[r].aim(p, int(first_row) + r, pair);
    epilogues[r].finish(p, int(first_row) + r, pair, sums[r][0], sums[r][1]);
  }
}

}  // namespace kvfuse

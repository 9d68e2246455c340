// Projections of many rows: a matrix product, and then its epilogue.
#pragma once

#include "hip/matmul/epilogue.h"
#include "hip/matmul/weights.h"

namespace kvfuse {

// The float32 product where there is no BLAS: a block makes a square of `sums`, a thread 4 by 4.
template <class Weights>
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
    const auto x = Chunk<float>::at(p.in.x, row * Weights::kChunks + chunk);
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
        store<float>(p.sums, Index(row) * Weights::kOut + column, sums[r][c]);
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
    epilogues[r].finish(p, int(first_row) + r, pair, {{sums[r][0], sums[r][1]}});
  }
}

}  // namespace kvfuse

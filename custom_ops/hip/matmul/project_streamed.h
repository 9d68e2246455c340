// A projection of a few rows that streams its weights: a lane loads a later chunk of each column
// as it uses one up.
#pragma once

#include "hip/matmul/team.h"

namespace kvfuse {

template <class Form, class Shape>
KVFUSE_DEVICE void project_streamed(const ProjectParams& p) {
  using Team = kvfuse::Team<Form, Shape>;
  using Weights = typename Form::Weights;
  using Input = typename Form::Input;
  using Norm = typename Form::Norm;
  constexpr int kRows = Shape::kRows, kDepth = Shape::kDepth;
  start_next_kernel();
  const Team team{};
  typename Team::Held held[kDepth] = {};
  team.start(p, held);
  prefetch_weights(p.prefetches.waiting);
  const Finisher own = team.finisher(p);

  await_inputs();
  prefetch_while_working<Shape>(p.prefetches);
  typename Form::Epilogue epilogue;
  if (own.exists) epilogue.prepare(p, own.row, own.pair);

  float sums[kRows][Shape::kColumns] = {}, squares[kRows] = {};
  const auto row_of = [&](int r) { return kRows == 1 ? 0 : least(r, p.rows - 1); };
  Moments moments[kRows];
  if constexpr (!Form::kDividesLast) {
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      moments[r] = Norm::template moments<Input, Weights::kIn, kWave>(
          p.in, row_of(r), team.lane, [](float x) { return sum_lanes(x); });
  }

#pragma unroll 1
  for (int base = 0; base < Team::kSteps; base += kDepth) {
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      if (!team.has_chunk(base + d)) continue;
      const int chunk = team.chunk_at(base + d);
      float gain[kChunk], shift[kChunk] = {};
      load_chunk<typename Norm::Weight>(gain, p.in.weight, chunk);
      load_chunk<typename Norm::Bias>(shift, p.in.bias, chunk);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const auto input = Chunk<Input>::at(p.in.x, row_of(r) * Weights::kChunks + chunk);
#pragma unroll
        for (int i = 0; i < kChunk; ++i) {
          float x = input[i];
          if constexpr (Form::kDividesLast) {
            squares[r] += x * x;
            x *= gain[i];
          } else if constexpr (Norm::kExists) {
            x = (x - moments[r].mean) * moments[r].factor * gain[i] + shift[i];
          }
#pragma unroll
          for (int c = 0; c < Shape::kColumns; ++c) sums[r][c] += x * held[d][c][i];
        }
      }
      if constexpr (Team::kSteps > kDepth) team.fetch(p, base + d + kDepth, held[d]);
    }
  }

  team.share(sums, squares);
  team.finish(p, own, epilogue);
}

}  // namespace kvfuse

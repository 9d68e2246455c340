// A projection of one row whose weights all fit in registers. It waits on latency, so all that
// needs no input is done beforehand, and one multiplication for each weight is left.
#pragma once

#include "hip/matmul/team.h"
#include "hip/matmul/unmerged.h"

namespace kvfuse {

template <class Form, class Shape>
KVFUSE_DEVICE void project_small(const ProjectParams& p) {
  using Team = kvfuse::Team<Form, Shape>;
  static_assert(Shape::kRows == 1 && Team::kSteps == 1, "a lane holds one chunk of each column");
  start_next_kernel();
  const Team team{};
  typename Team::Held held[1] = {};
  team.start(p, held);
  const SmallInput<typename Form::Input> input(p,
                                               least(team.chunk_at(0), Form::Weights::kChunks - 1));

  float factors[Shape::kColumns][kChunk] = {};  // the weights, widened, times the norm's gain
  if (team.has_chunk(0)) {
    float gain[kChunk] = {1, 1, 1, 1, 1, 1, 1, 1};
    load_chunk<typename Form::Norm::Weight>(gain, p.in.weight, team.chunk_at(0));
    unsigned later = 0;
#pragma unroll
    for (int i = 0; i < Shape::kColumns * kChunk; ++i) {
      float& factor = factors[i / kChunk][i % kChunk];
      compute_here(factor = held[0][i / kChunk][i % kChunk] * gain[i % kChunk]);
      later |= __float_as_uint(factor);
    }
    // Zero, but only once these weights have come: sooner, more loads would hold attention up.
    prefetch_weights(p.prefetches.waiting, later & (p.rows - 1));
  }
  const Finisher own = team.finisher(p);
  input.get_ready();

  await_inputs();
  // The epilogue's loads go behind a plain load of the input, but ahead of a merge.
  decltype(input.chunk()) x{};
  if (input.kIsStored && team.has_chunk(0)) x = input.chunk();
  typename Form::Epilogue epilogue;
  if (own.exists) epilogue.prepare(p, own.row, own.pair);
  if (!input.kIsStored) x = input.chunk();

  float sums[1][Shape::kColumns] = {}, squares[1] = {};
  if (team.has_chunk(0)) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      squares[0] += x[i] * x[i];
#pragma unroll
      for (int c = 0; c < Shape::kColumns; ++c) sums[0][c] += x[i] * factors[c][i];
    }
  }

  team.share(sums, squares);
  prefetch_while_working<Shape>(p.prefetches);
  team.finish(p, own, epilogue);
}

}  // namespace kvfuse

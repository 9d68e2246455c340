// A product for each head. A wave has 16 rows of one head's matrix, and a part of their width.
#pragma once

#include "hip/arch/tile.h"
#include "hip/latent/params.h"
#include "hip/matmul/weights.h"

namespace kvfuse {

// HeadTiling::kSegment channels of 16 vectors.
template <class Element>
struct HeadSegment {
  static constexpr int kSteps = HeadTiling::kSegment / kSide, kStepsEach = kChunk / kDepth;
  static constexpr int kOwn = kSteps / kStepsEach;  // a lane's chunks of a vector

  Operand<Element> steps[kSteps];

  // `fetch(j, chunk)` gives a chunk of the lane's j-th vector, of which there are kChunks.
  template <int kChunks, class Fetch>
  KVFUSE_DEVICE void load(int segment, Fetch fetch) {
    const auto chunk_of = [&](int n) { return (segment * kOwn + n) * kGroups + lane_group(); };
    decltype(fetch(0, 0)) chunks[kHeldRows][kOwn];
#pragma unroll
    for (int at = 0; at < kHeldRows * kOwn; ++at)
      chunks[at / kOwn][at % kOwn] = fetch(at / kOwn, least(chunk_of(at % kOwn), kChunks - 1));
#pragma unroll
    for (int at = 0; at < kHeldRows * kSteps; ++at) {
      const int j = at / kSteps, step = at % kSteps, n = step / kStepsEach;
      steps[step].rows[j] = run_in(chunks[j][n], step % kStepsEach * kDepth);
      if (chunk_of(n) >= kChunks) steps[step].rows[j] = {};
    }
  }

 private:
  template <class Loaded>
  static KVFUSE_DEVICE auto run_in(const Loaded& chunk, int first) {
    if constexpr (kSame<Loaded, Chunk<Element>> && sizeof(Element) == 2) {
      Packed<kDepth / 2> run;
#pragma unroll
      for (int i = 0; i < kDepth / 2; ++i) run.words[i] = chunk.words[0].at[first / 2 + i];
      return run;
    } else {
      float run[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth; ++i) run[i] = chunk[first + i];
      return pack<Element>(run);
    }
  }
};

template <class Weights, class Output, int kHeads>
class HeadProduct {
  using Segment = HeadSegment<typename Weights::Element>;
  static constexpr int kParts = HeadTiling(Weights::kIn, kWaves).parts;
  static constexpr int kColumns = HeadTiling(Weights::kIn, kWaves).columns;
  static constexpr int kBlocksEach = parts_of(Weights::kOut, kColumns);
  static constexpr int kSegments = parts_of(Weights::kIn, kParts* HeadTiling::kSegment);

 public:
  static constexpr int kBlocks = kHeads * kBlocksEach;

  KVFUSE_DEVICE HeadProduct(const HeadsParams& params, unsigned block)
      : head(block / kBlocksEach),
        p(params),
        wave_(own_wave()),
        first_column_(block % kBlocksEach * kColumns + wave_ / kParts * kSide) {
    load_weights(0);
  }

  // For up to 16 tokens from `first` on, and below `end`. `fetch(token, chunk)` gives the head's
  // input.
  template <class Fetch>
  KVFUSE_DEVICE void multiply_tokens(int first, int end, Fetch fetch) {
    Sums<> sums = {};
#pragma unroll 1
    for (int turn = 0; turn < kSegments; ++turn) {
      Segment tokens;
      tokens.template load<Weights::kChunks>(segment(turn), [&](int j, int chunk) {
        return fetch(least(first + j * kRowLanes + row_lane(), end - 1), chunk);
      });
#pragma unroll
      for (int step = 0; step < Segment::kSteps; ++step)
        multiply(sums, tokens.steps[step], weights_.steps[step]);
      if (kSegments > 1 && (turn + 1 < kSegments || first + kSide < end))
        load_weights((turn + 1) % kSegments);
    }
    add_up_parts(sums);
    if (wave_ % kParts) return;
    constexpr int kRun = column_of(0, 1) == 1 && Weights::kOut % 2 == 0 ? 2 : 1;
#pragma unroll
    for (int at = 0; at < kHeldRows * kDepth; at += kRun) {
      const Index token = first + at / kDepth * kRowLanes + row_lane();
      const int column = first_column_ + column_of(lane_group(), at % kDepth);
      float run[kRun];
#pragma unroll
      for (int i = 0; i < kRun; ++i) run[i] = sums.at[at / kDepth][at % kDepth + i];
      if (token < end && column < Weights::kOut)
        store_run<Output>(p.output, (token * kHeads + head) * Weights::kOut + column, run);
    }
  }

  const int head;

 private:
  KVFUSE_DEVICE int segment(int turn) const { return turn * kParts + wave_ % kParts; }

  KVFUSE_DEVICE void load_weights(int turn) {
    weights_.template load<Weights::kChunks>(segment(turn), [&](int j, int chunk) {
      const int column = least(first_column_ + j * kRowLanes + row_lane(), Weights::kOut - 1);
      return Weights::fetch(p.weights, Index(head) * Weights::kOut + column, chunk);
    });
  }

  KVFUSE_DEVICE void add_up_parts(Sums<>& sums) const {
    if constexpr (kParts > 1) {
      constexpr int kCount = kHeldRows * kDepth;
      __shared__ float of_wave[kWaves][kCount][kWave];
#pragma unroll
      for (int at = 0; at < kCount; ++at)
        of_wave[wave_][at][own_lane()] = sums.at[at / kDepth][at % kDepth];
      __syncthreads();
#pragma unroll
      for (int at = kCount; at < kParts * kCount && wave_ % kParts == 0; ++at)
        sums.at[at % kCount / kDepth][at % kDepth] +=
            of_wave[wave_ + at / kCount][at % kCount][own_lane()];
      if (p.tokens > kSide) __syncthreads();
    }
  }

  const HeadsParams& p;
  int wave_, first_column_;
  Segment weights_;
};

// The blocks along y take turns with the tokens.
template <class Weights, class Input, class Output, int kHeads>
KVFUSE_DEVICE void project_heads(const HeadsParams& p) {
  start_next_kernel();
  HeadProduct<Weights, Output, kHeads> product(p, own_block().x);
  await_inputs();
#pragma unroll 1
  for (int first = own_block().y * kSide; first < p.tokens; first += grid_size().y * kSide)
    product.multiply_tokens(first, p.tokens, [&](Index token, int chunk) {
      return Chunk<Input>::at(p.x, (token * kHeads + product.head) * Weights::kChunks + chunk);
    });
}

}  // namespace kvfuse

// What the projection kernels for a few rows share: their types, and their help to later ones.
#pragma once

#include "hip/core/norm.h"
#include "hip/matmul/epilogue.h"
#include "hip/matmul/weights.h"

namespace kvfuse {

template <class WeightsType, class InputType, class NormType, class EpilogueType>
struct ProjectForm {
  using Weights = WeightsType;
  using Input = InputType;
  using Norm = NormType;
  using Epilogue = EpilogueType;
  // A plain RMS norm's divisor is applied to the sums, so the product never waits for it.
  static constexpr bool kDividesLast =
      Norm::kExists && !Norm::kCentred && !kPresent<typename Norm::Bias>;
};

// A chunk of the input, rounded, in the order in which its weights are unpacked.
template <class Weights>
KVFUSE_DEVICE Packed<4> in_order(const float (&x)[kChunk]) {
  float ordered[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) ordered[i] = x[Weights::order(i)];
  return pack<typename Weights::Element>(ordered);
}

// By one thread of each block. `zero` holds the prefetch back until it is known.
KVFUSE_DEVICE void prefetch_share(const Prefetch& range, unsigned zero = 0) {
  if (!range.bytes) return;
  for (unsigned piece = own_block().x; piece < kPrefetchPieces; piece += grid_size().x)
    prefetch_range(range.first + Index(piece) * range.stride + zero, range.bytes);
}

KVFUSE_DEVICE void prefetch_weights(const Prefetch& range, unsigned zero = 0) {
  if (kKernelsOverlap && threadIdx.x == 0) prefetch_share(range, zero);
}

template <class Shape>
KVFUSE_DEVICE void prefetch_while_working(const Prefetches& prefetches) {
  if constexpr (!Shape::kIsLight)
    prefetch_weights(prefetches.working[0]), prefetch_weights(prefetches.working[1]);
}

}  // namespace kvfuse

// RMS and layer normalisation.
#pragma once

#include "hip/pointwise.h"

namespace kvfuse {

struct Moments {
  float mean = 0, factor = 1;
};

// With None for a Weight there is no norm.
template <class WeightType, class BiasType, bool kIsCentred>
struct Norm {
  using Weight = WeightType;
  using Bias = BiasType;
  static constexpr bool kExists = kPresent<Weight>, kCentred = kIsCentred;

  // The caller takes every kStride-th element from `first` on, and `sum` adds up the callers.
  template <class Input, int kWidth, int kStride, class Sum>
  static KVFUSE_DEVICE Moments moments(const NormInputs& p, Index row, int first, Sum sum) {
    Moments result;
    const auto mean_of = [&](auto function) {
      float total = 0;
#pragma unroll 8
      for (int i = first; i < kWidth; i += kStride)
        total += function(load<Input>(p.x, row * kWidth + i) - result.mean);
      return sum(total) / kWidth;
    };
    if constexpr (kCentred) result.mean = mean_of([](float x) { return x; });
    if constexpr (kExists)
      result.factor = 1 / sqrtf(mean_of([](float x) { return x * x; }) + p.epsilon);
    return result;
  }
};

// One block a row. With no norm it only converts the rows of a large product.
template <class Input, class Norm, class Sink, int kWidth>
KVFUSE_DEVICE void normalise(const NormParams& p) {
  start_next_kernel();
  await_inputs();
  const Moments moments = Norm::template moments<Input, kWidth, kThreads>(
      p.in, blockIdx.x, threadIdx.x, [](float x) { return sum_block(x); });
#pragma unroll 4
  for (int i = threadIdx.x; i < kWidth; i += kThreads) {
    const Index at = Index(blockIdx.x) * kWidth + i;
    float x = load<Input>(p.in.x, at);
    if constexpr (Norm::kExists)
      x = (x - moments.mean) * moments.factor * load<typename Norm::Weight>(p.in.weight, i) +
          load<typename Norm::Bias>(p.in.bias, i);
    store<typename Sink::Output>(p.sink.output, at, Sink::result(p.sink, at, i, x));
  }
}

}  // namespace kvfuse

// RMS and layer normalisation.
#pragma once

#include "hip/core/pointwise.h"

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

  // They have left L2 since the last step, and would be the first thing to wait for.
  template <int kWidth>
  static KVFUSE_DEVICE void prefetch_constants(const NormInputs& p) {
    const Index channel = global_thread() * 32;
    if (channel >= kWidth) return;
    if constexpr (kExists) prefetch(static_cast<const Weight*>(p.weight) + channel);
    if constexpr (kPresent<Bias>) prefetch(static_cast<const Bias*>(p.bias) + channel);
  }
};

// A row that a block reads once. It can be made before `await_inputs`, and loads the constants.
template <class Norm, int kChunks, int kBlockThreads = kThreads>
class NormedRow {
 public:
  static constexpr int kOwn = parts_of(kChunks, kBlockThreads);

  // A thread's chunks, as they are stored. Nothing waits for them until they are used.
  template <class T>
  struct Loaded {
    KVFUSE_DEVICE Loaded(const void* array, Index row) {
      if constexpr (kPresent<T>)
        each([&](int n, int chunk) { chunks[n] = Chunk<T>::at(array, row * kChunks + chunk); });
    }
    KVFUSE_DEVICE const Chunk<T>& operator[](int n) const { return chunks[n]; }

    Chunk<T> chunks[kOwn];
  };

  KVFUSE_DEVICE explicit NormedRow(const NormInputs& p)
      : gains_(p.weight, 0), shifts_(p.bias, 0), epsilon_(p.epsilon) {}

  template <class Input>
  static KVFUSE_DEVICE Loaded<Input> load(const void* rows, Index row) {
    return {rows, row};
  }

  // Calls `work(n, index)` for the thread's n-th chunk.
  template <class Work>
  static KVFUSE_DEVICE void each(Work work) {
    const unsigned thread = own_thread();
#pragma unroll
    for (int n = 0; n < kOwn; ++n) {
      const int chunk = n * kBlockThreads + thread;
      if (kChunks % kBlockThreads == 0 || chunk < kChunks) work(n, chunk);
    }
  }

  // Calls `use(index, chunk)` with each normalised chunk of `given`.
  template <class Given, class Use>
  KVFUSE_DEVICE void each_chunk(const Given& given, Use use) const {
    float x[kOwn][kChunk];
    const auto each_element = [&](auto work) {
      each([&](int n, int) {
#pragma unroll
        for (int i = 0; i < kChunk; ++i) work(x[n][i], n, i);
      });
    };
    each_element([&](float& a, int n, int i) { a = given[n][i]; });
    if constexpr (Norm::kExists) {
      float total = 0, squares = 0;
      if constexpr (Norm::kCentred) {
        each_element([&](float a, int, int) { total += a; });
        const float mean = sum_block<kBlockThreads>(total) / (kChunks * kChunk);
        each_element([&](float& a, int, int) { a -= mean; });
      }
      each_element([&](float a, int, int) { squares += a * a; });
      const float factor =
          rsqrtf(sum_block<kBlockThreads>(squares) * (1.0f / (kChunks * kChunk)) + epsilon_);
      each_element([&](float& a, int n, int i) { a = a * factor * gains_[n][i] + shifts_[n][i]; });
    }
    each([&](int n, int chunk) { use(chunk, x[n]); });
  }

 private:
  Loaded<typename Norm::Weight> gains_;
  Loaded<typename Norm::Bias> shifts_;
  float epsilon_;
};

// One block a row. With no norm it only converts the rows of a large product.
template <class Input, class Norm, class Sink, int kWidth>
KVFUSE_DEVICE void normalise(const NormParams& p) {
  start_next_kernel();
  await_inputs();
  const Moments moments = Norm::template moments<Input, kWidth, kThreads>(
      p.in, own_block().x, threadIdx.x, [](float x) { return sum_block(x); });
#pragma unroll 4
  for (int i = threadIdx.x; i < kWidth; i += kThreads) {
    const Index at = Index(own_block().x) * kWidth + i;
    float x = load<Input>(p.in.x, at);
    if constexpr (Norm::kExists)
      x = (x - moments.mean) * moments.factor * load<typename Norm::Weight>(p.in.weight, i) +
          load<typename Norm::Bias>(p.in.bias, i);
    store<typename Sink::Output>(p.sink.output, at, Sink::result(p.sink, at, i, x));
  }
}

}  // namespace kvfuse

// The input of a small projection: a row in memory, or attention's splits, which each of its blocks
// merges for itself. That is faster than attention's own merge, which waits for a message.
#pragma once

#include "hip/attention/attention.h"
#include "hip/matmul/params.h"

namespace kvfuse {

template <int kHeads, int kSize>
struct Splits {};

// It is made before `await_inputs`, and `get_ready` has its addresses worked out by then. Unless
// it `kIsStored`, all threads must call `chunk`.
template <class Input>
struct SmallInput {
  static constexpr bool kIsStored = true;

  const Input* own;

  KVFUSE_DEVICE SmallInput(const ProjectParams& p, int index)
      : own(static_cast<const Input*>(p.in.x) + index * kChunk) {}

  KVFUSE_DEVICE void get_ready() const { compute_here(own); }
  KVFUSE_DEVICE Chunk<Input> chunk() const { return Chunk<Input>::at(own, 0); }
};

template <int kHeads, int kSize>
struct SmallInput<Splits<kHeads, kSize>> {
  static constexpr bool kIsStored = false;
  static constexpr int kOwn = Unmerged::kChannelsEach, kAtOnce = Unmerged::kSplitsAtOnce;
  static constexpr int kWidth = kHeads * kSize, kStride = Unmerged::floats_of_split(kHeads, kSize);

  const ProjectParams& p;
  int index, wave = own_wave(), channel = least(int(threadIdx.x) * kOwn, kWidth - kOwn);
  int guess = in_range(load_guess(p.unmerged.splits));  // the count of the layer before
  const float* sums = static_cast<const float*>(p.in.x) + channel;
  const float* summary = summary_of(0, guess);

  KVFUSE_DEVICE SmallInput(const ProjectParams& params, int chunk) : p(params), index(chunk) {}

  KVFUSE_DEVICE void get_ready() const { compute_here(sums), compute_here(summary); }

  KVFUSE_DEVICE Chunk<float> chunk() const {
    auto& merged = large_shared<Words[kWidth / kOwn]>();
    if (wave * kWave < kWidth / kOwn) {
      // Nothing may use the count until the first splits' loads are in flight too.
      const unsigned long long count = kOverlaps ? load_coherent(p.unmerged.splits) : guess;
      Softmax<kOwn> state = merge_some(sums, summary, guess);
      if (int(count) != guess || guess > kAtOnce) {
        const int actual = in_range(count);
        if (actual != guess) state = {};
#pragma unroll 1
        for (int begin = actual == guess ? kAtOnce : 0; begin < actual; begin += kAtOnce)
          state.merge(
              merge_some(sums + begin * kStride, summary_of(begin, actual), actual - begin));
      }
      const float factor = state.total == 0 ? 0 : reciprocal(state.total);
#pragma unroll
      for (float& sum : state.sums) sum *= factor;
      if (threadIdx.x < kWidth / kOwn) store_run<float>(merged, channel, state.sums);
    }
    __syncthreads();
    return Chunk<float>::at(merged, index);
  }

 private:
  KVFUSE_DEVICE int in_range(unsigned long long count) const {
    return most(least(int(count), p.unmerged.most_splits), 1);
  }

  // kAtOnce adjacent lanes have one head, and lane i weighs the i-th split.
  KVFUSE_DEVICE const float* summary_of(int begin, int end) const {
    return static_cast<const float*>(p.in.x) +
           least(begin + own_lane() % kAtOnce, end - 1) * kStride + kWidth + channel / kSize * 2;
  }

  // Up to kAtOnce splits.
  static KVFUSE_DEVICE Softmax<kOwn> merge_some(const float* first, const float* weighed,
                                                int count) {
    const auto summary = load_coherent(reinterpret_cast<const unsigned long long*>(weighed));
    Words sums[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      if (i < count) sums[i] = load_here(reinterpret_cast<const Words*>(first + i * kStride));

    const float maximum = __uint_as_float(unsigned(summary));
    Softmax<kOwn> state{most_in_lanes<kAtOnce>(maximum)};
    const float own_weight =
        own_lane() % kAtOnce < count ? power_of_two(maximum - state.maximum) : 0;
    state.total = sum_lanes<kAtOnce>(own_weight * __uint_as_float(unsigned(summary >> 32)));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float weight = __uint_as_float(read_lane<kAtOnce>(__float_as_uint(own_weight), i));
#pragma unroll
      for (int c = 0; c < kOwn; ++c) state.sums[c] += weight * __uint_as_float(sums[i].at[c]);
    }
    return state;
  }
};

}  // namespace kvfuse

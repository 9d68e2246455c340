// The input of a small projection: a row in memory, or attention's splits, which each of its blocks
// merges for itself. That is faster than attention's own merge, which waits for a message.
#pragma once

#include "hip/attention.h"

namespace kvfuse {

template <int kHeads, int kSize>
struct Splits {};

// It is made before `await_inputs`, and all threads call `chunk` afterwards.
template <class Input>
struct SmallInput {
  static constexpr bool kIsStored = true;

  KVFUSE_DEVICE explicit SmallInput(const ProjectParams&) {}

  KVFUSE_DEVICE Chunk<Input> chunk(const ProjectParams& p, int index) const {
    return Chunk<Input>::at(p.in.x, index);
  }
};

template <int kHeads, int kSize>
struct SmallInput<Splits<kHeads, kSize>> {
  static constexpr bool kIsStored = false;
  static constexpr int kOwn = Unmerged::kChannelsEach, kAtOnce = Unmerged::kSplitsAtOnce;
  static constexpr int kWidth = kHeads * kSize, kStride = Unmerged::floats_of_split(kHeads, kSize);

  int guess;  // the count of the layer before

  KVFUSE_DEVICE explicit SmallInput(const ProjectParams& p) : guess(count_of(p.unmerged)) {}

  KVFUSE_DEVICE Chunk<float> chunk(const ProjectParams& p, int index) const {
    __shared__ Words merged[kWidth / kOwn];
    if (own_wave() * kWave < kWidth / kOwn) {
      const int actual = kOverlaps ? count_of(p.unmerged) : guess;
      const int channel = least(int(threadIdx.x) * kOwn, kWidth - kOwn);
      Softmax<kOwn> state;
#pragma unroll 1
      for (int count = guess;; count = actual, state = {}) {
#pragma unroll 1
        for (int begin = 0; begin < count; begin += kAtOnce)
          add(state, static_cast<const float*>(p.in.x) + begin * kStride, channel, count - begin);
        if (count == actual) break;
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
  static KVFUSE_DEVICE int count_of(const Unmerged& unmerged) {
    return least(int(load_coherent(unmerged.splits)), unmerged.most_splits);
  }

  // Up to kAtOnce splits. So many adjacent lanes have one head, and lane i weighs the i-th split.
  static KVFUSE_DEVICE void add(Softmax<kOwn>& state, const float* first, int channel, int count) {
    const int weighed = own_lane() % kAtOnce;
    const Packed<2> summary = load_global(reinterpret_cast<const Packed<2>*>(
        first + least(weighed, count - 1) * kStride + kWidth + channel / kSize * 2));
    Words sums[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      if (i < count)
        sums[i] = load_here(reinterpret_cast<const Words*>(first + channel) + i * (kStride / kOwn));
    issue_loads();

    const float maximum = __uint_as_float(summary.words[0]);
    const float highest = fmaxf(state.maximum, most_in_lanes<kAtOnce>(maximum));
    const float own_weight = weighed < count ? power_of_two(maximum - highest) : 0;
    const float decay = power_of_two(state.maximum - highest);
    state.maximum = highest;
    state.total =
        decay * state.total + sum_lanes<kAtOnce>(own_weight * __uint_as_float(summary.words[1]));
#pragma unroll
    for (float& sum : state.sums) sum *= decay;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float weight =
          __uint_as_float(read_lane(__float_as_uint(own_weight), own_lane() - weighed + i));
#pragma unroll
      for (int c = 0; c < kOwn; ++c) state.sums[c] += weight * __uint_as_float(sums[i].at[c]);
    }
  }
};

}  // namespace kvfuse

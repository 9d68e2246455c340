// Attention for a few query rows. Lanes run along the head, and K and V are read in place: from
// memory once, and converted once for each group of rows. Part of simd_kernels.cpp.
#pragma once

#include <cfloat>

#include "cpu/key_block.h"

namespace kvfuse::cpu {
namespace {

constexpr int kGroupRows = 4;
constexpr int kBlockVectors = kKeysPerBlock / kLanes;

using BlockScores = float[kGroupRows][kKeysPerBlock];

// The rows from `first` on, against one block. While it computes, it fetches `ahead`, if any.
struct Group {
  const AttentionTask& task;
  const KeyBlock& block;
  const KeyBlock* ahead;
  int first;
};

// Takes as many keys at once as make one vector of dot products.
template <int kRows, class T>
inline void score_keys(const Group& group, BlockScores& scores) {
  constexpr int kKeys = kLanes / (kRows == 3 ? 4 : kRows), kTogether = kKeys < 4 ? kKeys : 4;
  const int size = group.task.head_size;
  const float* queries = group.task.queries + group.first * size;
  const T* cache = static_cast<const T*>(group.task.keys);
  const int count = (group.block.count + kLanes - 1) / kLanes * kLanes;
  for (int key = 0; key < count; key += kKeys) {
    Floats dots[kLanes] = {};
#pragma GCC unroll 4
    for (int part = 0; part < kKeys; part += kTogether) {
      const T* keys[kTogether];
      for (int k = 0; k < kTogether; ++k) {
        keys[k] = cache + group.block.places[key + part + k];
        if (group.ahead) prefetch(cache + group.ahead->places[key + part + k], size * sizeof(T));
      }
      Floats sums[kRows][kTogether] = {};
      for (int channel = 0; channel < size; channel += kLanes) {
        Floats query[kRows];
        for (int r = 0; r < kRows; ++r) query[r] = load(queries + r * size + channel);
        for (int k = 0; k < kTogether; ++k) {
          const Floats x = load(keys[k] + channel);
          for (int r = 0; r < kRows; ++r) sums[r][k] += query[r] * x;
        }
      }
      for (int r = 0; r < kRows; ++r)
        for (int k = 0; k < kTogether; ++k) dots[r * kKeys + part + k] = sums[r][k];
    }
    float sums[kLanes];
    store(sums, sum_each(dots));
    for (int r = 0; r < kRows; ++r)
      std::memcpy(scores[r] + key, sums + r * kKeys, kKeys * sizeof(float));
  }
}

// Turns a row's scores into weights. Returns the factor by which its earlier weights shrink.
float weigh(const AttentionTask& task, const KeyBlock& block, int row, float* scores) {
  const int count = (block.count + kLanes - 1) / kLanes * kLanes;
  const bool sees_all = block.is_within(task.first[row], task.last[row]);
  float bias[kKeysPerBlock];
  if (task.bias) read_bias(task, block, row, bias);
  Floats highest = splat(task.maxima[row]), total{};
  for (int i = 0; i < count; i += kLanes) {
    Floats score = load(scores + i);
    if (task.softcap > 0) score = soft_cap(score, task.softcap);
    if (task.bias) score += load(bias + i);
    if (!sees_all) {
      const Ints slot = read<Ints>(block.slots + i);
      const Ints seen = (slot >= task.first[row]) & (slot <= task.last[row]) &
                        (lane_numbers(kEachLane) < block.count - i);
      score = seen ? score : splat(kHidden);
    }
    store(scores + i, score);
    highest = larger(highest, score);
  }
  const float maximum = across_lanes(highest, larger);
  for (int i = 0; i < count; i += kLanes) {
    const Floats weight = exp_nonpositive(load(scores + i) - maximum);
    store(scores + i, weight);
    total += weight;
  }
  const float earlier = task.maxima[row];
  const float decay = maximum == earlier ? 1 : exp_nonpositive(splat(earlier - maximum))[0];
  task.maxima[row] = maximum;
  task.totals[row] =
      task.totals[row] * decay + across_lanes(total, [](Floats a, Floats b) { return a + b; });
  return decay;
}

// Handles the channels from `channel` on, kVectors vectors at a time and the rest more narrowly.
template <int kRows, class T, int kVectors>
inline void add_values(const Group& group, const BlockScores& weights, const float* decay,
                       int channel) {
  const int size = group.task.head_size;
  for (; channel + kVectors * kLanes <= size; channel += kVectors * kLanes) {
    const T* cache = static_cast<const T*>(group.task.values) + channel;
    float* sums = group.task.sums + group.first * size + channel;
    Floats sum[kRows][kVectors];
    for (int r = 0; r < kRows; ++r)
      for (int v = 0; v < kVectors; ++v) sum[r][v] = load(sums + r * size + v * kLanes) * decay[r];
    const KeyBlock* ahead = channel * sizeof(T) % kCacheLine ? nullptr : group.ahead;
    for (int i = 0; i < group.block.count; ++i) {
      if (ahead) prefetch(cache + ahead->places[i], kVectors * kLanes * sizeof(T));
      const T* value = cache + group.block.places[i];
      for (int v = 0; v < kVectors; ++v) {
        const Floats x = load(value + v * kLanes);
        for (int r = 0; r < kRows; ++r) sum[r][v] += weights[r][i] * x;
      }
    }
    for (int r = 0; r < kRows; ++r)
      for (int v = 0; v < kVectors; ++v) store(sums + r * size + v * kLanes, sum[r][v]);
  }
  if constexpr (kVectors > 1) add_values<kRows, T, kVectors / 2>(group, weights, decay, channel);
}

template <int kRows, class T>
void attend_group(const Group& group) {
  alignas(kCacheLine) BlockScores scores;
  float decay[kRows];
  score_keys<kRows, T>(group, scores);
  for (int r = 0; r < kRows; ++r)
    decay[r] = weigh(group.task, group.block, group.first + r, scores[r]);
  add_values<kRows, T, (kLanes == 16 || kRows <= 2 ? 4 : 2)>(group, scores, decay, 0);
}

template <class T>
void attend_few(const AttentionTask& task) {
  constexpr void (*kGroups[kGroupRows])(const Group&) = {attend_group<1, T>, attend_group<2, T>,
                                                         attend_group<3, T>, attend_group<4, T>};
  std::memset(task.sums, 0, sizeof(float) * task.rows * task.head_size);
  for (int row = 0; row < task.rows; ++row) task.maxima[row] = -FLT_MAX, task.totals[row] = 0;
  const int groups = (task.rows + kGroupRows - 1) / kGroupRows;
  for_each_block(task, [&](const KeyBlock& block, const KeyBlock& next) {
    for (int index = 0; index < groups; ++index) {
      const int first = task.rows * index / groups, end = task.rows * (index + 1) / groups;
      kGroups[end - first - 1]({task, block, index ? nullptr : &next, first});
    }
  });
}

}  // namespace
}  // namespace kvfuse::cpu

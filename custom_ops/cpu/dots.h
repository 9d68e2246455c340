// The inner loops of the indexer and of Markov sampling.
#pragma once

#include "cpu/key_block.h"

namespace kvfuse::cpu {
namespace {

constexpr int kIndexedKeys = kLanes == 16 ? 8 : 4;  // whose sums fit the registers

// Adds the weighted scores of kVectors vectors of heads, from `head` on. Heads lie across the
// lanes, so a key's logit does not depend on the keys beside it: candidates equal dense logits.
template <int kVectors>
void index_heads(const IndexerTask& task, int head, const float (*keys)[kLargestIndexerHead],
                 const float* scales, Floats* sums) {
  Floats dots[kIndexedKeys][kVectors] = {};
  for (int channel = 0; channel < task.head_size; ++channel) {
    Floats queries[kVectors];
    for (int v = 0; v < kVectors; ++v)
      queries[v] = load_once(task.queries + channel * task.heads + head + v * kLanes);
    for (int key = 0; key < kIndexedKeys; ++key)
      for (int v = 0; v < kVectors; ++v) dots[key][v] += queries[v] * keys[key][channel];
  }
  for (int key = 0; key < kIndexedKeys; ++key) {
    for (int v = 0; v < kVectors; ++v)
      sums[key] +=
          load(task.weights + head + v * kLanes) * larger(Floats{}, dots[key][v] * scales[key]);
  }
}

// Calls visit(first channel, vector) along a row. Zeros fill the last vector.
template <class T, class Visit>
inline void each_vector(const T* row, int size, Visit visit) {
  const int whole = size / kLanes * kLanes;
  for (int channel = 0; channel < whole; channel += kLanes) visit(channel, load(row + channel));
  if (whole == size) return;
  T rest[kLanes] = {};
  std::memcpy(rest, row + whole, (size - whole) * sizeof(T));
  visit(whole, load(rest));
}

void multiply_rows(DType type, const void* matrix, int rows, int size, const float* vector,
                   float* to) {
  with_float_type(type, [&](auto element) {
    for (int64_t row = 0; row < rows; ++row) {
      Floats sums = {};
      each_vector(static_cast<const decltype(element)*>(matrix) + row * size, size,
                  [&](int channel, Floats x) { sums += x * load(vector + channel); });
      to[row] = sum_of_lanes(sums);
    }
  });
}

void index_keys(const IndexerTask& task) {
  alignas(64) float keys[kIndexedKeys][kLargestIndexerHead];
  for (int first = 0; first < task.count; first += kIndexedKeys) {
    const int count = task.count - first < kIndexedKeys ? task.count - first : kIndexedKeys;
    float scales[kIndexedKeys];
    with_cache_type(task.key_type, [&](auto element) {
      using Key = decltype(element);
      for (int key = 0; key < kIndexedKeys; ++key) {
        const int at = first + (key < count ? key : 0);
        each_vector(static_cast<const Key*>(task.keys) + int64_t{task.slots[at]} * task.head_size,
                    task.head_size, [&](int channel, Floats x) { store(keys[key] + channel, x); });
        scales[key] = task.scales[at] * (std::is_same_v<Key, Float8> ? kFloat8Unit : 1);
      }
    });
    Floats sums[kIndexedKeys] = {};
    int head = 0;
    for (; head + 2 * kLanes <= task.heads; head += 2 * kLanes)
      index_heads<2>(task, head, keys, scales, sums);
    if (head < task.heads) index_heads<1>(task, head, keys, scales, sums);
    for (int key = 0; key < count; ++key) task.logits[first + key] = sum_of_lanes(sums[key]);
  }
}

}  // namespace
}  // namespace kvfuse::cpu

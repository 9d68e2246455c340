// Attention for a tile of query rows. Lanes run along the rows, so softmax needs no sum across
// lanes, and each block of K and V is converted once. Part of simd_kernels.cpp.
#pragma once

#include <cfloat>

#include "cpu/key_block.h"

namespace kvfuse::cpu {
namespace {

constexpr int kTileVectors = kLanes == 16 ? 4 : kLanes == 8 ? 3 : 2;  // what the registers hold
constexpr int kTileRows = kTileVectors * kLanes;

// out[i][rows] = out[i][rows] * decay[rows] + sum over k of a(i, k) * b[k][rows]; without
// `decay`, only the sum. `count` is rounded up to 4.
template <int kVectors>
inline void multiply(float* out, const Floats* decay, const float* a, int i_stride, int k_stride,
                     const float* b, int count, int depth) {
  constexpr int kRows = kVectors * kLanes;
  for (int i = 0; i < count; i += 4) {
    Floats sum[4][kVectors];
    for (int j = 0; j < 4; ++j)
      for (int v = 0; v < kVectors; ++v)
        sum[j][v] = decay ? load(out + (i + j) * kRows + v * kLanes) * decay[v] : Floats{};
    for (int k = 0; k < depth; ++k)
      for (int j = 0; j < 4; ++j)
        for (int v = 0; v < kVectors; ++v)
          sum[j][v] += a[(i + j) * i_stride + k * k_stride] * load(b + k * kRows + v * kLanes);
    for (int j = 0; j < 4; ++j)
      for (int v = 0; v < kVectors; ++v) store(out + (i + j) * kRows + v * kLanes, sum[j][v]);
  }
}

// Writes the block's keys or values as [slots][head_size] floats.
void unpack(const AttentionTask& task, const void* cache, const KeyBlock& block, float* to) {
  const int size = task.head_size;
  with_cache_type(task.cache_type, [&](auto element) {
    const auto* from = static_cast<const decltype(element)*>(cache);
    for (int i = 0; i < (block.count + 3) / 4 * 4; ++i)
      convert(from + block.places[i], to + i * size, size);
  });
}

template <int kVectors>
class RowTile {
  static constexpr int kRows = kVectors * kLanes;

 public:
  explicit RowTile(const AttentionTask& task)
      : task_(task),
        size_(task.head_size),
        queries_(task.scratch),
        sums_(queries_ + size_ * kRows),
        unpacked_(sums_ + size_ * kRows),
        scores_(unpacked_ + kKeysPerBlock * size_) {
    std::memset(queries_, 0, sizeof(float) * 2 * size_ * kRows);
    for (int row = 0; row < task.rows; ++row) {
      first_[row / kLanes][row % kLanes] = task.first[row];
      last_[row / kLanes][row % kLanes] = task.last[row];
      for (int c = 0; c < size_; ++c) queries_[c * kRows + row] = task.queries[row * size_ + c];
    }
    for (Floats& maximum : maxima_) maximum = splat(-FLT_MAX);
  }

  void add(const KeyBlock& block) {
    unpack(task_, task_.keys, block, unpacked_);
    multiply<kVectors>(scores_, nullptr, unpacked_, size_, 1, queries_, block.count, size_);
    adjust(block);
    Floats decay[kVectors];
    for (int v = 0; v < kVectors; ++v) decay[v] = weigh(v, block.count);
    unpack(task_, task_.values, block, unpacked_);
    multiply<kVectors>(sums_, decay, unpacked_, 1, size_, scores_, size_, block.count);
  }

  void finish() const {
    for (int row = 0; row < task_.rows; ++row) {
      task_.maxima[row] = maxima_[row / kLanes][row % kLanes];
      task_.totals[row] = totals_[row / kLanes][row % kLanes];
      for (int c = 0; c < size_; ++c) task_.sums[row * size_ + c] = sums_[c * kRows + row];
    }
  }

 private:
  // The cap, the bias and the mask. Most blocks need none.
  void adjust(const KeyBlock& block) {
    for (int i = 0; task_.softcap > 0 && i < block.count * kRows; i += kLanes)
      store(scores_ + i, soft_cap(load(scores_ + i), task_.softcap));
    for (int row = 0; task_.bias && row < task_.rows; ++row) {
      float bias[kKeysPerBlock];
      read_bias(task_, block, row, bias);
      for (int i = 0; i < block.count; ++i) scores_[i * kRows + row] += bias[i];
    }
    if (block.is_within(task_.first[task_.rows - 1], task_.last[0])) return;
    for (int i = 0; i < block.count; ++i) {
      for (int v = 0; v < kVectors; ++v) {
        float* score = scores_ + i * kRows + v * kLanes;
        const Ints seen = (first_[v] <= block.slots[i]) & (last_[v] >= block.slots[i]);
        store(score, seen ? load(score) : splat(kHidden));
      }
    }
  }

  // Turns scores into weights. Returns the factor by which the earlier weights shrink.
  Floats weigh(int v, int count) {
    float* column = scores_ + v * kLanes;
    Floats maximum = maxima_[v], total{};
    for (int i = 0; i < count; ++i) maximum = larger(maximum, load(column + i * kRows));
    for (int i = 0; i < count; ++i) {
      const Floats weight = exp_nonpositive(load(column + i * kRows) - maximum);
      store(column + i * kRows, weight);
      total += weight;
    }
    const Floats decay = exp_nonpositive(maxima_[v] - maximum);
    totals_[v] = totals_[v] * decay + total;
    maxima_[v] = maximum;
    return decay;
  }

  const AttentionTask& task_;
  const int size_;
  float* const queries_;   // [size][kRows]
  float* const sums_;      // [size][kRows]
  float* const unpacked_;  // [kKeysPerBlock][size]
  float* const scores_;    // [kKeysPerBlock][kRows]
  Ints first_[kVectors] = {}, last_[kVectors] = {};
  Floats maxima_[kVectors], totals_[kVectors] = {};
};

template <int kVectors = kTileVectors>
void attend_many(const AttentionTask& task) {
  if constexpr (kVectors > 2) {
    if (task.rows <= (kVectors - 1) * kLanes) return attend_many<kVectors - 1>(task);
  }
  RowTile<kVectors> tile(task);
  for_each_block(task, [&](const KeyBlock& block, const KeyBlock&) { tile.add(block); });
  tile.finish();
}

}  // namespace
}  // namespace kvfuse::cpu

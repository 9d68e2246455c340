// Many tokens times weights of any format, as floats. Part of simd_loops.cpp.
#pragma once

#include "cpu/dense/panels.h"

namespace kvfuse::cpu {
namespace {

// A token takes two lanes, for a pair of channels.
class FloatPanel {
 public:
  static constexpr int kStripTokens = kLanes / 2;

  static int64_t strip_bytes(const Matrix& matrix) {
    return round_up(matrix.width, kLanes) * kStripTokens * sizeof(float);
  }
  static int64_t scratch_floats(const Matrix&, int) { return 0; }

  static void arrange(const Matrix& matrix, const float* x, int64_t stride, int tokens,
                      void* strip) {
    auto* to = static_cast<Floats*>(strip);
    for (int first = 0; first < matrix.width; first += kLanes) {
      Floats pairs[kStripTokens];
      for (int t = 0; t < kStripTokens; ++t)
        pairs[t] = t < tokens ? load(x + t * stride + first) : Floats{};
      deinterleave<2>(pairs);
      for (const Floats& pair : pairs) *to++ = pair;
    }
  }

  FloatPanel(const ProductTask& task, float*) : task_(task) {}

  void fill(int r, int row, int first, int count) {
    const Matrix& matrix = *task_.matrix;
    first_ = first, count_ = count, row += task_.first_row;
    if (matrix.bits == 32 && count % 2 == 0) {
      rows_[r] = matrix.data + row * matrix.row_bytes + first * sizeof(float);
      return;
    }
    unpack(matrix, row, first, count, unpacked_[r]);
    unpacked_[r][count] = 0;
    rows_[r] = reinterpret_cast<const uint8_t*>(unpacked_[r]);
  }

  template <int kStrips>
  void add(const char* strips, NextPanel& next, Floats* to, int stride) const {
    Floats sums[kPanelRows][kStrips];
    const float* x[kStrips];
    for (int s = 0; s < kStrips; ++s) {
      x[s] = reinterpret_cast<const float*>(strips + s * task_.strip_bytes) +
             int64_t{first_} * kStripTokens;
      for (int r = 0; r < kPanelRows; ++r) sums[r][s] = to[r * stride + s];
    }
    for (int64_t c = 0; c < count_;) {
      next.keep_up(kStep);
#pragma GCC unroll 1
      for (const int64_t end = least(count_, c + kStep); c < end; c += 2) {
        Floats pairs[kStrips];
        for (int s = 0; s < kStrips; ++s) pairs[s] = load_once(x[s] + c * kStripTokens);
        for (int r = 0; r < kPanelRows; ++r) {
          const Floats weights = spread_pair(rows_[r] + c * sizeof(float));
          for (int s = 0; s < kStrips; ++s) sums[r][s] += pairs[s] * weights;
        }
      }
    }
    for (int r = 0; r < kPanelRows; ++r)
      for (int s = 0; s < kStrips; ++s) to[r * stride + s] = sums[r][s];
  }

 private:
  static constexpr int kStep = 32;

  const ProductTask& task_;
  int first_, count_;
  const uint8_t* rows_[kPanelRows];
  alignas(kLineBytes) float unpacked_[kPanelRows][kPanelDepth + kMostLanes];
};

}  // namespace
}  // namespace kvfuse::cpu

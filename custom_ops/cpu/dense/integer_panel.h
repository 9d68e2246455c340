// Many tokens times integer codes, as 16-bit integers: twice as many products fit an instruction.
// Part of simd_loops.cpp. Each group of a token's channels has a scale of its own.
#pragma once

#include "cpu/dense/panels.h"

namespace kvfuse::cpu {
namespace {

constexpr int kGroup = 32;

inline bool takes_integer_panel(const Matrix& matrix) {
  return matrix.format == Format::kInt && matrix.bits >= 4 && matrix.block % kGroup == 0 &&
         !matrix.zeros_are_floats;
}

// The scales and zero points of a task's rows.
class TaskBlocks {
 public:
  static int64_t floats(const Matrix& matrix, int64_t rows) {
    return rows * (matrix.blocks + matrix.zeros_a_row) + 2 * kLanes;
  }

  TaskBlocks(const ProductTask& task, float* scratch)
      : matrix_(*task.matrix),
        scales_(scratch),
        zeros_(scratch + int64_t{task.rows} * matrix_.blocks + kLanes) {
    const int64_t first = task.first_row, rows = task.rows;
    read_scales(matrix_, first * matrix_.blocks, rows * matrix_.blocks, scales_);
    if (matrix_.zeros)
      read_zeros(matrix_, first * matrix_.zeros_a_row, rows * matrix_.zeros_a_row, zeros_);
  }

  const float* scales_of(int64_t row) const { return scales_ + row * matrix_.blocks; }
  const float* zeros_of(int64_t row) const { return zeros_ + row * matrix_.zeros_a_row; }

 private:
  const Matrix& matrix_;
  float *scales_, *zeros_;
};

class IntegerPanel {
 public:
  static constexpr int kStripTokens = kLanes;

  static int64_t strip_bytes(const Matrix& matrix) {
    return divided_up(matrix.width, kGroup) * sizeof(Group);
  }
  static int64_t scratch_floats(const Matrix& matrix, int rows) {
    return TaskBlocks::floats(matrix, rows);
  }

  static void arrange(const Matrix& matrix, const float* x, int64_t stride, int tokens,
                      void* strip) {
    auto* to = static_cast<Group*>(strip);
    for (int first = 0; first < matrix.width; first += kGroup, ++to) {
      Floats channels[kGroup];
      for (int c = 0; c < kGroup; c += kLanes) {
        Floats square[kLanes];
        for (int t = 0; t < kLanes; ++t)
          square[t] = t < tokens ? load(x + t * stride + first + c) : Floats{};
        deinterleave(square);
        for (int i = 0; i < kLanes; ++i) channels[c + i] = square[i];
      }
      Ints integers[kGroup];
      to->scale = round_to_integers(channels, INT16_MAX, integers);
      for (int p = 0; p < kGroup / 2; ++p)
        to->pairs[p] = paired(integers[2 * p], integers[2 * p + 1]);
    }
  }

  IntegerPanel(const ProductTask& task, float* scratch) : task_(task), blocks_(task, scratch) {}

  void fill(int r, int row, int first, int count) {
    first_ = first / kGroup, count_ = divided_up(count, kGroup);
    task_.matrix->bits == 4 ? fill<4>(r, row) : fill<8>(r, row);
  }

  template <int kStrips>
  void add(const char* strips, NextPanel& next, Floats* to, int stride) const {
    for (int group = 0; group < count_; ++group) {
      next.keep_up(kGroup);
      const Group* x[kStrips];
      for (int s = 0; s < kStrips; ++s)
        x[s] = reinterpret_cast<const Group*>(strips + s * task_.strip_bytes) + first_ + group;
      Ints dots[kPanelRows][kStrips];
      for (auto& each : dots)
        for (Ints& dot : each) dot = Ints{};
#pragma GCC unroll 1
      for (int p = 0; p < kGroup / 2; ++p) {
        Ints pairs[kStrips];
        for (int s = 0; s < kStrips; ++s) pairs[s] = x[s]->pairs[p];
        for (int r = 0; r < kPanelRows; ++r) {
          const Ints weights = Ints{} + weights_[group][r][p];
          for (int s = 0; s < kStrips; ++s)
            dots[r][s] = add_pair_products(dots[r][s], pairs[s], weights);
        }
      }
#pragma GCC unroll 8
      for (int r = 0; r < kPanelRows; ++r) {
        for (int s = 0; s < kStrips; ++s)
          to[r * stride + s] += to_floats(dots[r][s]) * (x[s]->scale * scales_[group][r]);
      }
    }
  }

 private:
  struct Group {
    Ints pairs[kGroup / 2];
    Floats scale;
  };

  template <int kBits>
  void fill(int r, int row) {
    const Matrix& matrix = *task_.matrix;
    const uint8_t* codes = matrix.data + (task_.first_row + row) * matrix.row_bytes +
                           int64_t{first_} * kGroup * kBits / 8;
    const int groups_a_block = matrix.block / kGroup, count = count_;
    const float* scale = blocks_.scales_of(row) + first_ / groups_a_block;
    const float* zero = matrix.zeros ? blocks_.zeros_of(row) + first_ / groups_a_block : nullptr;
    for (int group = 0, block = 0, place = first_ % groups_a_block; group < count; ++group) {
      const uint16_t point = zero ? static_cast<int>(zero[block]) : 1 << (kBits - 1);
      for (int p = 0; p < kGroup / 2; p += kLanes, codes += kLanes * kBits / 4)
        write(weights_[group][r] + p, load_code_pairs<kBits>(codes) - point);
      scales_[group][r] = scale[block];
      if (++place == groups_a_block) place = 0, ++block;
    }
  }

  const ProductTask& task_;
  const TaskBlocks blocks_;
  int first_, count_;  // in groups
  alignas(kLineBytes) int32_t weights_[kPanelDepth / kGroup][kPanelRows][kGroup / 2];
  float scales_[kPanelDepth / kGroup][kPanelRows];
};

}  // namespace
}  // namespace kvfuse::cpu

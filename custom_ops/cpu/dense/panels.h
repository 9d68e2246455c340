// The frame of a product with many tokens, which waits for arithmetic. Part of simd_loops.cpp.
// Tokens lie across the lanes, so weights need no transposing: a panel of a few rows is unpacked
// into the nearest cache, and each pair of its numbers is spread over a vector.
#pragma once

#include "cpu/dense/unpack.h"

namespace kvfuse::cpu {
namespace {

constexpr int kPanelRows = kLanes == 16 ? 8 : 4, kPanelStrips = 3;  // their sums fill the registers
constexpr int kPanelTaskTokens = 192;
constexpr int kPanelDepth = 768, kPanelDepthStep = 64;  // in channels
constexpr int64_t kSlabBytes = 400 << 10;

// Fetches the weights of the next panel evenly through the work on this one.
class NextPanel {
 public:
  NextPanel(const Matrix& matrix, int64_t row, int64_t apart, int64_t first, int passes)
      : data_(matrix.data + row * matrix.row_bytes + first * matrix.bits / 8),
        apart_(apart * matrix.row_bytes),
        bits_(matrix.bits),
        line_bits_(8 * kLineBytes * passes) {}

  void keep_up(int channels) {
    for (owed_ += channels * bits_; owed_ >= 0; owed_ -= line_bits_, fetched_ += kLineBytes)
      for (int r = 0; r < kPanelRows; ++r) prefetch<kSecondCache>(data_, r * apart_ + fetched_);
  }

 private:
  const uint8_t* data_;
  int64_t apart_, fetched_ = 0;
  int bits_, line_bits_, owed_ = 0;
};

// From [rows][strips] to the task's own order.
template <int kStripTokens>
void write_sums(const ProductTask& task, const Floats* sums, int strips) {
  for (int row = 0; row < task.rows; row += kLanes) {
    for (int strip = 0; strip < strips; ++strip) {
      Floats square[kLanes];
      for (int i = 0; i < kLanes; ++i) square[i] = sums[(row + i) * strips + strip];
      deinterleave(square);
      for (int t = 0; t < kStripTokens; ++t)
        store(task.sums + (strip * kStripTokens + t) * task.stride + row,
              kStripTokens == kLanes ? square[t]
                                     : square[2 * t % kLanes] + square[2 * t % kLanes + 1]);
    }
  }
}

// A Panel has `fill(row of the panel, row of the task, first channel, count)`, and
// `add<strips>(strips, next, sums, how far apart their rows are)` for what it was last filled with.
template <class Panel>
void add_strips(const Panel& panel, const ProductTask& task, int strips, NextPanel& next,
                Floats* sums, int apart) {
  for (int passes = divided_up(strips, kPanelStrips), strip = 0; passes; --passes) {
    const int taken = divided_up(strips - strip, passes);
    const auto add = taken == 3   ? &Panel::template add<3>
                     : taken == 2 ? &Panel::template add<2>
                                  : &Panel::template add<1>;
    (panel.*add)(task.strips + strip * task.strip_bytes, next, sums + strip, apart);
    strip += taken;
  }
}

// The size of the fewest equal parts of `count` channels that are within `largest`, or nearly.
inline int part_of(int64_t count, int64_t largest) {
  return round_up(divided_up(count, divided_up(count, largest)), kPanelDepthStep);
}

// As in streams.h, a panel has one row from each of several runs. Rows are read to the end of a
// slab of channels, whose inputs all stay in the second cache.
template <class Panel>
void multiply_panels(const ProductTask& task) {
  const Matrix& matrix = *task.matrix;
  const int strips = divided_up(task.tokens, Panel::kStripTokens);
  const int run = divided_up(task.rows, kPanelRows);
  const int slab =
      part_of(matrix.width, divided_up(matrix.width * kSlabBytes, strips * task.strip_bytes));
  const int depth = part_of(slab, kPanelDepth);
  auto* const sums = reinterpret_cast<Floats*>(task.scratch);
  const int sum_count = round_up(task.rows, kLanes) * strips;
  for (int i = 0; i < sum_count; ++i) sums[i] = Floats{};
  Panel panel(task, task.scratch + sum_count * kLanes);
  for (int start = 0; start < matrix.width; start += slab) {
    const int end = least(start + slab, matrix.width);
    for (int row = 0; row < run; ++row) {
      for (int first = start; first < end; first += depth) {
        for (int r = 0; r < kPanelRows; ++r)
          panel.fill(r, least(r * run + row, task.rows - 1), first, least(depth, end - first));
        int next_row = row, next_first = first + depth;
        if (next_first >= end) next_first = start, ++next_row;
        if (next_row == run) next_first = end, next_row = 0;
        if (next_first == matrix.width) next_first = 0, next_row = task.rows;
        NextPanel next(matrix, least(task.first_row + next_row, matrix.rows - 1), run, next_first,
                       divided_up(strips, kPanelStrips));
        add_strips(panel, task, strips, next, sums + row * strips, run * strips);
      }
    }
  }
  write_sums<Panel::kStripTokens>(task, sums, strips);
}

template <class Panel>
Method panel_method(const Matrix& matrix) {
  Method method{};
  method.strip_tokens = Panel::kStripTokens;
  method.strip_bytes = Panel::strip_bytes(matrix);
  method.task_tokens = kPanelTaskTokens;
  method.task_rows =
      round_up(least(most(divided_up(matrix.rows, kFewestTasks), 48), 192), kPanelRows);
  method.scratch_floats = method.task_rows * kPanelTaskTokens * kLanes / Panel::kStripTokens +
                          Panel::scratch_floats(matrix, method.task_rows);
  method.arrange = Panel::arrange;
  method.multiply = multiply_panels<Panel>;
  return method;
}

}  // namespace
}  // namespace kvfuse::cpu

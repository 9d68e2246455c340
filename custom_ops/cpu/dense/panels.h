// The frame of a product with many tokens, which waits for arithmetic. Part of simd_loops.cpp.
// Tokens lie across the lanes, so weights need no transposing: a panel of a few rows is unpacked
// into the nearest cache, and each of its numbers is spread over a vector.
#pragma once

#include "cpu/dense/unpack.h"

namespace kvfuse::cpu {
namespace {

constexpr int kPanelRows = kLanes == 16 ? 8 : 4, kPanelStrips = 3;  // their sums fill the registers
constexpr int kPanelTaskTokens = 192, kTaskStrips = kPanelTaskTokens / kLanes;

// The weights of the next panel, to be fetched during this one.
struct NextPanel {
  const uint8_t* data;
  int64_t row_bytes;
  int bits;

  void fetch(int channel) const {
    for (int r = 0; r < kPanelRows; ++r) prefetch(data, r * row_bytes + channel * bits / 8);
  }
};

// A Panel has `kDepth` channels, `fill(row of the panel, row of the matrix, first, count)`, and
// `add<strips>(strips, first, count, next, sums)` for sums[kPanelRows][kTaskStrips].
template <class Panel>
void multiply_panels(const ProductTask& task) {
  const Matrix& matrix = *task.matrix;
  const int strips = (task.tokens + kLanes - 1) / kLanes;
  const int depth = round_up((matrix.width - 1) / ((matrix.width - 1) / Panel::kDepth + 1) + 1,
                             Panel::depth_step(matrix));
  auto* sums = reinterpret_cast<Floats(*)[kTaskStrips]>(task.scratch);
  for (int row = 0; row < round_up(task.rows, kLanes); ++row)
    for (int strip = 0; strip < strips; ++strip) sums[row][strip] = Floats{};
  Panel panel(task);
  for (int first = 0; first < matrix.width; first += depth) {
    const int count = least(depth, matrix.width - first);
    for (int row = 0; row < task.rows; row += kPanelRows) {
      for (int r = 0; r < kPanelRows; ++r)
        panel.fill(r, task.first_row + least(row + r, task.rows - 1), first, count);
      int64_t next_row = row + kPanelRows, next_first = first;
      if (next_row >= task.rows) next_first += depth, next_row = 0;
      if (next_first >= matrix.width) next_first = 0, next_row = task.rows;
      next_row = least(task.first_row + next_row, matrix.rows - 1);
      const NextPanel next{matrix.data + next_row * matrix.row_bytes + next_first * matrix.bits / 8,
                           matrix.row_bytes, matrix.bits};
      for (int strip = 0; strip < strips;) {
        const char* from = task.strips + strip * task.strip_bytes;
        const int left = strips - strip, taken = left == 4 ? 2 : least(left, kPanelStrips);
        const auto add = taken == 3   ? &Panel::template add<3>
                         : taken == 2 ? &Panel::template add<2>
                                      : &Panel::template add<1>;
        (panel.*add)(from, first, count, strip ? nullptr : &next, sums[row] + strip);
        strip += taken;
      }
    }
  }
  for (int row = 0; row < task.rows; row += kLanes) {
    for (int strip = 0; strip < strips; ++strip) {
      Floats square[kLanes];
      for (int i = 0; i < kLanes; ++i) square[i] = sums[row + i][strip];
      deinterleave(square);
      for (int i = 0; i < kLanes; ++i)
        store(task.sums + (strip * kLanes + i) * task.stride + row, square[i]);
    }
  }
}

// The next kLanes channels of a strip's tokens, a vector for each channel.
inline void load_channels(const float* x, int64_t stride, int tokens, Floats (&to)[kLanes]) {
  for (int t = 0; t < kLanes; ++t) to[t] = t < tokens ? load(x + t * stride) : Floats{};
  deinterleave(to);
}

template <class Panel>
Method panel_method(const Matrix& matrix) {
  Method method{};
  method.strip_tokens = kLanes;
  method.strip_bytes = Panel::strip_bytes(matrix);
  method.task_tokens = kPanelTaskTokens;
  method.task_rows =
      matrix.rows > 1024 ? 96 : 48;  // a small matrix too makes tasks for all threads
  method.scratch_floats = method.task_rows * kPanelTaskTokens;
  method.arrange = Panel::arrange;
  method.multiply = multiply_panels<Panel>;
  return method;
}

struct FloatPanel {
  static constexpr int kDepth = 384;
  static int depth_step(const Matrix&) { return 2 * kMostLanes; }
  static int64_t strip_bytes(const Matrix& matrix) {
    return round_up(matrix.width, kLanes) * kVectorBytes;
  }

  static void arrange(const Matrix& matrix, const float* x, int64_t stride, int tokens,
                      void* strip) {
    for (int first = 0; first < matrix.width; first += kLanes) {
      Floats channels[kLanes];
      load_channels(x + first, stride, tokens, channels);
      for (int c = 0; c < kLanes; ++c) static_cast<Floats*>(strip)[first + c] = channels[c];
    }
  }

  explicit FloatPanel(const ProductTask& of) : task(of) {}

  void fill(int r, int64_t row, int first, int count) {
    unpack(*task.matrix, row, first, count, weights[r]);
  }

  template <int kStrips>
  void add(const char* strips, int first, int count, const NextPanel* next, Floats* to) const {
    Floats sums[kPanelRows][kStrips];
    const float* x[kStrips];
    for (int s = 0; s < kStrips; ++s) {
      x[s] =
          reinterpret_cast<const float*>(strips + s * task.strip_bytes) + int64_t{first} * kLanes;
      for (int r = 0; r < kPanelRows; ++r) sums[r][s] = to[r * kTaskStrips + s];
    }
    for (int64_t c = 0; c < count;) {
      if (next) next->fetch(c);
      for (const int64_t end = next ? least(count, c + 16) : count; c < end; ++c) {
        Floats channel[kStrips];
        for (int s = 0; s < kStrips; ++s) channel[s] = load_once(x[s] + c * kLanes);
        for (int r = 0; r < kPanelRows; ++r)
          for (int s = 0; s < kStrips; ++s) sums[r][s] += channel[s] * weights[r][c];
      }
    }
    for (int r = 0; r < kPanelRows; ++r)
      for (int s = 0; s < kStrips; ++s) to[r * kTaskStrips + s] = sums[r][s];
  }

  const ProductTask& task;
  alignas(kLineBytes) float weights[kPanelRows][kDepth + kMostLanes];
};

}  // namespace
}  // namespace kvfuse::cpu

// The frame of a product with few tokens, which waits for memory. Part of simd_loops.cpp.
// A task's rows are cut into runs, and one row of each is read at a time: a core fetches several
// distant streams faster than one.
#pragma once

#include "cpu/dense/unpack.h"

namespace kvfuse::cpu {
namespace {

constexpr int kTokensAtOnce = kLanes == 16 ? 4 : 2;  // whose sums fit the registers
constexpr int kPrefetchBytes = 512;
constexpr int kStreamedTaskBytes = 128 << 10;

template <int kTokens>
constexpr int kStreams = kTokens == 1 ? 8 : 4;

// One row of each run, by its place in the task.
struct RowGroup {
  int64_t first, apart;
};

// Writes the sum of the lanes of each vector.
template <int kCount>
inline void write_totals(const Floats* vectors, float* to, int64_t apart) {
  constexpr int kAtOnce = kCount < kLanes ? kCount : kLanes;
  for (int first = 0; first < kCount; first += kAtOnce) {
    Floats totals = sum_each<kAtOnce>(vectors + first);
    for (int width = kAtOnce; width < kLanes; width *= 2) {
      totals = shuffle<alternate_quads<0>>(totals, totals, kEachLane) +
               shuffle<alternate_quads<1>>(totals, totals, kEachLane);
    }
    for (int i = 0; i < kAtOnce; ++i) to[(first + i) * apart] = totals[i];
  }
}

// A Dots has `add(group, strips, sums)`, for sums[tokens][streams].
template <int kTokens, class Dots>
void multiply_streams(const ProductTask& task, const Dots& dots, int token) {
  constexpr int kCount = kStreams<kTokens>;
  const int run = task.rows / kCount;
  // Each row that is left over stands for all the streams.
  for (int step = 0; step < run + task.rows % kCount; ++step) {
    const RowGroup group =
        step < run ? RowGroup{step, run} : RowGroup{run * (kCount - 1) + step, 0};
    Floats sums[kTokens][kCount];
    for (auto& each : sums)
      for (Floats& sum : each) sum = Floats{};
    if (token == 0)
      prefetch_blocks(*task.matrix, task.first_row + task.rows + step * kCount, kCount);
    dots.add(group, task.strips + token * task.strip_bytes, sums);
    for (int t = 0; t < kTokens; ++t)
      write_totals<kCount>(sums[t], task.sums + (token + t) * task.stride + group.first,
                           group.apart);
  }
}

template <class Dots>
void multiply_few(const ProductTask& task) {
  const Dots dots(task);
  if (task.first_row == 0) prefetch_blocks(*task.matrix, 0, task.rows);
  int token = 0;
  for (; token + kTokensAtOnce <= task.tokens; token += kTokensAtOnce)
    multiply_streams<kTokensAtOnce>(task, dots, token);
  for (; token + 2 <= task.tokens; token += 2) multiply_streams<2>(task, dots, token);
  if (token < task.tokens) multiply_streams<1>(task, dots, token);
}

// But for its strips, scratch and functions.
inline Method streaming_method(const Matrix& matrix, int tokens) {
  Method method{};
  method.strip_tokens = 1;
  method.task_tokens = tokens;
  const int64_t share = matrix.rows * matrix.row_bytes / kFewestTasks;
  const int64_t bytes = least(most(share, kStreamedTaskBytes / 3), kStreamedTaskBytes);
  const int64_t tasks = divided_up(matrix.rows, least(divided_up(bytes, matrix.row_bytes), 1024));
  method.task_rows = round_up(divided_up(matrix.rows, tasks), kStreams<1>);
  return method;
}

}  // namespace
}  // namespace kvfuse::cpu

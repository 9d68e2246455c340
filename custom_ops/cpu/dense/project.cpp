#include <memory>

#include "cpu/dense/ops.h"

namespace kvfuse::cpu {
namespace {

constexpr int64_t kMostArrangedBytes = 8 << 20;

struct alignas(64) Line {
  char bytes[64];
};

int64_t in_vectors(int64_t count) { return ceil_div(count, kMostLanes) * kMostLanes; }

// Adds the bias to a task's sums, and stores them in the outputs that they belong to.
void finish(const ProductTask& task, int64_t first_token, const Tensor& bias, float* scratch,
            const std::vector<Tensor>& outputs, const DenseLoops& loops) {
  if (bias) loops.to_float(bias.type, element(bias, task.first_row), scratch, task.rows);
  for (int token = 0; token < task.tokens; ++token) {
    float* sums = task.sums + token * task.stride;
    if (bias) loops.apply(FormulaStep::kAdd, sums, scratch, sums, task.rows);
    int64_t start = -task.first_row;  // of an output, among the sums
    for (const Tensor& output : outputs) {
      const int64_t width = output.shape.last(), first = std::max<int64_t>(start, 0);
      const int64_t count = std::min<int64_t>(start + width, task.rows) - first;
      if (count > 0)
        loops.from_float(output.type, sums + first,
                         element(output, (first_token + token) * width + first - start), count);
      start += width;
    }
  }
}

}  // namespace

void project(const NormedRows& x, const Matrix& matrix, const Tensor& bias,
             const std::vector<Tensor>& outputs, const DenseLoops& loops,
             const ParallelFor& parallel_for) {
  expect_shape("bias", bias, {matrix.rows});
  const int64_t tokens = x.count();
  if (!tokens) return;
  const Method method = loops.method(matrix, tokens);
  // Tokens go in blocks of nearly equal size, and as many blocks at a time as there is room for.
  const int64_t strips = ceil_div(tokens, method.strip_tokens);
  const int64_t block_strips = ceil_div(strips, ceil_div(tokens, method.task_tokens));
  const int64_t block_tokens = block_strips * method.strip_tokens;
  const int64_t blocks_a_round = ceil_div(kMostArrangedBytes, block_strips * method.strip_bytes);
  const int64_t round_strips = std::min(strips, blocks_a_round * block_strips);
  const std::unique_ptr<Line[]> lines(
      new Line[ceil_div(round_strips * method.strip_bytes, sizeof(Line))]);
  char* const arranged = reinterpret_cast<char*>(lines.get());
  const int64_t row_tasks = ceil_div(matrix.rows, method.task_rows);
  const int64_t stride = in_vectors(method.task_rows);
  const int64_t sum_count = stride * block_tokens;

  for (int64_t first = 0; first < tokens; first += round_strips * method.strip_tokens) {
    const int64_t count = std::min(tokens - first, round_strips * method.strip_tokens);
    const int64_t strip_floats = method.strip_tokens * x.stride();
    each_range(ceil_div(count, method.strip_tokens), strip_floats, parallel_for,
               [&](int64_t strip, int64_t end) {
                 float* rows = thread_scratch(strip_floats);
                 for (; strip < end; ++strip) {
                   const int64_t token = strip * method.strip_tokens;
                   const int held = std::min<int64_t>(method.strip_tokens, count - token);
                   for (int t = 0; t < held; ++t) x.read(first + token + t, rows + t * x.stride());
                   method.arrange(matrix, rows, x.stride(), held,
                                  arranged + strip * method.strip_bytes);
                 }
               });
    parallel_for(ceil_div(count, block_tokens) * row_tasks, [&](int64_t index) {
      const int64_t block = index / row_tasks, token = block * block_tokens;
      ProductTask task{};
      task.matrix = &matrix;
      task.strips = arranged + block * block_strips * method.strip_bytes;
      task.strip_bytes = method.strip_bytes;
      task.tokens = std::min(block_tokens, count - token);
      task.first_row = index % row_tasks * method.task_rows;
      task.rows = std::min(method.task_rows, matrix.rows - task.first_row);
      task.sums = thread_scratch(sum_count + std::max(method.scratch_floats, stride));
      task.stride = stride;
      task.scratch = task.sums + sum_count;
      method.multiply(task);
      finish(task, first + token, bias, task.scratch, outputs, loops);
    });
  }
}

}  // namespace kvfuse::cpu

#include <memory>

#include "cpu/dense/ops.h"

namespace kvfuse::cpu {
namespace {

constexpr int64_t kArrangedBytesARound = 8 << 20;

struct alignas(64) Line {
  char bytes[64];
};

// As many of a group's tokens as one task takes.
struct Block {
  const TokenGroup* group;
  Method method;
  int64_t first_token;
  int tokens;
  int64_t first_byte, first_strip, first_task;  // in its round

  int64_t strips() const { return ceil_div(tokens, method.strip_tokens); }
  int64_t place(int token) const {
    return group->places ? group->places[first_token + token] : first_token + token;
  }
};

// Blocks whose tokens are all arranged, and then all multiplied.
class Round {
 public:
  Round(const NormedRows& x, int places_a_row, const std::vector<Tensor>& outputs,
        const DenseLoops& loops, const ParallelFor& parallel_for)
      : x_(x),
        places_a_row_(places_a_row),
        outputs_(outputs),
        loops_(loops),
        parallel_for_(parallel_for) {}

  void add(const TokenGroup& group, const Method& method, int64_t first_token, int tokens) {
    const Block block{&group, method, first_token, tokens, bytes_, strips_, tasks_};
    blocks_.push_back(block);
    bytes_ += ceil_div(block.strips() * method.strip_bytes, sizeof(Line)) * sizeof(Line);
    strips_ += block.strips();
    tasks_ += ceil_div(group.matrix.rows, method.task_rows);
    tokens_ += tokens;
    if (bytes_ >= kArrangedBytesARound) run();
  }

  void run() {
    if (blocks_.empty()) return;
    const std::unique_ptr<Line[]> lines(new Line[bytes_ / sizeof(Line)]);
    arranged_ = reinterpret_cast<char*>(lines.get());
    each_range(strips_, x_.stride() * ceil_div(tokens_, strips_), parallel_for_,
               [this](int64_t strip, int64_t end) {
                 for (; strip < end; ++strip) arrange(strip);
               });
    parallel_for_(tasks_, [this](int64_t task) { multiply(task); });
    blocks_.clear();
    bytes_ = strips_ = tasks_ = tokens_ = 0;
  }

 private:
  const Block& block_with(int64_t index, int64_t Block::* first) const {
    const auto has_begun = [&](const Block& block) { return block.*first <= index; };
    return std::partition_point(blocks_.begin(), blocks_.end(), has_begun)[-1];
  }

  void arrange(int64_t index) const {
    const Block& block = block_with(index, &Block::first_strip);
    const Method& method = block.method;
    const int strip = index - block.first_strip, first = strip * method.strip_tokens;
    const int tokens = std::min(method.strip_tokens, block.tokens - first);
    float* rows = thread_scratch(tokens * x_.stride());
    for (int t = 0; t < tokens; ++t)
      x_.read(block.place(first + t) / places_a_row_, rows + t * x_.stride());
    method.arrange(block.group->matrix, rows, x_.stride(), tokens,
                   arranged_ + block.first_byte + strip * method.strip_bytes);
  }

  void multiply(int64_t index) const {
    const Block& block = block_with(index, &Block::first_task);
    const Method& method = block.method;
    ProductTask task{};
    task.matrix = &block.group->matrix;
    task.strips = arranged_ + block.first_byte;
    task.strip_bytes = method.strip_bytes;
    task.tokens = block.tokens;
    task.first_row = (index - block.first_task) * method.task_rows;
    task.rows = std::min(method.task_rows, task.matrix->rows - task.first_row);
    task.stride = ceil_div(task.rows, kMostLanes) * kMostLanes;
    const int64_t sum_count = block.strips() * method.strip_tokens * task.stride;
    task.sums = thread_scratch(sum_count + std::max<int64_t>(method.scratch_floats, task.stride));
    task.scratch = task.sums + sum_count;
    method.multiply(task);
    finish(block, task);
  }

  // Adds the bias to a task's sums, and stores them in the outputs that they belong to.
  void finish(const Block& block, const ProductTask& task) const {
    const Tensor& bias = block.group->bias;
    if (bias) loops_.to_float(bias.type, element(bias, task.first_row), task.scratch, task.rows);
    for (int token = 0; token < task.tokens; ++token) {
      float* sums = task.sums + token * task.stride;
      if (bias) loops_.apply(FormulaStep::kAdd, sums, task.scratch, sums, task.rows);
      int64_t start = -task.first_row;  // of an output, among the sums
      for (const Tensor& output : outputs_) {
        const int64_t width = output.shape.last(), first = std::max<int64_t>(start, 0);
        const int64_t count = std::min<int64_t>(start + width, task.rows) - first;
        if (count > 0)
          loops_.from_float(output.type, sums + first,
                            element(output, block.place(token) * width + first - start), count);
        start += width;
      }
    }
  }

  const NormedRows& x_;
  const int places_a_row_;
  const std::vector<Tensor>& outputs_;
  const DenseLoops& loops_;
  const ParallelFor& parallel_for_;
  std::vector<Block> blocks_;
  int64_t bytes_ = 0, strips_ = 0, tasks_ = 0, tokens_ = 0;
  char* arranged_ = nullptr;
};

}  // namespace

void project(const NormedRows& x, int places_a_row, const std::vector<TokenGroup>& groups,
             const std::vector<Tensor>& outputs, const DenseLoops& loops,
             const ParallelFor& parallel_for) {
  Round round(x, places_a_row, outputs, loops, parallel_for);
  for (const TokenGroup& group : groups) {
    if (!group.tokens) continue;
    const Method method = loops.method(group.matrix, group.tokens, group.precision);
    const int64_t strips = ceil_div(group.tokens, method.strip_tokens);
    const int64_t blocks = ceil_div(group.tokens, method.task_tokens);
    const int64_t tokens = ceil_div(strips, blocks) * method.strip_tokens;
    for (int64_t first = 0; first < group.tokens; first += tokens)
      round.add(group, method, first, std::min(tokens, group.tokens - first));
  }
  round.run();
}

}  // namespace kvfuse::cpu

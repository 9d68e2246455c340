// Divides attention into tasks: a tile of one KV head's query rows, against a stretch of keys.
#include <cfloat>
#include <cmath>
#include <memory>

#include "cpu/kernels.h"

namespace kvfuse::cpu {
namespace {

// With fewer tiles than this, their keys are split too, so that every thread has work.
constexpr int64_t kWantedTasks = 64;
constexpr int64_t kFewestKeysPerSplit = 512;

struct Tile {
  int row, kv_head;
  int64_t first_query;  // queries count through the group's heads, then the tokens
  int queries;
  int begin, end;
  int splits;
};

float* aligned_scratch(size_t floats) {
  thread_local std::vector<float> storage;
  constexpr size_t kAlignment = 64;
  storage.resize(std::max(storage.size(), floats + kAlignment));
  void* start = storage.data();
  size_t space = storage.size() * sizeof(float);
  return static_cast<float*>(std::align(kAlignment, floats * sizeof(float), start, space));
}

class Planner {
 public:
  Planner(const AttentionArguments& arguments, const Isa& isa)
      : arguments_(arguments),
        isa_(isa),
        heads_(arguments.settings.heads),
        tokens_(arguments.query.shape[1]),
        capacity_(arguments.keys.shape[2]) {}

  void run(const ParallelFor& parallel_for) {
    make_tiles();
    struct Task {
      const Tile* tile;
      int split;
      size_t state;  // an offset into `states`, for a tile that is split
    };
    std::vector<Task> tasks;
    size_t floats = 0;
    for (const Tile& tile : tiles_) {
      for (int split = 0; split < tile.splits; ++split) {
        tasks.push_back({&tile, split, floats});
        if (tile.splits > 1) floats += state_floats(tile);
      }
    }
    std::vector<float> states(floats);
    parallel_for(tasks.size(), [&](int64_t index) {
      const Task& task = tasks[index];
      attend(*task.tile, task.split, task.tile->splits > 1 ? &states[task.state] : nullptr);
    });
    for (const Task& task : tasks) {
      if (task.tile->splits > 1 && task.split == 0) finish(*task.tile, &states[task.state]);
    }
  }

 private:
  // A state is the sums, then the maxima, then the totals.
  size_t state_floats(const Tile& tile) const { return tile.queries * (heads_.size + 2); }

  int own_slot(int row, int64_t query) const {
    return arguments_.spans[row].start + static_cast<int>(query / heads_.group());
  }
  int first_slot(int row, int64_t query) const {
    const int window = arguments_.settings.window;
    return window ? std::max(own_slot(row, query) - window + 1, 0) : 0;
  }
  int last_slot(int row, int64_t query) const {
    return std::min(own_slot(row, query), arguments_.spans[row].total - 1);
  }
  int64_t offset(const Tile& tile, int index) const {
    const int64_t query = tile.first_query + index, token = query / heads_.group();
    const int64_t head = tile.kv_head * heads_.group() + query % heads_.group();
    return ((tile.row * tokens_ + token) * heads_.queries + head) * heads_.size;
  }

  void make_tiles() {
    const int64_t batch = arguments_.query.shape[0], queries = tokens_ * heads_.group();
    const int64_t count = batch * heads_.kv * ceil_div(queries, isa_.tile_rows);
    for (int row = 0; row < batch; ++row) {
      raise_if(check_span(row, arguments_.spans[row], tokens_, capacity_));
      for (int kv_head = 0; kv_head < heads_.kv; ++kv_head) {
        for (int64_t first = 0; first < queries; first += isa_.tile_rows) {
          const int rows = static_cast<int>(std::min<int64_t>(isa_.tile_rows, queries - first));
          const int begin = first_slot(row, first);
          const int end = std::max(begin, last_slot(row, first + rows - 1) + 1);
          const int64_t splits = std::clamp<int64_t>((end - begin) / kFewestKeysPerSplit, 1,
                                                     ceil_div(kWantedTasks, count));
          tiles_.push_back({row, kv_head, first, rows, begin, end, static_cast<int>(splits)});
        }
      }
    }
  }

  void attend(const Tile& tile, int split, float* shared_state) const {
    const int size = heads_.size, kernel_floats = AttentionTask::scratch_floats(size);
    float* scratch = aligned_scratch(kernel_floats + kMostRows * size + state_floats(tile));
    float* queries = scratch + kernel_floats;
    float* state = shared_state ? shared_state : queries + kMostRows * size;
    int first[kMostRows], last[kMostRows];
    for (int i = 0; i < tile.queries; ++i) {
      const Tensor& query = arguments_.query;
      isa_.to_float(query.type, element(query, offset(tile, i)), queries + i * size, size);
      first[i] = first_slot(tile.row, tile.first_query + i);
      last[i] = last_slot(tile.row, tile.first_query + i);
    }
    const float scale = arguments_.settings.scale;
    for (int i = 0; i < tile.queries * size; ++i) queries[i] *= scale;

    const int64_t head = (int64_t{tile.row} * heads_.kv + tile.kv_head) * capacity_ * size;
    const int stretch = static_cast<int>(ceil_div(tile.end - tile.begin, tile.splits));
    const int begin = tile.begin + split * stretch;
    float* maxima = state + tile.queries * size;
    isa_.attend(
        {queries, first, last, tile.queries, size, arguments_.settings.softcap,
         arguments_.keys.type, element(arguments_.keys, head), element(arguments_.values, head),
         arguments_.occupied ? arguments_.occupied + tile.row * capacity_ : nullptr, begin,
         std::min(begin + stretch, tile.end), state, maxima, maxima + tile.queries, scratch});
    if (!shared_state) finish(tile, state);
  }

  // Merges the splits' states, and writes the output.
  void finish(const Tile& tile, const float* states) const {
    const int size = heads_.size;
    const size_t stride = state_floats(tile);
    for (int i = 0; i < tile.queries; ++i) {
      const float *maxima = states + tile.queries * size + i, *totals = maxima + tile.queries;
      float maximum = -FLT_MAX, total = 0, sum[kLargestHeadSize];
      std::fill_n(sum, size, 0.f);
      for (int s = 0; s < tile.splits; ++s) maximum = std::max(maximum, maxima[s * stride]);
      for (int s = 0; s < tile.splits; ++s) {
        const float weight = std::exp(maxima[s * stride] - maximum);
        total += weight * totals[s * stride];
        for (int c = 0; c < size; ++c) sum[c] += weight * states[s * stride + i * size + c];
      }
      const float inverse = total == 0 ? 0 : 1 / total;
      for (int c = 0; c < size; ++c) sum[c] *= inverse;
      const Tensor& output = arguments_.output;
      isa_.from_float(output.type, sum, element(output, offset(tile, i)), size);
    }
  }

  const AttentionArguments& arguments_;
  const Isa& isa_;
  const Heads& heads_;
  const int64_t tokens_, capacity_;
  std::vector<Tile> tiles_;
};

}  // namespace

void attention(const AttentionArguments& arguments, const Isa& isa,
               const ParallelFor& parallel_for) {
  Planner(arguments, isa).run(parallel_for);
}

}  // namespace kvfuse::cpu

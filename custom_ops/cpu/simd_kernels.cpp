// Compiled once for each instruction set; KVFUSE_ISA names the table that it defines.
#include <cfloat>

#include "cpu/isa.h"
#include "cpu/simd.h"

namespace kvfuse::cpu {
namespace {

constexpr int kTileVectors = kLanes == 16 ? 4 : kLanes == 8 ? 3 : 2;  // what the registers hold
constexpr int kTileRows = kTileVectors * kLanes;
constexpr int kFewRows = kTileRows / 3 + 2;
constexpr int kBlockVectors = kKeysPerBlock / kLanes;
constexpr int kCacheLine = 64;
constexpr float kHidden = -__builtin_inff();

// The next slots that hold a token. Others are never read: they may hold NaN.
struct KeyBlock {
  int slots[kKeysPerBlock];
  int count = 0;

  bool advance(const AttentionTask& task, int& next) {
    for (count = 0; next < task.end && count < kKeysPerBlock; ++next) {
      slots[count] = next;
      count += !task.occupied || task.occupied[next];
    }
    for (int i = count; count && i < kKeysPerBlock; ++i) slots[i] = slots[0];
    return count > 0;
  }
};

// Each row fetches its share of a later key or value, so that memory stays busy throughout.
template <class T>
inline void prefetch_share(const T* current, const AttentionTask& task, int row) {
  const int bytes = task.head_size * static_cast<int>(sizeof(T));
  const uintptr_t later = reinterpret_cast<uintptr_t>(current) + kKeysPerBlock * bytes;
  for (int offset = row * kCacheLine; offset < bytes; offset += task.rows * kCacheLine)
    __builtin_prefetch(reinterpret_cast<const void*>(later + offset), 0, 2);
}

template <int kVectors, class T>
inline void add_values(const AttentionTask& task, const KeyBlock& block, const float* weights,
                       float decay, int row, int channel) {
  float* sums = task.sums + row * task.head_size + channel;
  Floats sum[kVectors];
  for (int v = 0; v < kVectors; ++v) sum[v] = load(sums + v * kLanes) * decay;
  for (int i = 0; i < block.count; ++i) {
    const T* value = static_cast<const T*>(task.values) + int64_t{block.slots[i]} * task.head_size;
    if (channel == 0) prefetch_share(value, task, row);
    for (int v = 0; v < kVectors; ++v) sum[v] += weights[i] * load(value + channel + v * kLanes);
  }
  for (int v = 0; v < kVectors; ++v) store(sums + v * kLanes, sum[v]);
}

template <class T>
inline Floats dot_keys(const AttentionTask& task, const int* slots, int row) {
  const float* query = task.queries + row * task.head_size;
  Floats dots[kLanes];
  for (int i = 0; i < kLanes; i += 4) {
    const T* keys[4];
    Floats sums[4] = {};
    for (int k = 0; k < 4; ++k) {
      keys[k] = static_cast<const T*>(task.keys) + int64_t{slots[i + k]} * task.head_size;
      prefetch_share(keys[k], task, row);
    }
    for (int channel = 0; channel < task.head_size; channel += kLanes)
      for (int k = 0; k < 4; ++k) sums[k] += load(query + channel) * load(keys[k] + channel);
    for (int k = 0; k < 4; ++k) dots[i + k] = sums[k];
  }
  return sum_each(dots);
}

// Decode: lanes run along the head, and K and V are read in place, from memory once for all rows.
template <class T>
void attend_few(const AttentionTask& task) {
  const int size = task.head_size;
  std::memset(task.sums, 0, sizeof(float) * task.rows * size);
  for (int row = 0; row < task.rows; ++row) task.maxima[row] = -FLT_MAX, task.totals[row] = 0;
  Ints lane;
  for (int i = 0; i < kLanes; ++i) lane[i] = i;

  KeyBlock block;
  for (int next = task.begin; block.advance(task, next);) {
    const int vectors = (block.count + kLanes - 1) / kLanes;
    for (int row = 0; row < task.rows; ++row) {
      Floats scores[kBlockVectors], highest = splat(task.maxima[row]), total{};
      for (int v = 0; v < vectors; ++v) {
        Floats score = dot_keys<T>(task, block.slots + v * kLanes, row);
        if (task.softcap > 0) score = soft_cap(score, task.softcap);
        const Ints slot = read<Ints>(block.slots + v * kLanes);
        const Ints seen = (slot >= task.first[row]) & (slot <= task.last[row]) &
                          (lane < block.count - v * kLanes);
        scores[v] = seen ? score : splat(kHidden);
        highest = larger(highest, scores[v]);
      }
      const float maximum = across_lanes(highest, larger);
      const float decay = exp_nonpositive(splat(task.maxima[row] - maximum))[0];
      float weights[kKeysPerBlock];
      for (int v = 0; v < vectors; ++v) {
        const Floats weight = exp_nonpositive(scores[v] - maximum);
        store(weights + v * kLanes, weight);
        total += weight;
      }
      task.maxima[row] = maximum;
      task.totals[row] =
          task.totals[row] * decay + across_lanes(total, [](Floats a, Floats b) { return a + b; });
      int channel = 0;
      for (; channel + 4 * kLanes <= size; channel += 4 * kLanes)
        add_values<4, T>(task, block, weights, decay, row, channel);
      for (; channel < size; channel += kLanes)
        add_values<1, T>(task, block, weights, decay, row, channel);
    }
  }
}

// out[i][rows] = out[i][rows] * decay[rows] + sum over k of a(i, k) * b[k][rows]; without
// `decay`, only the sum. `count` is rounded up to 4.
inline void multiply(float* out, const Floats* decay, const float* a, int i_stride, int k_stride,
                     const float* b, int count, int depth) {
  for (int i = 0; i < count; i += 4) {
    Floats sum[4][kTileVectors];
    for (int j = 0; j < 4; ++j)
      for (int v = 0; v < kTileVectors; ++v)
        sum[j][v] = decay ? load(out + (i + j) * kTileRows + v * kLanes) * decay[v] : Floats{};
    for (int k = 0; k < depth; ++k)
      for (int j = 0; j < 4; ++j)
        for (int v = 0; v < kTileVectors; ++v)
          sum[j][v] += a[(i + j) * i_stride + k * k_stride] * load(b + k * kTileRows + v * kLanes);
    for (int j = 0; j < 4; ++j)
      for (int v = 0; v < kTileVectors; ++v)
        store(out + (i + j) * kTileRows + v * kLanes, sum[j][v]);
  }
}

template <class From, class To>
inline void convert(const From* from, To* to, int count) {
  for (int i = 0; i < count; i += kLanes) store(to + i, load(from + i));
}

// Prefill: lanes run along the query rows, so softmax needs no sum across lanes.
template <class T>
void attend_many(const AttentionTask& task) {
  const int size = task.head_size;
  float* queries = task.scratch;                  // [size][kTileRows]
  float* sums = queries + size * kTileRows;       // [size][kTileRows]
  float* keys = sums + size * kTileRows;          // [kKeysPerBlock][size]
  float* values = keys + kKeysPerBlock * size;    // [kKeysPerBlock][size]
  float* scores = values + kKeysPerBlock * size;  // [kKeysPerBlock][kTileRows]
  std::memset(queries, 0, sizeof(float) * 2 * size * kTileRows);
  Ints first[kTileVectors] = {}, last[kTileVectors] = {};
  for (int row = 0; row < task.rows; ++row) {
    first[row / kLanes][row % kLanes] = task.first[row];
    last[row / kLanes][row % kLanes] = task.last[row];
    for (int c = 0; c < size; ++c) queries[c * kTileRows + row] = task.queries[row * size + c];
  }
  Floats maxima[kTileVectors], totals[kTileVectors] = {}, decay[kTileVectors];
  for (Floats& maximum : maxima) maximum = splat(-FLT_MAX);

  KeyBlock block;
  for (int next = task.begin; block.advance(task, next);) {
    for (int i = 0; i < (block.count + 3) / 4 * 4; ++i) {
      const int64_t offset = int64_t{block.slots[i]} * size;
      convert(static_cast<const T*>(task.keys) + offset, keys + i * size, size);
      convert(static_cast<const T*>(task.values) + offset, values + i * size, size);
    }
    multiply(scores, nullptr, keys, size, 1, queries, block.count, size);
    for (int v = 0; v < kTileVectors; ++v) {
      float* column = scores + v * kLanes;
      Floats maximum = maxima[v], total{};
      for (int i = 0; i < block.count; ++i) {
        Floats score = load(column + i * kTileRows);
        if (task.softcap > 0) score = soft_cap(score, task.softcap);
        score = (first[v] <= block.slots[i]) & (last[v] >= block.slots[i]) ? score : splat(kHidden);
        store(column + i * kTileRows, score);
        maximum = larger(maximum, score);
      }
      for (int i = 0; i < block.count; ++i) {
        const Floats weight = exp_nonpositive(load(column + i * kTileRows) - maximum);
        store(column + i * kTileRows, weight);
        total += weight;
      }
      decay[v] = exp_nonpositive(maxima[v] - maximum);
      totals[v] = totals[v] * decay[v] + total;
      maxima[v] = maximum;
    }
    multiply(sums, decay, values, 1, size, scores, size, block.count);
  }

  for (int row = 0; row < task.rows; ++row) {
    task.maxima[row] = maxima[row / kLanes][row % kLanes];
    task.totals[row] = totals[row / kLanes][row % kLanes];
    for (int c = 0; c < size; ++c) task.sums[row * size + c] = sums[c * kTileRows + row];
  }
}

template <class Function>
inline void with_type(DType type, Function function) {
  if (type == DType::kHalf) return function(Half{});
  if (type == DType::kBFloat) return function(BFloat{});
  function(float{});
}

void attend(const AttentionTask& task) {
  with_type(task.cache_type, [&](auto element) {
    using T = decltype(element);
    task.rows <= kFewRows ? attend_few<T>(task) : attend_many<T>(task);
  });
}

void to_float(DType type, const void* from, float* to, int count) {
  with_type(type,
            [&](auto element) { convert(static_cast<const decltype(element)*>(from), to, count); });
}

void from_float(DType type, const float* from, void* to, int count) {
  with_type(type, [&](auto element) { convert(from, static_cast<decltype(element)*>(to), count); });
}

}  // namespace

const Isa KVFUSE_ISA = {kLanes, kTileRows, attend, to_float, from_float};

}  // namespace kvfuse::cpu

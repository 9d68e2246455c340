// Finds a row's k best columns in two vectorised passes, whatever their order.
#pragma once

#include <cmath>
#include <vector>

#include "cpu/simd.h"
#include "shared/selection.h"

namespace kvfuse::cpu {
namespace {

inline unsigned rank_of(float score) { return rank_of_bits(read<unsigned>(&score)); }

class Ranking {
 public:
  // The best `k` of `count` scores, or all of them: by falling score, or by rising column.
  const std::vector<Entry>& best(const float* scores, int count, int k, bool by_score) {
    if (const int heaps = (2 * k + kRun - 1) / kRun * kRun; count / 2 >= heaps) {
      gather(scores, count, k, lower_bound(scores, count, k, heaps));
    } else {
      entries_.resize(count);
      for (int column = 0; column < count; ++column)
        entries_[column] = entry_of(rank_of(scores[column]), column);
    }
    if (entries_.size() > size_t(k)) {
      std::nth_element(entries_.begin(), entries_.begin() + k, entries_.end(), std::greater<>());
      entries_.resize(k);
    }
    if (by_score) {
      std::sort(entries_.begin(), entries_.end(), std::greater<>());
    } else {
      std::sort(entries_.begin(), entries_.end(),
                [](Entry a, Entry b) { return column_in(a) < column_in(b); });
    }
    return entries_;
  }

 private:
  static constexpr int kRun = 4 * kLanes;

  // Deals the row into twice k heaps. At least k scores reach the k-th highest of their maxima,
  // and mostly fewer than 1.5 k do. It passes NaN over, which can only lower it.
  float lower_bound(const float* scores, int count, int k, int heaps) {
    maxima_.assign(heaps, -INFINITY);
    float* const maxima = maxima_.data();
    for (int first = 0; first < count; first += heaps) {
      const int size = std::min(heaps, (count - first) / kRun * kRun);
      for (int run = 0; run < size; run += kRun) {
        for (int i = run; i < run + kRun; i += kLanes)
          store(maxima + i, larger(load(scores + first + i), load(maxima + i)));
      }
    }
    std::nth_element(maxima, maxima + k - 1, maxima + heaps, std::greater<>());
    return maxima[k - 1];
  }

  // Keeps the scores above `bound`, and the first k that equal it.
  void gather(const float* scores, int count, int k, float bound) {
    entries_.clear();
    int ties = k;
    const unsigned bound_rank = rank_of(bound);
    for (int first = 0; first < count; first += kRun) {
      if (first + kRun <= count) {
        Ints is_out = ~Ints{};
        for (int i = first; i < first + kRun; i += kLanes)
          is_out &= ties ? load(scores + i) < bound : load(scores + i) <= bound;
        const auto halves = read<std::array<int64_t, kLanes / 2>>(&is_out);
        if (std::all_of(halves.begin(), halves.end(), [](int64_t x) { return x == -1; })) continue;
      }
      for (int column = first; column < std::min(first + kRun, count); ++column) {
        if (scores[column] < bound) continue;
        const unsigned rank = rank_of(scores[column]);
        if (rank == bound_rank && !ties) continue;
        ties -= rank == bound_rank;
        entries_.push_back(entry_of(rank, column));
      }
    }
  }

  std::vector<float> maxima_;
  std::vector<Entry> entries_;
};

}  // namespace
}  // namespace kvfuse::cpu

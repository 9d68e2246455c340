// Top-k by radix select. A block holds one piece of a row in registers, and keeps its k best in
// their order. The next round does the same to the survivors, until one piece is left. So no
// block waits for another, and ties are settled by position.
#pragma once

#include "hip/locate.h"

namespace kvfuse {

struct Scan {
  int before, total;
};

// The sums over the threads before this one, and over the block.
KVFUSE_DEVICE Scan scan_block(int x) {
  __shared__ int of_wave[kWaves];
  int through = x;
#pragma unroll
  for (int distance = 1; distance < kWave; distance *= 2) {
    const int earlier = read_lane(through, most(own_lane() - distance, 0));
    if (own_lane() >= distance) through += earlier;
  }
  if (own_lane() == kWave - 1) of_wave[threadIdx.x / kWave] = through;
  __syncthreads();
  Scan scan{through - x, 0};
#pragma unroll
  for (unsigned wave = 0; wave < kWaves; ++wave) {
    if (wave < threadIdx.x / kWave) scan.before += of_wave[wave];
    scan.total += of_wave[wave];
  }
  __syncthreads();
  return scan;
}

KVFUSE_DEVICE unsigned rank_of(float score) { return rank_of_bits(__float_as_uint(score)); }

// 0 after a fault.
KVFUSE_DEVICE int checked_end(const Feed& ends, int row, int width, const Verdict& verdict) {
  const int* given = data_of<int>(ends);
  const int end = given ? given[row] : width;
  return report(verdict, check_end(row, end, width)) ? 0 : end;
}

// What is kept: all ranks above `rank`, and the first `ties` of those equal to it.
struct Cut {
  unsigned rank;
  int ties;
};

struct SelectMemory {
  static constexpr int kBins = 2048;
  union {
    unsigned ranks[kThreads * (kSelectRun + 1)];  // padded, so that runs start in different banks
    Entry kept[kMostSelected];
  };
  alignas(16) int bins[kBins];  // the highest digit first
  int digit, wanted, in_bin;
};

// Three digits, from the highest. Each thread adds a run of equal digits at once, so that a row of
// -inf costs one atomic a thread.
template <int kRun>
KVFUSE_DEVICE Cut find_cut(const unsigned (&ranks)[kRun], int wanted, SelectMemory& memory) {
  constexpr int kBins = SelectMemory::kBins, kEach = kBins / kThreads;
  int* const own_bins = memory.bins + threadIdx.x * kEach;
  unsigned floor = 0;
#pragma unroll 1
  for (int shift = 21;; shift = most(shift - 11, 0)) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) own_bins[i] = 0;
    __syncthreads();
    const unsigned digits = shift ? kBins : kBins / 2;
    int run = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const unsigned digit = (ranks[i] - floor) >> shift;
      ++run;
      if (i + 1 < kRun && (ranks[(i + 1) % kRun] - floor) >> shift == digit) continue;
      if (digit < digits) atomicAdd(memory.bins + (kBins - 1 - digit), run);
      run = 0;
    }
    __syncthreads();
    int counts[kEach], sum = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) sum += counts[i] = own_bins[i];
    int left = wanted - scan_block(sum).before;
#pragma unroll
    for (int i = 0; i < kEach; left -= counts[i++]) {
      if (left <= 0 || left > counts[i]) continue;
      memory.digit = kBins - 1 - (threadIdx.x * kEach + i);
      memory.wanted = left, memory.in_bin = counts[i];
    }
    __syncthreads();
    floor += unsigned(memory.digit) << shift, wanted = memory.wanted;
    if (memory.in_bin == wanted) return {floor - 1, 0};
    if (shift == 0) return {floor, wanted};
  }
}

// Bitonic, the highest first. There is room up to the next power of two.
KVFUSE_DEVICE void sort_entries(Entry* entries, int count) {
  int size = 1;
  while (size < count) size *= 2;
  for (int i = count + threadIdx.x; i < size; i += kThreads) entries[i] = 0;
  __syncthreads();
  for (int span = 2; span <= size; span *= 2) {
    for (int distance = span / 2; distance > 0; distance /= 2) {
      for (int pair = threadIdx.x; pair < size / 2; pair += kThreads) {
        const int low = 2 * pair - (pair & (distance - 1));
        const Entry a = entries[low], b = entries[low + distance];
        if ((a < b) == !(low & span)) entries[low] = b, entries[low + distance] = a;
      }
      __syncthreads();
    }
  }
}

// One block for each row and piece. Ids are int32 unless kHasLongIds.
template <class Score, class Value, bool kHasLongIds, bool kSorts>
KVFUSE_DEVICE void select_top(const SelectParams& p) {
  start_next_kernel();
  await_inputs();
  const int row = own_block().x, first = own_block().y * kSelectPiece;
  int live = parts_of(checked_end(p.ends, row, p.columns, p.verdict), p.block_size);
  for (int round = 0; round < p.round; ++round) live = survivors(live, p.k);
  const int count = least(live - first, kSelectPiece);
  if (count <= 0 && first > 0) return;
  const Index origin = Index(row) * p.stride + first;

  // Loaded side by side, and then dealt out in runs.
  SelectMemory& memory = large_shared<SelectMemory>();
  float scores[kSelectRun] = {};
  if (count > 0) {
#pragma unroll
    for (int n = 0; n < kSelectRun; ++n)
      scores[n] = load<Score>(p.scores, origin + least<int>(n * kThreads + threadIdx.x, count - 1));
  }
#pragma unroll
  for (int n = 0; n < kSelectRun; ++n) {
    const int place = n * kThreads + threadIdx.x;
    memory.ranks[place + place / kSelectRun] = place < count ? rank_of(scores[n]) : 0;
  }
  __syncthreads();
  unsigned ranks[kSelectRun];
#pragma unroll
  for (int i = 0; i < kSelectRun; ++i) ranks[i] = memory.ranks[threadIdx.x * (kSelectRun + 1) + i];

  Cut cut = count > p.k ? find_cut(ranks, p.k, memory) : Cut{};
  if (p.drops_lowest && cut.rank <= kLowestRank) cut = {kLowestRank, 0};

  constexpr int kTie = 1 << 16;  // one scan counts both those above the cut and the ties
  int counts = 0;
#pragma unroll
  for (int i = 0; i < kSelectRun; ++i)
    counts += ranks[i] > cut.rank ? 1 : ranks[i] == cut.rank ? kTie : 0;
  const Scan scan = scan_block(counts);
  const int kept = scan.total % kTie + cut.ties;
  int ties = most(cut.ties - scan.before / kTie, 0), next = scan.before % kTie + cut.ties - ties;
#pragma unroll
  for (int i = 0; i < kSelectRun; ++i) {
    if (ranks[i] > cut.rank || (ranks[i] == cut.rank && ties-- > 0))
      memory.kept[next++] = entry_of(ranks[i], threadIdx.x * kSelectRun + i);
  }
  __syncthreads();
  if constexpr (kSorts) sort_entries(memory.kept, kept);

  const Index output = (Index(row) * grid_size().y + own_block().y) * p.k;
#pragma unroll 2
  for (int i = threadIdx.x; i < p.k; i += kThreads) {
    float value = minus_infinity();
    int id = kHole;
    if (i < kept) {
      const int place = column_in(memory.kept[i]);
      value = load<Score>(p.scores, origin + place);
      id = p.labels ? p.labels[origin + place] : first + place;
    }
    if (p.values) store<Value>(p.values, output + i, value);
    if constexpr (kHasLongIds) {
      static_cast<long long*>(p.ids)[output + i] = id;
    } else {
      static_cast<int*>(p.ids)[output + i] = id;
    }
  }
}

// What CandidateBlocks selects from. One block a row and share of its columns.
template <int kBlockSize>
KVFUSE_DEVICE void score_blocks(const SelectParams& p) {
  start_next_kernel();
  await_inputs();
  const int row = own_block().x, end = checked_end(p.ends, row, p.columns, p.verdict);
  const float* logits = static_cast<const float*>(p.scores) + Index(row) * p.columns;
  const int blocks = parts_of(end, kBlockSize);
  for (int block = own_block().y * kThreads + threadIdx.x; block < blocks;
       block += grid_size().y * kThreads) {
    float score = -minus_infinity();
    if (block < blocks - 1) {
      score = minus_infinity();
#pragma unroll 8
      for (int i = 0; i < kBlockSize; ++i) {
        const float logit = logits[block * kBlockSize + i];
        score = most(score, logit == logit ? logit : -minus_infinity());
      }
    }
    static_cast<float*>(p.values)[Index(row) * p.stride + block] = score;
  }
}

}  // namespace kvfuse

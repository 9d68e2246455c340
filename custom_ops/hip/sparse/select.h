// Top-k by radix select. A block holds one piece of a row in shared memory, and keeps its k best in
// their order. The next round does the same to the survivors, until one piece is left. So no
// block waits for another, and ties are settled by position.
#pragma once

#include "hip/cache/locate.h"
#include "hip/sparse/params.h"

namespace kvfuse {

KVFUSE_DEVICE unsigned rank_of(float score) { return rank_of_bits(__float_as_uint(score)); }

// 0 after a fault.
KVFUSE_DEVICE int checked_end(const Feed& ends, int row, int width, const Verdict& verdict) {
  const int* given = data_of<int>(ends);
  const int end = given ? given[row] : width;
  return report(verdict, check_end(row, end, width)) ? 0 : end;
}

struct Bin {
  int digit, count;
  int wanted;  // of its ranks, once the higher bins are taken whole
};

struct SelectMemory {
  static constexpr int kBins = 2048, kBinsEach = kBins / kThreads;
  union {
    alignas(16) unsigned ranks[kSelectPiece];
    Entry sorted[kMostSelected];
  };
  union {
    alignas(16) int bins[kBins + kWave];
    unsigned short kept[kMostSelected];
  };
  Bin found;

  // Fours of ranks swap places, so that the threads' runs start in different banks.
  KVFUSE_DEVICE unsigned& rank(unsigned place) { return ranks[place ^ place / kSelectRun % 8 * 4]; }
  KVFUSE_DEVICE int* own_bins() { return bins + kBins - (threadIdx.x + 1) * kBinsEach; }
  KVFUSE_DEVICE void clear_bins() {
#pragma unroll
    for (int i = 0; i < kBinsEach; ++i) own_bins()[i] = 0;
  }

  // With no branch. What is left out goes to the lane's own spare bin, so that none waits.
  KVFUSE_DEVICE void count(unsigned digit, bool is_counted) {
    atomicAdd(bins + (is_counted ? digit : kBins + own_lane()), 1);
  }

  // The bin of the `wanted`-th highest rank, or with the digit -1 how many are missing.
  KVFUSE_DEVICE Bin find_bin(int wanted) {
    __syncthreads();
    int counts[kBinsEach], sum = 0;
#pragma unroll
    for (int i = 0; i < kBinsEach; ++i) sum += counts[i] = own_bins()[i];
    clear_bins();
    const Scan scan = scan_block(sum);
    if (scan.total < wanted) return {-1, 0, wanted - scan.total};
    int left = wanted - scan.before;
    if (left > 0 && left <= sum) {
      Bin own{};
#pragma unroll
      for (int i = kBinsEach - 1; i >= 0; left -= counts[i--])
        if (left > 0) own = {int(own_bins() - bins) + i, counts[i], left};
      found = own;
    }
    __syncthreads();
    return found;
  }
};

// What is kept: all ranks above `rank`, and the first `ties` of those equal to it.
struct Cut {
  unsigned rank;
  int ties;
};

// Three digits, from the highest. The first is counted already, without -inf.
KVFUSE_DEVICE Cut find_cut(SelectMemory& memory, Bin bin, const unsigned (&ranks)[kSelectRun]) {
  if (bin.digit < 0) return {kLowestRank, bin.wanted};
  unsigned floor = unsigned(bin.digit) << 21;
#pragma unroll 1
  for (int shift = 10; shift >= 0 && bin.count > bin.wanted; shift -= 10) {
    const unsigned span = shift ? 1 << 21 : 1 << 10;
#pragma unroll
    for (const unsigned rank : ranks) memory.count((rank - floor) >> shift, rank - floor < span);
    bin = memory.find_bin(bin.wanted);
    floor += unsigned(bin.digit) << shift;
  }
  return bin.count > bin.wanted ? Cut{floor, bin.wanted} : Cut{most(floor - 1, kLowestRank), 0};
}

// Lists the places of the best `wanted` of `count` scores in `memory.kept`, and returns how many.
template <class Score>
KVFUSE_DEVICE int keep_best(SelectMemory& memory, const Score* scores, int count, int wanted,
                            bool drops_lowest) {
  Score own[kSelectRun];
#pragma unroll
  for (int n = 0; n < kSelectRun; ++n) {
    narrow(minus_infinity(), own[n]);
    if (n * kThreads < count - int(threadIdx.x)) own[n] = (scores + threadIdx.x)[n * kThreads];
  }
#pragma unroll
  for (int n = 0; n < kSelectRun; ++n) {
    const unsigned rank = (&memory.rank(threadIdx.x))[n * kThreads] = rank_of(widen(own[n]));
    memory.count(rank >> 21, rank > kLowestRank);
  }
  // The -inf that stand past the end lose every tie, and at most `count` are wanted.
  const Bin bin = memory.find_bin(least(wanted, count));

  const unsigned run = threadIdx.x * kSelectRun;
  unsigned ranks[kSelectRun];
#pragma unroll
  for (int four = 0; four < kSelectRun; four += 4) {
    const Words words = reinterpret_cast<const Words&>(memory.rank(run + four));
#pragma unroll
    for (int i = 0; i < 4; ++i) ranks[four + i] = words.at[i];
  }
  Cut cut = find_cut(memory, bin, ranks);
  if (drops_lowest && cut.rank == kLowestRank) cut.ties = 0;

  static_assert(kSelectRun == 32, "a run is one word of bits");
  unsigned above = 0, level = 0;
#pragma unroll
  for (int i = 0; i < kSelectRun; ++i) {
    if (ranks[i] > cut.rank) above |= 1u << i;
    if (ranks[i] == cut.rank) level |= 1u << i;
  }
  constexpr int kTie = 1 << 16;  // one scan counts both kinds
  const Scan scan = scan_block(__popc(above) + kTie * __popc(level));
  int ties = most(cut.ties - scan.before / kTie, 0), next = scan.before % kTie + cut.ties - ties;
  if (ties >= int(__popc(level))) above |= level, ties = 0;
#pragma unroll 1
  for (; ties; --ties, level &= level - 1) above |= level & -level;
#pragma unroll
  for (int i = 0; i < kSelectRun; ++i)
    if (above >> i & 1) memory.kept[next++] = run + i;
  __syncthreads();
  return scan.total % kTie + cut.ties;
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
  SelectMemory& memory = large_shared<SelectMemory>();
  memory.clear_bins();
  __syncthreads();
  await_inputs();
  const int row = own_block().x, first = own_block().y * kSelectPiece;
  int live = parts_of(checked_end(p.ends, row, p.columns, p.verdict), p.block_size);
  for (int round = 0; round < p.round; ++round) live = survivors(live, p.k);
  const int count = least(live - first, kSelectPiece);
  if (count <= 0 && first > 0) return;
  const Index origin = Index(row) * p.stride + first;

  const Score* scores = static_cast<const Score*>(p.scores) + origin;
  const int kept = count > 0 ? keep_best(memory, scores, count, p.k, p.drops_lowest) : 0;
  if constexpr (kSorts) {
    for (int i = threadIdx.x; i < kept; i += kThreads)
      memory.sorted[i] = entry_of(rank_of(widen(scores[memory.kept[i]])), memory.kept[i]);
    sort_entries(memory.sorted, kept);
  }

  const Index output = (Index(row) * grid_size().y + own_block().y) * p.k;
#pragma unroll 2
  for (int i = threadIdx.x; i < p.k; i += kThreads) {
    float value = minus_infinity();
    int id = kHole;
    if (i < kept) {
      const int place = kSorts ? column_in(memory.sorted[i]) : memory.kept[i];
      value = widen(scores[place]);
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

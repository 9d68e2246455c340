// Attention over the cache. A block takes one token, kTile query heads of one KV head, and one
// split of the keys. The launch size is fixed; each block finds its keys from the live length.
#pragma once

#include "hip/common.h"

namespace kvfuse {

constexpr float kLowest = -3.0e38f;  // finite, so that the difference of two empty maxima is 0

// Softmax so far, for kCount channels: weights are exp(score - maximum).
template <int kCount>
struct Softmax {
  float maximum = kLowest, total = 0, sums[kCount] = {};

  KVFUSE_DEVICE void raise_to(float new_maximum) {
    const float decay = __expf(maximum - new_maximum);
    maximum = new_maximum;
    total *= decay;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] *= decay;
  }

  KVFUSE_DEVICE void merge(const Softmax& other) {
    raise_to(most(maximum, other.maximum));
    const float weight = __expf(other.maximum - maximum);
    total += weight * other.total;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] += weight * other.sums[i];
  }

  KVFUSE_DEVICE void merge_lanes(int distance) {
    Softmax other;
    other.maximum = exchange(maximum, distance);
    other.total = exchange(total, distance);
#pragma unroll
    for (int i = 0; i < kCount; ++i) other.sums[i] = exchange(sums[i], distance);
    merge(other);
  }

  KVFUSE_DEVICE float result(int i) const { return total == 0 ? 0 : sums[i] / total; }
};

constexpr int power_of_two_from(int n) { return n <= 1 ? 1 : 2 * power_of_two_from((n + 1) / 2); }

// The keys of one split. Splits are whole rounds of the block, so short contexts use few of them.
struct KeyRange {
  int begin, end, splits;

  KVFUSE_DEVICE KeyRange(const AttentionParams& p, Span span, int token, int round) {
    const int own = span.start + token % p.tokens;
    const int first = p.window ? most(own - p.window + 1, 0) : 0;
    const int last = most(least(own + 1, span.total), first);
    const int rounds = most(parts_of(last - first, round), 1);
    const int rounds_each = parts_of(rounds, int(gridDim.y));
    splits = parts_of(rounds, rounds_each);
    begin = first + int(blockIdx.y) * rounds_each * round;
    end = least(begin + rounds_each * round, last);
  }
};

template <class Query, class Cache, class Output, int kHeads, int kKvHeads, int kSize, int kTile,
          int kKeysInFlight, bool kMasked, bool kCapped>
KVFUSE_DEVICE void attention(const AttentionParams& p) {
  // kLanes adjacent lanes form a team that holds one key, kOwn chunks a lane.
  constexpr int kChunks = kSize / kChunk, kLanes = least(power_of_two_from(kChunks), kWave);
  constexpr int kOwn = parts_of(kChunks, kLanes), kTeams = kThreads / kLanes;
  constexpr int kGroup = kHeads / kKvHeads, kTiles = parts_of(kGroup, kTile);
  constexpr int kRound = kTeams * kKeysInFlight, kRecord = kSize + 2;
  start_next_kernel();
  const int token = blockIdx.x / (kKvHeads * kTiles), row = token / p.tokens;
  const int kv_head = blockIdx.x / kTiles % kKvHeads, first_in_group = blockIdx.x % kTiles * kTile;
  const int heads = least(kTile, kGroup - first_in_group);
  const Index first_head = Index(token) * kHeads + kv_head * kGroup + first_in_group;
  const Index first_slot = (Index(row) * kKvHeads + kv_head) * p.capacity;
  const int team = threadIdx.x / kLanes, member = threadIdx.x % kLanes;
  const auto holds = [&](int own) {
    return kChunks % kLanes == 0 || own * kLanes + member < kChunks;
  };
  await_inputs();

  const Span span = p.spans[row];
  float query[kTile][kOwn * kChunk];
#pragma unroll
  for (int h = 0; h < kTile; ++h)
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      Chunk<Query> chunk{};
      if (h < heads && holds(own))
        chunk = Chunk<Query>::at(p.query, (first_head + h) * kChunks + own * kLanes + member);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) query[h][own * kChunk + i] = chunk[i] * p.scale;
    }
  if (report(p.verdict, check_span(row, span, p.tokens, p.capacity))) return;
  const KeyRange range(p, span, token, kRound);
  if (int(blockIdx.y) >= range.splits) return;

  Softmax<kOwn * kChunk> state[kTile];
  for (int base = range.begin; base < range.end; base += kRound) {
    // Slots that are not seen are not loaded: they may hold NaN.
    Chunk<Cache> keys[kKeysInFlight][kOwn] = {}, values[kKeysInFlight][kOwn] = {};
    bool seen[kKeysInFlight];
#pragma unroll
    for (int k = 0; k < kKeysInFlight; ++k) {
      const int slot = base + k * kTeams + team;
      seen[k] = slot < range.end && (!kMasked || p.occupied[row * p.capacity + slot]);
#pragma unroll
      for (int own = 0; own < kOwn; ++own) {
        if (!seen[k] || !holds(own)) continue;
        const Index chunk = (first_slot + slot) * kChunks + own * kLanes + member;
        keys[k][own] = Chunk<Cache>::at(p.keys, chunk);
        values[k][own] = Chunk<Cache>::at(p.values, chunk);
      }
    }
#pragma unroll
    for (int h = 0; h < kTile; ++h) {
      float scores[kKeysInFlight], maximum = state[h].maximum;
#pragma unroll
      for (int k = 0; k < kKeysInFlight; ++k) {
        float dot = 0;
#pragma unroll
        for (int i = 0; i < kOwn * kChunk; ++i)
          dot += query[h][i] * keys[k][i / kChunk][i % kChunk];
        scores[k] = sum_lanes<kLanes>(dot);
        if constexpr (kCapped) scores[k] = p.softcap * tanhf(scores[k] / p.softcap);
        if (seen[k]) maximum = most(maximum, scores[k]);
      }
      state[h].raise_to(maximum);
#pragma unroll
      for (int k = 0; k < kKeysInFlight; ++k) {
        const float weight = seen[k] ? __expf(scores[k] - maximum) : 0;
        state[h].total += weight;
#pragma unroll
        for (int i = 0; i < kOwn * kChunk; ++i)
          state[h].sums[i] += weight * values[k][i / kChunk][i % kChunk];
      }
    }
  }

  // Merge the teams of a wave, then the waves. A record is the sums, the maximum and the total.
  __shared__ float of_wave[kWaves][kTile][kRecord];
#pragma unroll
  for (int h = 0; h < kTile; ++h) {
#pragma unroll
    for (int distance = kLanes; distance < kWave; distance *= 2) state[h].merge_lanes(distance);
    if (threadIdx.x % kWave >= kLanes) continue;
    float* record = of_wave[threadIdx.x / kWave][h];
#pragma unroll
    for (int i = 0; i < kOwn * kChunk; ++i) {
      if (holds(i / kChunk))
        record[(i / kChunk * kLanes + member) * kChunk + i % kChunk] = state[h].sums[i];
    }
    if (member == 0) record[kSize] = state[h].maximum, record[kSize + 1] = state[h].total;
  }
  __syncthreads();

  const auto partial = [&](int split, int h) {
    return p.partials + ((Index(blockIdx.x) * gridDim.y + split) * kTile + h) * kRecord;
  };
  for (int at = threadIdx.x; at < heads * kSize; at += kThreads) {
    const int h = at / kSize, channel = at % kSize;
    Softmax<1> merged;
#pragma unroll
    for (int wave = 0; wave < kWaves; ++wave) {
      const float* record = of_wave[wave][h];
      merged.merge({record[kSize], record[kSize + 1], {record[channel]}});
    }
    if (range.splits == 1) {
      store<Output>(p.output, first_head * kSize + at, merged.result(0));
      continue;
    }
    float* record = partial(blockIdx.y, h);
    record[channel] = merged.sums[0];
    if (channel == 0) record[kSize] = merged.maximum, record[kSize + 1] = merged.total;
  }
  if (range.splits == 1) return;

  // The last split to arrive merges them all.
  __shared__ bool is_last;
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0)
    is_last = atomicAdd(p.arrivals + blockIdx.x, 1u) == unsigned(range.splits - 1);
  __syncthreads();
  if (!is_last) return;
  __threadfence();
  if (threadIdx.x == 0) p.arrivals[blockIdx.x] = 0;
  constexpr int kSplitsInFlight = 8;
  for (int at = threadIdx.x; at < heads * kSize; at += kThreads) {
    Softmax<1> merged;
    for (int base = 0; base < range.splits; base += kSplitsInFlight) {
      Softmax<1> loaded[kSplitsInFlight];
#pragma unroll
      for (int s = 0; s < kSplitsInFlight; ++s) {
        if (base + s >= range.splits) continue;
        const float* record = partial(base + s, at / kSize);
        loaded[s] = {load_coherent(record + kSize),
                     load_coherent(record + kSize + 1),
                     {load_coherent(record + at % kSize)}};
      }
#pragma unroll
      for (int s = 0; s < kSplitsInFlight; ++s) merged.merge(loaded[s]);
    }
    store<Output>(p.output, first_head * kSize + at, merged.result(0));
  }
}

}  // namespace kvfuse

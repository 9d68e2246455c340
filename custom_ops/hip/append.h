// The store into the cache: as a projection's epilogue, and as a kernel of its own.
#pragma once

#include "hip/common.h"

namespace kvfuse {

// Heads are numbered as in a packed projection: Q's, then K's, then V's.
template <class QueryType, class CacheType, int kQueryHeads, int kKvHeads, int kHeadSize,
          int kRotarySize, bool kInterleaved>
struct CacheLayout {
  using Query = QueryType;
  using Cache = CacheType;
  static constexpr int kQueries = kQueryHeads, kKv = kKvHeads, kSize = kHeadSize;
  static constexpr int kHeads = kQueries + 2 * kKv, kRotaryPairs = kRotarySize / 2;

  // Channels go in pairs, of which the first kRotaryPairs rotate.
  static constexpr bool is_split(int pair) { return !kInterleaved && pair < kRotaryPairs; }
  static constexpr int channel(int pair, int side) {
    return is_split(pair) ? pair + side * kRotaryPairs : 2 * pair + side;
  }
  static constexpr int pair_of(int channel) {
    if (kInterleaved || channel >= kRotarySize) return channel / 2;
    return channel < kRotaryPairs ? channel : channel - kRotaryPairs;
  }
  static constexpr bool rotates(int head, int pair) {
    return head < kQueries + kKv && pair < kRotaryPairs;
  }

  struct Place {
    void* array;  // null if the step has failed
    Index offset;
  };

  // What a store depends on. It is loaded apart from its use, so that nothing waits for it.
  struct Permit {
    Span span;
    int failed;
  };

  static KVFUSE_DEVICE Permit permit(const CacheParams& p, int token) {
    return {p.spans[token / p.tokens], *p.verdict.failed};
  }

  static KVFUSE_DEVICE Place place(const CacheParams& p, Permit permit, int token, int head) {
    if (head < kQueries) return {p.query, (Index(token) * kQueries + head) * kSize};
    const int row = token / p.tokens, kv_head = (head - kQueries) % kKv;
    const Span span = permit.span;
    if (permit.failed || report(p.verdict, check_span(row, span, p.tokens, p.capacity))) return {};
    const Index slot = (Index(row) * kKv + kv_head) * p.capacity + span.start + token % p.tokens;
    return {head < kQueries + kKv ? p.keys : p.values, slot * kSize};
  }
};

// A projection's epilogue: rotates Q and K, and puts K and V straight into their slot.
template <class Layout, class Bias>
struct CacheEpilogue {
  static constexpr int kHeadPairs = Layout::kSize / 2, kPairs = Layout::kHeads * kHeadPairs;

  static KVFUSE_DEVICE int column(int pair, int side) {
    return pair / kHeadPairs * Layout::kSize + Layout::channel(pair % kHeadPairs, side);
  }

  KVFUSE_DEVICE void prepare(const ProjectParams& p, int row, int pair) {
    const int head = pair / kHeadPairs;
    permit = Layout::permit(p.cache, row);
    for (int side = 0; side < 2; ++side) bias[side] = load<Bias>(p.bias, column(pair, side));
    if (Layout::rotates(head, pair % kHeadPairs)) {
      const Index angle = Index(row) * Layout::kRotaryPairs + pair % kHeadPairs;
      cos = p.cache.cos[angle], sin = p.cache.sin[angle];
    }
  }

  KVFUSE_DEVICE void finish(const ProjectParams& p, int row, int pair, float a, float b) const {
    const int head = pair / kHeadPairs;
    const auto place = Layout::place(p.cache, permit, row, head);
    if (!place.array) return;
    a += bias[0], b += bias[1];
    const bool rotates = Layout::rotates(head, pair % kHeadPairs);
    const float result[2] = {rotates ? a * cos - b * sin : a, rotates ? b * cos + a * sin : b};
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Index at = place.offset + Layout::channel(pair % kHeadPairs, side);
      if (head < Layout::kQueries) {
        store<typename Layout::Query>(place.array, at, result[side]);
      } else {
        store<typename Layout::Cache>(place.array, at, result[side]);
      }
    }
  }

  typename Layout::Permit permit;
  float bias[2], cos = 1, sin = 0;
};

template <class Layout, class Source>
KVFUSE_DEVICE void append_chunk(const CacheParams& p, const void* source, Index head_offset,
                                int token, int head, int chunk) {
  const Chunk<Source> own = Chunk<Source>::at(source, head_offset / kChunk + chunk);
  float x[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const int channel = chunk * kChunk + i, pair = Layout::pair_of(channel);
    x[i] = own[i];
    if (!Layout::rotates(head, pair)) continue;
    const bool is_first = Layout::channel(pair, 0) == channel;
    const float partner = load<Source>(source, head_offset + Layout::channel(pair, is_first));
    const Index angle = Index(token) * Layout::kRotaryPairs + pair;
    x[i] = x[i] * p.cos[angle] + (is_first ? -partner : partner) * p.sin[angle];
  }
  const auto place = Layout::place(p, Layout::permit(p, token), token, head);
  if (!place.array) return;
  if (head < Layout::kQueries) {
    store_chunk<typename Layout::Query>(place.array, place.offset / kChunk + chunk, x);
  } else {
    store_chunk<typename Layout::Cache>(place.array, place.offset / kChunk + chunk, x);
  }
}

// For Q, K and V that no Project of ours makes. One thread a chunk; Key is None if packed.
template <class Layout, class Query, class Key, class Value>
KVFUSE_DEVICE void append(const AppendParams& p) {
  start_next_kernel();
  await_inputs();
  constexpr int kChunks = Layout::kSize / kChunk;
  const Index at = global_thread(), row = at / (kChunks * Layout::kHeads);
  if (row >= p.rows) return;
  const int token = int(row), head = int(at / kChunks % Layout::kHeads), chunk = int(at % kChunks);
  if constexpr (kPresent<Key>) {
    if (head >= Layout::kQueries) {
      const int kv_head = head - Layout::kQueries;
      const Index offset = (row * Layout::kKv + kv_head % Layout::kKv) * Layout::kSize;
      if (kv_head < Layout::kKv)
        return append_chunk<Layout, Key>(p.cache, p.key, offset, token, head, chunk);
      return append_chunk<Layout, Value>(p.cache, p.value, offset, token, head, chunk);
    }
  }
  const Index offset =
      (row * (kPresent<Key> ? Layout::kQueries : Layout::kHeads) + head) * Layout::kSize;
  append_chunk<Layout, Query>(p.cache, p.query, offset, token, head, chunk);
}

// Copies the past into a present that is another buffer. It never runs in place.
KVFUSE_DEVICE void grow(const GrowParams& p) {
  start_next_kernel();
  await_inputs();
  const Index at = global_thread(), head = at / p.present_words, word = at % p.present_words;
  if (head >= p.heads) return;
  Words words{};
  if (word < p.past_words) words = static_cast<const Words*>(p.past)[head * p.past_words + word];
  static_cast<Words*>(p.present)[at] = words;
}

}  // namespace kvfuse

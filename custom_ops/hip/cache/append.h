// The store into the cache, and the kernel that does it where no projection can.
#pragma once

#include "hip/cache/slots.h"

namespace kvfuse {

// Heads are numbered as in a packed projection: Q's, then K's, then V's.
template <class QueryType, class CacheType, int kQueryHeads, int kKvHeads, int kHeadSize,
          int kRotarySize, bool kInterleaved, bool kPaged>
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

  using Where = Addressing<kPaged, kKvHeads>;

  // What a store depends on. It is loaded apart from its use, so that nothing waits for it.
  struct Permit {
    TokenRun run;
    Span span;
    int failed;
  };

  static KVFUSE_DEVICE Permit permit(const CacheParams& p, int token) {
    const TokenRun run = Where::template run<1>(p.slots, token);
    return {run, p.slots.spans[run.row], *p.verdict.failed};
  }

  // From a channel's value to what an 8-bit cache rounds.
  struct Units {
    float offset = 0, scale = 1;

    KVFUSE_DEVICE float operator()(float x) const {
      return sizeof(Cache) == 1 ? (x - offset) / scale : x;
    }
  };

  static KVFUSE_DEVICE Units units(const CacheParams& p, int head, int channel) {
    if (sizeof(Cache) > 1 || head < kQueries) return {};
    const bool is_key = head < kQueries + kKv;
    const Scale scale = is_key ? p.key_scale : p.value_scale;
    const int index = (head - kQueries) % kKv * kSize + channel;
    return {is_key && p.key_offset ? p.key_offset[index] : 0,
            scale.data[scale.per_channel ? index : 0]};
  }

  // The head's first element, a Query or a Cache; or null, if the step has failed.
  static KVFUSE_DEVICE void* destination(const CacheParams& p, const Permit& permit, int token,
                                         int head) {
    if (head < kQueries)
      return static_cast<Query*>(p.query) + (Index(token) * kQueries + head) * kSize;
    if (permit.failed || permit.run.count == 0 ||
        report(p.verdict, Where::check(p.slots, permit.run, permit.span)))
      return nullptr;
    const int place = Where::place(p.slots, permit.run.row, permit.span.start + permit.run.first);
    if (place == kNowhere) return nullptr;
    const Index origin = Where::origin(p.slots, permit.run.row, (head - kQueries) % kKv);
    return static_cast<Cache*>(head < kQueries + kKv ? p.keys : p.values) +
           (origin + Index(place) * Where::kStride) * kSize;
  }

  // Calls `write(element type)`, if there is a destination.
  template <class Write>
  static KVFUSE_DEVICE void store_head(const void* destination, int head, Write write) {
    if (destination) head < kQueries ? write(Query{}) : write(Cache{});
  }
};

// One head of Q, K or V as Append is given it, through its RMS norm if it has one.
template <class Source, class Norm, int kSize>
struct GivenHead {
  const void *source, *weight;
  Index first;
  float factor = 1;

  KVFUSE_DEVICE GivenHead(const void* array, Index head, const void* norm_weight, float epsilon)
      : source(array), weight(norm_weight), first(head * kSize) {
    if constexpr (kPresent<Norm>) {
      float squares = 0;
#pragma unroll 8
      for (int chunk = 0; chunk < kSize / kChunk; ++chunk) {
        const auto x = Chunk<Source>::at(source, first / kChunk + chunk);
#pragma unroll
        for (int i = 0; i < kChunk; ++i) squares += x[i] * x[i];
      }
      factor = 1 / sqrtf(squares / kSize + epsilon);
    }
  }

  KVFUSE_DEVICE float gain(int channel) const {
    return kPresent<Norm> ? factor * load<Norm>(weight, channel) : 1;
  }
  KVFUSE_DEVICE float operator[](int channel) const {
    return load<Source>(source, first + channel) * gain(channel);
  }
  KVFUSE_DEVICE Chunk<Source> chunk(int index) const {
    return Chunk<Source>::at(source, first / kChunk + index);
  }
};

template <class Layout, class Head>
KVFUSE_DEVICE void append_chunk(const CacheParams& p, const Head& given, int token, int head,
                                int chunk) {
  const auto permit = Layout::permit(p, token);
  const auto own = given.chunk(chunk);
  float x[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const int channel = chunk * kChunk + i, pair = Layout::pair_of(channel);
    x[i] = own[i] * given.gain(channel);
    if (Layout::rotates(head, pair)) {
      const bool is_first = Layout::channel(pair, 0) == channel;
      const float partner = given[Layout::channel(pair, is_first)];
      const Index angle = Index(token) * Layout::kRotaryPairs + pair;
      x[i] = x[i] * p.cos[angle] + (is_first ? -partner : partner) * p.sin[angle];
    }
    x[i] = Layout::units(p, head, channel)(x[i]);
  }
  void* const destination = Layout::destination(p, permit, token, head);
  Layout::store_head(destination, head,
                     [&](auto type) { store_run<decltype(type)>(destination, chunk * kChunk, x); });
}

// For Q, K and V that need a norm over each head, or that no Project of ours makes.
// One thread a chunk. If they are packed, the three types are the same.
template <class Layout, class Query, class Key, class Value, class QueryNorm, class KeyNorm>
KVFUSE_DEVICE void append(const AppendParams& p) {
  start_next_kernel();
  await_inputs();
  constexpr int kSize = Layout::kSize, kChunks = kSize / kChunk, kQueries = Layout::kQueries,
                kKv = Layout::kKv;
  const Index at = global_thread(), row = at / (kChunks * Layout::kHeads);
  if (row >= p.rows) return;
  const int head = int(at / kChunks % Layout::kHeads);
  const auto append_from = [&](const auto& given) {
    append_chunk<Layout>(p.cache, given, int(row), head, int(at % kChunks));
  };
  const Index packed = row * Layout::kHeads + head;
  if (head < kQueries) {
    append_from(GivenHead<Query, QueryNorm, kSize>(p.query, p.key ? row * kQueries + head : packed,
                                                   p.query_norm, p.query_epsilon));
    return;
  }
  const Index index = p.key ? row * kKv + (head - kQueries) % kKv : packed;
  if (head < kQueries + kKv) {
    append_from(
        GivenHead<Key, KeyNorm, kSize>(p.key ? p.key : p.query, index, p.key_norm, p.key_epsilon));
  } else {
    append_from(GivenHead<Value, None, kSize>(p.key ? p.value : p.query, index, nullptr, 0));
  }
}

// Copies the past into a present that is another buffer. It never runs in place.
template <int kWordBytes>
KVFUSE_DEVICE void grow(const GrowParams& p) {
  using Word = Packed<kWordBytes / 4>;
  start_next_kernel();
  await_inputs();
  const Index at = global_thread(), head = at / p.present_words, word = at % p.present_words;
  if (head >= p.heads) return;
  Word copied{};
  if (word < p.past_words) copied = static_cast<const Word*>(p.past)[head * p.past_words + word];
  static_cast<Word*>(p.present)[at] = copied;
}

}  // namespace kvfuse

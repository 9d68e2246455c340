// Loads, stores and reductions that all kernels share. Arithmetic is always in float.
#pragma once

#include "hip/params.h"
#include "hip/vendor.h"

namespace kvfuse {

using Index = long long;

struct None {};  // stands for the type of an omitted input
template <class T>
constexpr bool kPresent = true;
template <>
constexpr bool kPresent<None> = false;

constexpr int kWaves = kThreads / kWave;

template <class T>
constexpr T least(T a, T b) {
  return a < b ? a : b;
}
template <class T>
constexpr T most(T a, T b) {
  return a > b ? a : b;
}
constexpr int parts_of(int whole, int part) { return (whole + part - 1) / part; }

KVFUSE_DEVICE Index global_thread() { return Index(blockIdx.x) * kThreads + threadIdx.x; }

KVFUSE_DEVICE float widen(float x) { return x; }
KVFUSE_DEVICE float widen(BFloat x) { return __uint_as_float(unsigned(x.bits) << 16); }

KVFUSE_DEVICE void narrow(float x, float& to) { to = x; }
KVFUSE_DEVICE void narrow(float x, Half& to) { to = to_half(x); }
KVFUSE_DEVICE void narrow(float x, BFloat& to) {
  const unsigned bits = __float_as_uint(x);
  to.bits =
      static_cast<unsigned short>(x == x ? (bits + 0x7fff + ((bits >> 16) & 1)) >> 16 : 0x7fc0);
}

template <class T>
KVFUSE_DEVICE float load(const void* array, Index index) {
  if constexpr (kPresent<T>) return widen(static_cast<const T*>(array)[index]);
  return 0;
}

template <class T>
KVFUSE_DEVICE void store(void* array, Index index, float x) {
  narrow(x, static_cast<T*>(array)[index]);
}

// kChunk elements as they lie in memory.
template <class T>
struct Chunk {
  static constexpr int kWords = sizeof(T) * kChunk / sizeof(Words);
  Words words[kWords];

  template <bool kStreaming = false>
  static KVFUSE_DEVICE Chunk at(const void* array, Index chunk) {
    const Words* from = static_cast<const Words*>(array) + chunk * kWords;
    Chunk result;
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      result.words[i] = kStreaming ? load_streaming(from + i) : from[i];
    return result;
  }

  KVFUSE_DEVICE float operator[](int i) const {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(words[i / 4].at[i % 4]);
    } else {
      return widen(T{static_cast<unsigned short>(words[0].at[i / 2] >> (i % 2 * 16))});
    }
  }
};

template <class T>
KVFUSE_DEVICE void store_chunk(void* array, Index chunk, const float (&x)[kChunk]) {
  Chunk<T> packed{};
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if constexpr (sizeof(T) == 4) {
      packed.words[i / 4].at[i % 4] = __float_as_uint(x[i]);
    } else {
      T element;
      narrow(x[i], element);
      packed.words[0].at[i / 2] |= unsigned(element.bits) << (i % 2 * 16);
    }
  }
  static_cast<Chunk<T>*>(array)[chunk] = packed;
}

// The sum over each aligned group of kLanes lanes, in all of them.
template <int kLanes = kWave>
KVFUSE_DEVICE float sum_lanes(float x) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) x += exchange(x, distance);
  return x;
}

// Combines a value over the block, in every thread.
template <class Combine>
KVFUSE_DEVICE float reduce_block(float x, Combine combine) {
  __shared__ float of_wave[kWaves];
#pragma unroll
  for (int distance = kWave / 2; distance > 0; distance /= 2) x = combine(x, exchange(x, distance));
  if (threadIdx.x % kWave == 0) of_wave[threadIdx.x / kWave] = x;
  __syncthreads();
  x = of_wave[0];
#pragma unroll
  for (int wave = 1; wave < kWaves; ++wave) x = combine(x, of_wave[wave]);
  __syncthreads();
  return x;
}

KVFUSE_DEVICE float sum_block(float x) {
  return reduce_block(x, [](float a, float b) { return a + b; });
}

KVFUSE_DEVICE FeedSlot resolve(const Feed& feed) { return feed.slot ? *feed.slot : feed.fixed; }

// Returns whether there was a fault.
KVFUSE_DEVICE bool report(const Verdict& verdict, const Fault& fault) {
  if (fault.kind == FaultKind::kNone) return false;
  if (atomicExch(verdict.failed, 1) == 0) *verdict.fault = fault;
  return true;
}

}  // namespace kvfuse

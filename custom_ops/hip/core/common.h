// Loads, stores and reductions that all kernels share. Arithmetic is always in float.
#pragma once

#include "hip/core/block.h"

namespace kvfuse {

using Index = long long;

struct None {};  // stands for the type of an omitted input
template <class T>
constexpr bool kPresent = true;
template <>
constexpr bool kPresent<None> = false;

template <class A, class B>
constexpr bool kSame = false;
template <class T>
constexpr bool kSame<T, T> = true;

constexpr int kWaves = kThreads / kWave;

template <class T>
constexpr T least(T a, T b) {
  return a < b ? a : b;
}
template <class T>
constexpr T most(T a, T b) {
  return a > b ? a : b;
}

constexpr float kLog2E = 1.44269504f;
KVFUSE_DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }

KVFUSE_DEVICE float sigmoid(float x) { return reciprocal(1 + power_of_two(-kLog2E * x)); }

KVFUSE_DEVICE Index global_thread() { return Index(own_block().x) * kThreads + own_thread(); }

KVFUSE_DEVICE int own_lane() { return threadIdx.x % kWave; }
KVFUSE_DEVICE int own_wave() { return uniform(threadIdx.x / kWave); }

KVFUSE_DEVICE float widen(float x) { return x; }
KVFUSE_DEVICE float widen(BFloat x) { return __uint_as_float(unsigned(x.bits) << 16); }

KVFUSE_DEVICE void narrow(float x, float& to) { to = x; }
KVFUSE_DEVICE void narrow(float x, Half& to) { to = to_half(x); }
KVFUSE_DEVICE void narrow(float x, BFloat& to) {
  const unsigned bits = __float_as_uint(x);
  to.bits =
      static_cast<unsigned short>(x == x ? (bits + 0x7fff + ((bits >> 16) & 1)) >> 16 : 0x7fc0);
}

// Both round to even and saturate. The rounding is that of an addition to a large number.
KVFUSE_DEVICE void narrow(float x, Fp8& to) {
  constexpr float kLargest = 448, kSmallestNormal = 0x1p-6f, kSubnormalStepIsOne = 0x1p14f;
  const float size = least(fabsf(x), kLargest);
  const unsigned bits = __float_as_uint(size);
  const unsigned code = size < kSmallestNormal
                            ? __float_as_uint(size + kSubnormalStepIsOne) & 0xf
                            : ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
  to.bits = static_cast<unsigned char>(x == x ? code | (__float_as_uint(x) >> 24 & 0x80) : 0x7f);
}

KVFUSE_DEVICE void narrow(float x, Int8& to) {
  const float clamped = x == x ? most(least(x, 127.0f), -128.0f) : 0;
  to.bits = static_cast<unsigned char>(__float_as_uint(clamped + 0x1.8p23f));
}

// Where a chip has an instruction for it, its own function is chosen over this template.
template <class T>
KVFUSE_DEVICE unsigned to_pair(T, float first, float second) {
  T low, high;
  narrow(first, low), narrow(second, high);
  return low.bits | unsigned(high.bits) << 16;
}

// The two codes as a pair of halves, exactly.
KVFUSE_DEVICE unsigned to_halves(Int8, unsigned short codes) {
  // In the low bits of the half 1024, code + 128 is the half 1152 + code.
  return multiply_add_halves(pick_bytes<0, 4, 1, 4>(codes ^ 0x8080, 0x64), 0x3c003c00, 0xe480e480);
}

// A template, as `to_pair` is. Not gfx942's own conversion, which reads another format.
template <int = 0>
KVFUSE_DEVICE unsigned to_halves(Fp8, unsigned short codes) {
  const unsigned high = pick_bytes<4, 0, 4, 1>(codes, 0);
  const unsigned sizes = high >> 1 & 0x3f803f80;
  // Only NaN's code carries into the exponent's highest bit, which makes the half a NaN too.
  const unsigned nans = (sizes + 0x00800080) & 0x40004000;
  const unsigned divided_by_256 = (high & 0x80008000) | sizes | nans;
  return multiply_add_halves(divided_by_256, 0x5c005c00, 0x80008000);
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

template <>
struct Chunk<None> {
  KVFUSE_DEVICE float operator[](int) const { return 0; }
};

// Leaves `to` as it is if there is no such input.
template <class T>
KVFUSE_DEVICE void load_chunk(float (&to)[kChunk], const void* array, Index index) {
  if constexpr (kPresent<T>) {
    const auto chunk = Chunk<T>::at(array, index);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) to[i] = chunk[i];
  }
}

// kCount words that move in as few accesses as can be.
template <int kCount>
struct alignas(least(4 * kCount, 16)) Packed {
  unsigned words[kCount];
};

template <class T, int kCount>
KVFUSE_DEVICE Packed<kCount * sizeof(T) / 4> pack(const float (&x)[kCount]) {
  Packed<kCount * sizeof(T) / 4> packed{};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (sizeof(T) == 4) {
      packed.words[i] = __float_as_uint(x[i]);
    } else if constexpr (sizeof(T) == 2) {
      if (i % 2) packed.words[i / 2] = to_pair(T{}, x[i - 1], x[i]);
    } else {
      T element;
      narrow(x[i], element);
      packed.words[i / 4] |= unsigned(element.bits) << (i % 4 * 8);
    }
  }
  return packed;
}

// `first` is a multiple of kCount.
template <class T, int kCount>
KVFUSE_DEVICE void store_run(void* array, Index first, const float (&x)[kCount]) {
  if constexpr (kCount * sizeof(T) < 4) {
    struct alignas(kCount * sizeof(T)) Stored {
      T at[kCount];
    } stored;
#pragma unroll
    for (int i = 0; i < kCount; ++i) narrow(x[i], stored.at[i]);
    *reinterpret_cast<Stored*>(static_cast<T*>(array) + first) = stored;
  } else {
    *reinterpret_cast<Packed<kCount * sizeof(T) / 4>*>(static_cast<T*>(array) + first) = pack<T>(x);
  }
}

// The same, the other way. An omitted input gives zeros.
template <class T, int kCount>
KVFUSE_DEVICE void load_run(const void* array, Index first, float (&x)[kCount]) {
  if constexpr (kCount == 1 || !kPresent<T>) {
#pragma unroll
    for (float& each : x) each = load<T>(array, first);
  } else {
    constexpr int kAtOnce = least<int>(kCount, sizeof(Words) / sizeof(T));
    struct alignas(kAtOnce * sizeof(T)) Stored {
      T at[kAtOnce];
    };
    const auto* from = reinterpret_cast<const Stored*>(static_cast<const T*>(array) + first);
#pragma unroll
    for (int n = 0; n < kCount / kAtOnce; ++n) {
      const Stored stored = load_global(from + n);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) x[n * kAtOnce + i] = widen(stored.at[i]);
    }
  }
}

// The sum over each aligned group of kLanes lanes, in all of them.
template <int kLanes = kWave>
KVFUSE_DEVICE float sum_lanes(float x) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) x += exchange(x, distance);
  return x;
}

template <int kLanes>
KVFUSE_DEVICE float most_in_lanes(float x) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) x = most(x, exchange(x, distance));
  return x;
}

// A template, as `to_pair` is.
template <int = 0>
KVFUSE_DEVICE unsigned most_in_wave(unsigned x) {
#pragma unroll
  for (int distance = kWave / 2; distance > 0; distance /= 2)
    x = most(x, __float_as_uint(exchange(__uint_as_float(x), distance)));
  return x;
}

// The sums over the wave of kCount values: lane l gets that of value l / (kWave / kCount). Each
// exchange halves what a lane still holds.
template <int kCount, int kLanes = kWave>
KVFUSE_DEVICE float scatter_sums(const float (&x)[kCount]) {
  if constexpr (kCount == 1) {
    return sum_lanes<kLanes>(x[0]);
  } else {
    const bool is_upper = own_lane() & kLanes / 2;
    float kept[kCount / 2];
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const float lower = x[i], upper = x[i + kCount / 2];
      kept[i] = (is_upper ? upper : lower) + exchange(is_upper ? lower : upper, kLanes / 2);
    }
    return scatter_sums<kCount / 2, kLanes / 2>(kept);
  }
}

// Combines a value over the block, in every thread.
template <int kBlockThreads = kThreads, class Combine>
KVFUSE_DEVICE float reduce_block(float x, Combine combine) {
  constexpr int kWaves = kBlockThreads / kWave;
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

template <int kBlockThreads = kThreads>
KVFUSE_DEVICE float sum_block(float x) {
  return reduce_block<kBlockThreads>(x, [](float a, float b) { return a + b; });
}

KVFUSE_DEVICE float most_in_block(float x) {
  return reduce_block(x, [](float a, float b) { return most(a, b); });
}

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

// Calls `visit` with the number of each set bit, the lowest first.
template <class Visit>
KVFUSE_DEVICE void each_bit(unsigned bits, Visit visit) {
#pragma unroll 1
  for (; bits; bits &= bits - 1) visit(int(__ffs(bits)) - 1);
}

// A kernel that starts while several others run piles up on the few multiprocessors with room. This
// lets the next one start only when the one before has left.
KVFUSE_DEVICE void await_inputs_then_start_next() { await_inputs(), start_next_kernel(); }

// Ends a kernel that has not called `start_next_kernel`, so that no later one has started. Those
// may then read its results with `load_settled` before their `await_inputs`. The monokernel cannot
// take such a kernel.
KVFUSE_DEVICE void settle() { fence(); }

// The same address in all of a wave's lanes.
template <class T>
KVFUSE_DEVICE T load_settled(const T* from) {
  struct Bits {
    unsigned long long at[sizeof(T) / 8];
  } bits;
#pragma unroll
  for (unsigned i = 0; i < sizeof(T) / 8; ++i)
    bits.at[i] = load_guess(reinterpret_cast<const unsigned long long*>(from) + i);
  return __builtin_bit_cast(T, bits);
}

KVFUSE_DEVICE FeedSlot resolve(const Feed& feed) { return feed.slot ? *feed.slot : feed.fixed; }

}  // namespace kvfuse

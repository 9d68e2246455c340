// What the dense loops do with vectors, beyond simd.h. Part of simd_loops.cpp.
#pragma once

#include "cpu/simd.h"

namespace kvfuse::cpu {
namespace {

inline Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
inline Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffff); }

// `pick` gives each lane the one that its index names. `pair_products` takes each lane as two
// 16-bit integers, and adds their two products.
#if defined(__AVX512F__)
inline Ints extend_unsigned(const void* bytes) {
  return (Ints)_mm512_maskz_cvtepu8_epi32(0xffff, read<__m128i>(bytes));
}
inline Floats pick(Floats x, Ints lanes) {
  return _mm512_maskz_permutexvar_ps(0xffff, (__m512i)lanes, x);
}
inline Ints pair_products(Ints a, Ints b) {
  return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}
#elif defined(__AVX2__)
inline Ints extend_unsigned(const void* bytes) {
  return (Ints)_mm256_cvtepu8_epi32(_mm_loadu_si64(bytes));
}
inline Floats pick(Floats x, Ints lanes) { return _mm256_permutevar8x32_ps(x, (__m256i)lanes); }
inline Ints pair_products(Ints a, Ints b) {
  return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}
#else
inline Ints extend_unsigned(const void* bytes) { return extend_to_ints(bytes) & 255; }
inline Floats pick(Floats x, Ints lanes) {
  return Floats{x[lanes[0]], x[lanes[1]], x[lanes[2]], x[lanes[3]]};
}
inline Ints pair_products(Ints a, Ints b) {
  const auto low = [](Ints x) { return (Ints)((Words)x << 16) >> 16; };
  return low(a) * low(b) + (a >> 16) * (b >> 16);
}
#endif

inline Ints add_pair_products(Ints sums, Ints a, Ints b) {
#ifdef __AVX512VNNI__
  return (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#else
  return sums + pair_products(a, b);
#endif
}

// As `load_once` does for floats.
inline Words read_once(const void* from) {
  Words words = read<Words>(from);
#ifdef __AVX2__
  asm("" : "+v"(words));
#endif
  return words;
}

// Two floats, again and again.
inline Floats spread_pair(const void* from) {
  typedef uint64_t Pairs __attribute__((vector_size(sizeof(Floats))));
  return (Floats)(Pairs{} + read<uint64_t>(from));
}

template <int kOdd, int kGrain>
constexpr int alternate_grains(int lane) {
  return (lane / kGrain * 2 + kOdd) * kGrain + lane % kGrain;
}

// Of all the grains of kGrain lanes, vector v gets every kCount-th, from the v-th on. That
// transposes a square.
template <int kGrain = 1, int kCount>
inline void deinterleave(Floats (&vectors)[kCount]) {
#pragma GCC unroll 4
  for (int round = 1; round < kCount; round *= 2) {
    Floats next[kCount];
    for (int v = 0; v < kCount / 2; ++v) {
      const Floats a = vectors[2 * v], b = vectors[2 * v + 1];
      next[v] = shuffle<alternate_grains<0, kGrain>>(a, b, kEachLane);
      next[v + kCount / 2] = shuffle<alternate_grains<1, kGrain>>(a, b, kEachLane);
    }
    for (int v = 0; v < kCount; ++v) vectors[v] = next[v];
  }
}

// Rounds each lane's numbers to multiples of a scale, which it returns. `limit` is below 2^22.
// The scale of a lane that is not all finite is not finite either.
template <int kCount>
inline Floats round_to_integers(const Floats (&vectors)[kCount], float limit, Ints* to) {
  Ints largest = {};
  for (const Floats& vector : vectors) {
    const Ints size = (Ints)magnitude(vector);
    largest = size > largest ? size : largest;
  }
  const Floats range = larger(splat(1e-31f), (Floats)largest), factor = limit / range;
  for (int v = 0; v < kCount; ++v) {
    const Words bits = (Words)(vectors[v] * factor + kRounder);
    to[v] = (Ints)(bits & 0x7fffff) - 0x400000;
  }
  return largest == 0 ? Floats{} : range / limit;  // a tiny scale would slow every product
}

inline Ints paired(Ints low, Ints high) {
  return (Ints)(((Words)low & 0xffff) | (Words)high << 16);
}

}  // namespace
}  // namespace kvfuse::cpu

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

template <int kOdd>
constexpr int alternate_lanes(int lane) {
  return 2 * lane + kOdd;
}

// Vector v gets every kCount-th of all the numbers, from the v-th on. Of kLanes, that transposes.
template <int kCount>
inline void deinterleave(Floats (&vectors)[kCount]) {
#pragma GCC unroll 4
  for (int round = 1; round < kCount; round *= 2) {
    Floats next[kCount];
    for (int v = 0; v < kCount / 2; ++v) {
      const Floats a = vectors[2 * v], b = vectors[2 * v + 1];
      next[v] = shuffle<alternate_lanes<0>>(a, b, kEachLane);
      next[v + kCount / 2] = shuffle<alternate_lanes<1>>(a, b, kEachLane);
    }
    for (int v = 0; v < kCount; ++v) vectors[v] = next[v];
  }
}

// Rounds each lane's numbers to multiples of a scale, which it returns, and leaves kRounder plus
// those integers. The scale of a lane that is not all finite is not finite either.
inline Floats round_to_integers(Floats* vectors, int count, float largest_integer) {
  Ints largest = (Ints)splat(1e-30f);
  for (int v = 0; v < count; ++v) {
    const Ints size = (Ints)magnitude(vectors[v]);
    largest = size > largest ? size : largest;
  }
  const Floats factor = largest_integer / (Floats)largest;
  for (int v = 0; v < count; ++v) vectors[v] = vectors[v] * factor + kRounder;
  return (Floats)largest / largest_integer;
}

}  // namespace
}  // namespace kvfuse::cpu

// Vectors of floats, as wide as the instruction set that this translation unit is compiled for.
// All of it has internal linkage: the linker must not hand an AVX-512 copy to portable code.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "shared/tensor.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace kvfuse::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef uint16_t ShortPairs __attribute__((vector_size(4 * kLanes)));
typedef int8_t Bytes __attribute__((vector_size(kLanes)));
typedef int8_t BytePairs __attribute__((vector_size(2 * kLanes)));

constexpr float kRounder = 12582912.f;  // 1.5 * 2^23: adding it leaves an integer in the low bits

enum class Half : uint16_t {};
enum class BFloat : uint16_t {};
enum class Float8 : uint8_t {};

template <class Function>
inline void with_float_type(DType type, Function function) {
  if (type == DType::kHalf) return function(Half{});
  if (type == DType::kBFloat) return function(BFloat{});
  function(float{});
}

template <class Vector>
inline Vector read(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
inline void write(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

inline Floats splat(float x) { return x - Floats{}; }
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }
inline Words widen(const void* from) {
#if defined(__AVX512F__)  // GCC would convert by halves
  return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, read<__m256i>(from));
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32(read<__m128i>(from));
#else
  return __builtin_convertvector(read<Shorts>(from), Words);
#endif
}
inline void narrow(void* to, Words x) { write(to, __builtin_convertvector(x, Shorts)); }

inline Floats load(const float* from) { return read<Floats>(from); }
inline void store(float* to, Floats x) { write(to, x); }

// For a vector that several products use: the compiler would read it again for each.
inline Floats load_once(const float* from) {
  Floats x = load(from);
#ifdef __AVX2__
  asm("" : "+v"(x));
#endif
  return x;
}

inline Floats load(const BFloat* from) { return (Floats)(widen(from) << 16); }
inline void store(BFloat* to, Floats x) {
  const Words bits = (Words)x;
  narrow(to, x == x ? (bits + 0x7fff + ((bits >> 16) & 1)) >> 16 : Words{} + 0x7fc0);
}

#if defined(__AVX512F__)
inline Floats load(const Half* from) { return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from)); }
inline void store(Half* to, Floats x) {
  write(to, _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__AVX2__)
inline Floats load(const Half* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
inline void store(Half* to, Floats x) { write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
#else
inline Floats load(const Half* from) {
  const Words bits = widen(from), magnitude = bits & 0x7fff;
  const Words subnormal = (Words)(__builtin_convertvector((Ints)magnitude, Floats) * 0x1p-24f);
  const Words normal = (magnitude << 13) + (112u << 23), special = (magnitude << 13) | 0x7f800000;
  const Words result = magnitude < 0x400 ? subnormal : magnitude < 0x7c00 ? normal : special;
  return (Floats)(result | (bits & 0x8000) << 16);
}
inline void store(Half* to, Floats x) {
  const Words bits = (Words)x, magnitude = bits & 0x7fffffff;
  // Adding 0.5 rounds to a multiple of 2^-24, the spacing of subnormal halves.
  const Words subnormal = (Words)((Floats)magnitude + 0.5f) - (126u << 23);
  const Words normal = (magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  const Words special = magnitude > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words result = magnitude < (113u << 23)   ? subnormal
                       : magnitude < (143u << 23) ? normal
                                                  : special;
  narrow(to, result | ((bits >> 16) & 0x8000));
}
#endif

#if defined(__AVX512F__)
inline Ints extend_to_ints(const void* bytes) {
  return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, read<__m128i>(bytes));
}
inline Shorts extend_to_shorts(const void* bytes) {
  return (Shorts)_mm256_cvtepi8_epi16(read<__m128i>(bytes));
}
inline ShortPairs extend_to_short_pairs(const void* bytes) {
  return (ShortPairs)_mm512_cvtepi8_epi16(read<__m256i>(bytes));
}
#elif defined(__AVX2__)
inline Ints extend_to_ints(const void* bytes) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadu_si64(bytes));
}
inline Shorts extend_to_shorts(const void* bytes) {
  return (Shorts)_mm_cvtepi8_epi16(_mm_loadu_si64(bytes));
}
inline ShortPairs extend_to_short_pairs(const void* bytes) {
  return (ShortPairs)_mm256_cvtepi8_epi16(read<__m128i>(bytes));
}
#else
inline Ints extend_to_ints(const void* bytes) {
  return __builtin_convertvector(read<Bytes>(bytes), Ints);
}
inline Shorts extend_to_shorts(const void* bytes) {
  return __builtin_convertvector(read<Bytes>(bytes), Shorts);
}
inline ShortPairs extend_to_short_pairs(const void* bytes) {
  return __builtin_convertvector(read<BytePairs>(bytes), ShortPairs);
}
#endif

inline Floats load(const int8_t* from) {
  return __builtin_convertvector(extend_to_ints(from), Floats);
}
inline void store(int8_t* to, Floats x) {
  const Floats clamped = x > 127.f ? splat(127) : x < -128.f ? splat(-128) : x == x ? x : Floats{};
  write(to, __builtin_convertvector((Ints)(clamped + kRounder), Bytes));
}

// The value over 256: shifted by 7, the code is such a half, but for a second sign in bit 14. The
// addition flips that bit only for a NaN, which the xor thus gives the exponent 31.
template <class Vector>
inline Vector float8_as_halves(Vector sign_extended) {
  const Vector shifted = sign_extended << 7;
  return shifted ^ ((shifted + 0x80) & 0x4000);
}
inline Floats load(const Float8* from) {
  const Shorts halves = float8_as_halves(extend_to_shorts(from));
  return load(reinterpret_cast<const Half*>(&halves));
}
inline void store(Float8* to, Floats x) {
  const Words bits = (Words)x;
  const Floats magnitude = (Floats)(bits & 0x7fffffff);
  // Adding 2^14 rounds to a multiple of 2^-9, the spacing of the subnormals.
  const Words subnormal = (Words)(magnitude + 0x1p14f);
  const Words normal = ((Words)magnitude - (120u << 23) + 0x7ffff + ((bits >> 20) & 1)) >> 20;
  const Words special = x == x ? Words{} + 0x7e : Words{} + 0x7f;
  const Words code = magnitude < 0x1p-6f ? subnormal : magnitude < 448.f ? normal : special;
  write(to, __builtin_convertvector((Ints)(code | ((bits >> 24) & 0x80)), Bytes));
}

// Loads consecutive vectors. Two of fp8 share their integer steps.
template <class T, int kCount>
inline void load_each(const T* from, Floats (&to)[kCount]) {
  if constexpr (std::is_same_v<T, Float8> && kCount % 2 == 0) {
    for (int v = 0; v < kCount; v += 2) {
      const ShortPairs halves = float8_as_halves(extend_to_short_pairs(from + v * kLanes));
      to[v] = load(reinterpret_cast<const Half*>(&halves));
      to[v + 1] = load(reinterpret_cast<const Half*>(&halves) + kLanes);
    }
  } else {
    for (int v = 0; v < kCount; ++v) to[v] = load(from + v * kLanes);
  }
}

// e^x for x <= 0, to about two units in the last place. Below -87 it is exactly 0.
inline Floats exp_nonpositive(Floats x) {
  const Floats shifted = x * 1.44269504f + (kRounder + 127), whole = shifted - (kRounder + 127);
  const Floats r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  // The polynomial with the least relative error on this range of r.
  Floats series = splat(0.00829031483f);
  for (float term : {0.0418979307f, 0.166676362f, 0.499991495f, 0.999999707f, 1.f})
    series = series * r + term;
  return x < -87.f ? Floats{} : series * (Floats)((Words)shifted << 23);
}

inline Floats soft_cap(Floats x, float cap) {
  const Floats e = exp_nonpositive(larger(x, -x) * (-2 / cap)), magnitude = cap * (1 - e) / (1 + e);
  return x < 0 ? -magnitude : magnitude;
}

constexpr std::make_integer_sequence<int, kLanes> kEachLane;

template <int... kLane>
inline Ints lane_numbers(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}

// Lane i of the result is lane kSource(i) of a and b laid end to end.
template <int (*kSource)(int), int... kLane>
inline Floats shuffle(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kSource(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{kSource(kLane)...});
#endif
}

// x86 shuffles quickly inside each quad of lanes, or whole quads; so these two keep to that.
template <int kOdd>
constexpr int alternate_in_quads(int lane) {
  return lane / 4 * 4 + lane % 2 * 2 + kOdd + (lane & 2 ? kLanes : 0);
}
template <int kOdd>
constexpr int alternate_quads(int lane) {
  return (lane / 4 * 2 + kOdd) * 4 + lane % 4;
}

// Lane i of the result is the sum of the lanes of vectors[i].
template <int kCount = kLanes>
inline Floats sum_each(const Floats* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    const Floats a = sum_each<kCount / 2>(vectors), b = sum_each<kCount / 2>(vectors + kCount / 2);
    constexpr auto kEven = kCount <= 4 ? alternate_in_quads<0> : alternate_quads<0>;
    constexpr auto kOdd = kCount <= 4 ? alternate_in_quads<1> : alternate_quads<1>;
    return shuffle<kEven>(a, b, kEachLane) + shuffle<kOdd>(a, b, kEachLane);
  }
}

template <int kDistance>
constexpr int partner(int lane) {
  return lane ^ kDistance;
}

template <int kDistance = kLanes / 2, class Combine>
inline float across_lanes(Floats x, Combine combine) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else {
    const Floats others = shuffle<partner<kDistance>>(x, x, kEachLane);
    return across_lanes<kDistance / 2>(combine(x, others), combine);
  }
}

inline float sum_of_lanes(Floats x) {
  return across_lanes(x, [](Floats a, Floats b) { return a + b; });
}

}  // namespace
}  // namespace kvfuse::cpu

// What the codes of quantised weights stand for, before their scale. `number` gives one in float.
// Where kPairsOf<T> holds, `pair` gives two of a chunk's as T, exactly and with fewer instructions:
// those at order(2 * i) and order(2 * i + 1).
#pragma once

#include "hip/core/common.h"

namespace kvfuse {

// The middle code; codes, packed as the weights are; or float32 numbers.
enum class ZeroPoints { kNone, kMiddle, kCodes, kNumbers };

constexpr unsigned kMinusZeros = 0x80008000;  // adding them changes nothing

constexpr unsigned twice(unsigned bits) { return bits * 0x10001u; }

template <class T>
constexpr bool kHasPairs = kSame<T, Half> || (kSame<T, BFloat> && kHasBFloatPairs);

template <class T>
KVFUSE_DEVICE unsigned multiply_add_pairs(T, unsigned pair, unsigned factors, unsigned terms) {
  static_assert(kSame<T, Half>, "a chip that has other pairs has its own function");
  return multiply_add_halves(pair, factors, terms);
}

// One mask takes two 4-bit codes from a word, 16 bits apart.
constexpr int order_of_codes(int bits, int i) { return bits == 4 ? i / 2 + i % 2 * 4 : i; }

// The code less its zero point, which is a code or a float's bits.
template <int kCodeBits, ZeroPoints kZeroPoints>
struct IntegerCodes {
  static constexpr int kBits = kCodeBits;
  static constexpr ZeroPoints kZeros = kZeroPoints;
  template <class T>
  static constexpr bool kPairsOf =
      kHasPairs<T> && kZeros != ZeroPoints::kNumbers && (kSame<T, Half> || kBits == 4);

  static KVFUSE_DEVICE float number(const unsigned* words, int i, unsigned zero_point) {
    // A small integer in the low bits of 2^23 converts without the slow conversion unit.
    constexpr unsigned kTwoTo23 = 0x4b000000;
    const unsigned code = (words[i * kBits / 32] >> (i * kBits % 32)) & ((1u << kBits) - 1);
    if constexpr (kZeros == ZeroPoints::kNumbers) return float(code) - __uint_as_float(zero_point);
    return __uint_as_float(kTwoTo23 | code) - __uint_as_float(kTwoTo23 | zero_point);
  }

  // In the low bits of the half 1024, or of the bfloat 128, a code adds to it.
  template <class T>
  static KVFUSE_DEVICE unsigned pair(const unsigned* words, int i, unsigned zero_point) {
    constexpr unsigned kOnes = twice(kSame<T, Half> ? 0x3c00 : 0x3f80);
    constexpr unsigned kBases = twice(kSame<T, Half> ? 0x6400 : 0x4300);
    const unsigned zeros = twice(zero_point), minus_bases = kMinusZeros | kBases | zeros;
    if constexpr (kBits == 8) {
      const unsigned word = words[i / 2];
      return multiply_add_halves(
          i % 2 ? pick_bytes<2, 5, 3, 5>(word, kBases) : pick_bytes<0, 5, 1, 5>(word, kBases),
          kOnes, minus_bases);
    } else if (kSame<T, Half> && i % 2) {  // a half has room for the next code up: one shift less
      constexpr unsigned kSixteenths = twice(0x2c00), k64s = twice(0x5400);
      return multiply_add_halves(mask_and_set(words[0] >> 4 * (i - 1), twice(0xf0), kBases),
                                 kSixteenths, kMinusZeros | k64s | zeros << 4);
    } else {
      return multiply_add_pairs(T{}, mask_and_set(words[0] >> 4 * i, twice(0xf), kBases), kOnes,
                                minus_bases);
    }
  }
};

// OCP's E4M3FN.
struct Fp8Codes {
  static constexpr int kBits = 8;
  static constexpr ZeroPoints kZeros = ZeroPoints::kNone;
  template <class T>
  static constexpr bool kPairsOf = kSame<T, Half>;

  static KVFUSE_DEVICE float number(const unsigned* words, int i, unsigned) {
    return widen(Half{static_cast<unsigned short>(pair<Half>(words, i / 2, 0) >> i % 2 * 16)});
  }

  template <class T>
  static KVFUSE_DEVICE unsigned pair(const unsigned* words, int i, unsigned) {
    return to_halves(Fp8{}, static_cast<unsigned short>(words[i / 2] >> i % 2 * 16));
  }
};

// OCP's E2M1.
struct Fp4Codes {
  static constexpr int kBits = 4;
  static constexpr ZeroPoints kZeros = ZeroPoints::kNone;
  template <class T>
  static constexpr bool kPairsOf = kHasPairs<T>;

  static KVFUSE_DEVICE float number(const unsigned* words, int i, unsigned) {
    const unsigned both = pair<Half>(words + i / kChunk, i % 4, 0);
    return widen(Half{static_cast<unsigned short>(both >> i % kChunk / 4 * 16)});
  }

  // With its exponent at the low end of T's, a code is its number over a power of two.
  template <class T>
  static KVFUSE_DEVICE unsigned pair(const unsigned* words, int i, unsigned) {
    constexpr int kDown = kSame<T, Half> ? 3 : 6;
    constexpr unsigned kPowers = twice(kSame<T, Half> ? 0x7400 : 0x7e80);
    const unsigned high = words[0] << 4 * (3 - i);
    const int up = 4 * (3 - i) - kDown;
    const unsigned sizes = up < 0 ? words[0] >> -up : words[0] << up;
    const unsigned small = mask_and_set(sizes, twice(0x7000 >> kDown), high & kMinusZeros);
    return multiply_add_pairs(T{}, small, kPowers, kMinusZeros);
  }
};

// MXFP4's scale, OCP's E8M0.
struct PowerOfTwo {
  unsigned char bits;
};

KVFUSE_DEVICE float widen(PowerOfTwo x) {
  const bool is_normal = x.bits != 0 && x.bits != 255;  // else 2^-127, or NaN
  return __uint_as_float(unsigned(x.bits) << 23 | (is_normal ? 0 : 1 << 22));
}

}  // namespace kvfuse

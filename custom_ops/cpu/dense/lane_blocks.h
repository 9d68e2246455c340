// The scale and zero point of each lane of a vector of codes. Part of simd_loops.cpp.
#pragma once

#include "cpu/dense/unpack.h"

namespace kvfuse::cpu {
namespace {

// Each reads up to a vector's bytes from the first lane's entry on.
class LaneBlocks {
 public:
  explicit LaneBlocks(int block_bytes)
      : blocks_(lane_numbers(kEachLane) * 4 / block_bytes), as_half_(blocks_ * 0x202 + 0x100) {}

  Floats floats(const uint8_t* from) const { return pick(read<Floats>(from), blocks_); }

#if defined(__AVX512F__)
  Floats bfloats(const uint8_t* from) const {
    const __m512i all = _mm512_maskz_broadcast_i32x4(0xffff, read<__m128i>(from));
    return (Floats)_mm512_shuffle_epi8(all, (__m512i)as_bfloat_);
  }
  Floats halves(const uint8_t* from) const {
    const __m256i all = _mm256_broadcastsi128_si256(read<__m128i>(from));
    return _mm512_maskz_cvtph_ps(0xffff, _mm256_shuffle_epi8(all, (__m256i)as_halves_));
  }
#elif defined(__AVX2__)
  Floats bfloats(const uint8_t* from) const {
    const __m256i all = _mm256_broadcastsi128_si256(read<__m128i>(from));
    return (Floats)_mm256_shuffle_epi8(all, (__m256i)as_bfloat_);
  }
  Floats halves(const uint8_t* from) const {
    return _mm256_cvtph_ps(_mm_shuffle_epi8(read<__m128i>(from), (__m128i)as_halves_));
  }
#else
  Floats bfloats(const uint8_t* from) const { return pick(load_as<BFloat>(from), blocks_); }
  Floats halves(const uint8_t* from) const { return pick(load_as<Half>(from), blocks_); }
#endif

  // The lanes' codes lie within 32 bits, from bit `skipped` on.
  template <int kBits>
  Floats codes(const uint8_t* from, int skipped) const {
    const Ints shifted = (Ints{} + read<int32_t>(from)) >> (blocks_ * kBits + skipped);
    if (kLanes == 1 << kBits) return pick(to_floats(lane_numbers(kEachLane)), shifted);
    return to_floats(shifted & ((1 << kBits) - 1));
  }

 private:
  const Ints blocks_;
  // Byte shuffles, in which 0x80 gives a zero.
  const Ints as_half_, as_bfloat_ = as_half_ << 16 | 0x8080;
  const Shorts as_halves_ = __builtin_convertvector(as_half_, Shorts);
};

}  // namespace
}  // namespace kvfuse::cpu

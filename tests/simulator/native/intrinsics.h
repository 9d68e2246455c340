// The AMD builtins that the kernels use, with each family's matrix layout.
#pragma once

#define __builtin_amdgcn_exp2f exp2f
#define __builtin_amdgcn_readfirstlane(x) simulator::read(x, 0, -3)

inline unsigned __builtin_amdgcn_perm(unsigned high, unsigned low, unsigned selectors) {
  const unsigned long bytes = static_cast<unsigned long>(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 8 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline unsigned __builtin_amdgcn_permlanex16(unsigned, unsigned x, unsigned low, unsigned high,
                                             bool, bool) {
  const unsigned lane = simulator::lane(), selectors = lane % 16 < 8 ? low : high;
  return simulator::read(x, (~lane & 16) | (selectors >> 4 * (lane % 8) & 15), -1);
}

namespace simulator {

#ifdef __gfx90a__  // whose matrix units read subnormal halves as zero
inline float widen(_Float16 x) { return fabsf(x) < 0x1p-14f ? 0.0f : float(x); }
#else
inline float widen(_Float16 x) { return x; }
#endif
inline float widen(short bfloat) { return __uint_as_float(unsigned(bfloat) << 16); }

// C += A * B^T. Lane l holds a run of row l % 16 of A and of B, and some of column l % 16 of C.
// Where a run is the whole row, the row's lanes must agree.
template <class Operand, class Sums>
__attribute__((noinline, optimize("O3"))) Sums multiply(const Operand& a, const Operand& b,
                                                        Sums c) {
  constexpr int kRun = sizeof a / 2, kSums = sizeof c / 4;
  struct Both {
    Operand a, b;
  } own{a, b};
  const Offer* offers = machine->share(&own, sizeof own, -2);

  static float a_columns[16][16], b_rows[16][16];  // the lane that runs first fills them
  for (unsigned l = 0; lane() == machine->first_lane && l < kLanes; ++l) {
    __builtin_memcpy(&own, offers + l, sizeof own);
    const bool disagrees = kRun == 16 && __builtin_memcmp(offers + l, offers + l % 16, sizeof own);
    for (int i = 0; i < kRun; ++i) {
      const int k = (l / 16 * kRun + i) % 16;
      a_columns[k][l % 16] = disagrees ? __builtin_nanf("") : widen(own.a[i]);
      b_rows[l % 16][k] = widen(own.b[i]);
    }
  }
  const int column = lane() % 16, group = lane() / 16;
  for (int k = 0; k < 16; ++k) {
    for (int i = 0; i < kSums; ++i)
      c[i] += a_columns[k][kRun == 16 ? 2 * i + group : kSums * group + i] * b_rows[column][k];
  }
  return c;
}

}  // namespace simulator

#define SIMULATOR_TILE(a, b, c, ...) simulator::multiply(a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x16f16 SIMULATOR_TILE
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k SIMULATOR_TILE
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 SIMULATOR_TILE
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32 SIMULATOR_TILE
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12 SIMULATOR_TILE
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12 SIMULATOR_TILE

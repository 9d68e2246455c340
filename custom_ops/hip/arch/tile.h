// The one matrix primitive: sums[row][column] += the dot product of `own`'s row and `other`'s row
// `column`, on 16 by 16 tiles that a wave holds together.
//
// Lane (r, g), with r = row_lane() and g = lane_group(), holds of each row r + j * kRowLanes of an
// operand the g-th run of kDepth elements, and of the sums the columns column_of(g, i). The order
// of a dot product's terms is free, so a lane's sums can be its part of the next operand.
#pragma once

#include "hip/core/common.h"

namespace kvfuse {

constexpr int kRowLanes = kTuning.row_lanes;
constexpr int kGroups = kWave / kRowLanes, kDepth = kSide / kGroups;
constexpr int kHeldRows = kSide / kRowLanes;

#ifdef __gfx90a__
constexpr bool kReadsSubnormalsAsZero = true;
#else
constexpr bool kReadsSubnormalsAsZero = false;
#endif

template <class T, int kRows = kSide>
struct Operand {
  Packed<kDepth * sizeof(T) / 4> rows[kRows / kRowLanes];
};

template <int kRows = kSide>
struct Sums {
  float at[kRows / kRowLanes][kDepth];
};

#ifdef KVFUSE_NVIDIA

KVFUSE_DEVICE int row_lane() { return own_lane() / kGroups; }
KVFUSE_DEVICE int lane_group() { return own_lane() % kGroups; }
constexpr int lane_of(int row, int group) { return row * kGroups + group; }
constexpr int column_of(int group, int i) { return 2 * group + i % 2 + i / 2 * 8; }

#if __CUDA_ARCH__ >= 800
#define KVFUSE_MATRIX_UNITS

template <class T>
KVFUSE_DEVICE void multiply_16x8(float& c0, float& c1, float& c2, float& c3, Packed<2> upper,
                                 Packed<2> lower, Packed<2> other) {
#define KVFUSE_MMA(type)                                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                \
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)                                              \
      : "r"(upper.words[0]), "r"(lower.words[0]), "r"(upper.words[1]), "r"(lower.words[1]), \
        "r"(other.words[0]), "r"(other.words[1]))
  if constexpr (kSame<T, Half>) {
    KVFUSE_MMA("f16");
  } else {
    KVFUSE_MMA("bf16");
  }
}

template <class T, int kRows, int kColumns>
KVFUSE_DEVICE void multiply_in_hardware(Sums<kRows>& sums, const Operand<T, kRows>& own,
                                        const Operand<T, kColumns>& other) {
  float* c = sums.at[0];
  if constexpr (kRows == kSide) {
    float* d = sums.at[1];
    multiply_16x8<T>(c[0], c[1], d[0], d[1], own.rows[0], own.rows[1], other.rows[0]);
    if constexpr (kColumns == kSide)
      multiply_16x8<T>(c[2], c[3], d[2], d[3], own.rows[0], own.rows[1], other.rows[1]);
  } else {
    // With 8 rows, the instruction's lower rows hold the later columns: half the registers.
    multiply_16x8<T>(c[0], c[1], c[2], c[3], own.rows[0], {}, other.rows[0]);
    multiply_16x8<T>(c[0], c[1], c[2], c[3], {}, own.rows[0], other.rows[1]);
  }
}
#endif

#else  // AMD. A lane holds sums of one row of the instruction's second operand, so `own` is that.

KVFUSE_DEVICE int row_lane() { return own_lane() % kRowLanes; }
KVFUSE_DEVICE int lane_group() { return own_lane() / kRowLanes; }
constexpr int lane_of(int row, int group) { return group * kRowLanes + row; }

#ifdef __GFX11__
constexpr int column_of(int group, int i) { return 2 * i + group; }
#else
constexpr int column_of(int group, int i) { return kDepth * group + i; }
#endif

#if defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
#define KVFUSE_MATRIX_UNITS
#define KVFUSE_HALF_TILE(...) __builtin_amdgcn_mfma_f32_16x16x16f16(__VA_ARGS__, 0, 0, 0)
#define KVFUSE_BFLOAT_TILE(...) __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(__VA_ARGS__, 0, 0, 0)
#elif defined(__GFX11__)
#define KVFUSE_MATRIX_UNITS
#define KVFUSE_HALF_TILE __builtin_amdgcn_wmma_f32_16x16x16_f16_w32
#define KVFUSE_BFLOAT_TILE __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32
#elif defined(__GFX12__)
#define KVFUSE_MATRIX_UNITS
#define KVFUSE_HALF_TILE __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12
#define KVFUSE_BFLOAT_TILE __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12
#endif

#ifdef __GFX11__
// Here each of a row's two lanes must hold all of it.
KVFUSE_DEVICE Packed<8> as_held(const Packed<4>& run) {
  Packed<8> row;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const unsigned own = run.words[i];
    const unsigned other = __builtin_amdgcn_permlanex16(0, own, 0x76543210, 0xfedcba98, 0, 0);
    row.words[i] = lane_group() ? other : own;
    row.words[4 + i] = lane_group() ? own : other;
  }
  return row;
}
#else
KVFUSE_DEVICE Packed<kDepth / 2> as_held(const Packed<kDepth / 2>& run) { return run; }
#endif

#ifdef KVFUSE_MATRIX_UNITS
template <class T>
KVFUSE_DEVICE void multiply_in_hardware(Sums<>& sums, const Operand<T>& own,
                                        const Operand<T>& other) {
  using Held = decltype(as_held({}));
  typedef _Float16 Halves __attribute__((vector_size(sizeof(Held))));
  typedef short Shorts __attribute__((vector_size(sizeof(Held))));
  typedef float Floats __attribute__((vector_size(sizeof(Sums<>))));
  const Held a = as_held(other.rows[0]), b = as_held(own.rows[0]);
  Floats c = __builtin_bit_cast(Floats, sums);
  if constexpr (kSame<T, Half>) {
    c = KVFUSE_HALF_TILE(__builtin_bit_cast(Halves, a), __builtin_bit_cast(Halves, b), c);
  } else {
    c = KVFUSE_BFLOAT_TILE(__builtin_bit_cast(Shorts, a), __builtin_bit_cast(Shorts, b), c);
  }
  sums = __builtin_bit_cast(Sums<>, c);
}
#endif

#endif

KVFUSE_DEVICE int held_row(int j) { return row_lane() + j * kRowLanes; }

template <class T, int kWords>
KVFUSE_DEVICE void read_run(float (&to)[kDepth], const Packed<kWords>& run, int lane) {
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    const unsigned word = read_lane(run.words[i], lane);
    if constexpr (sizeof(T) == 4) {
      to[i] = __uint_as_float(word);
    } else {
      to[2 * i] = widen(T{static_cast<unsigned short>(word)});
      to[2 * i + 1] = widen(T{static_cast<unsigned short>(word >> 16)});
    }
  }
}

// For float32, which matrix units would round, and for chips that have none.
template <class T, int kRows, int kColumns>
KVFUSE_DEVICE void multiply_in_lanes(Sums<kRows>& sums, const Operand<T, kRows>& own,
                                     const Operand<T, kColumns>& other) {
  constexpr int kOwn = kRows / kRowLanes;
#pragma unroll 1
  for (int group = 0; group < kGroups; ++group) {
    float a[kOwn][kDepth], b[kDepth];
#pragma unroll
    for (int j = 0; j < kOwn; ++j) read_run<T>(a[j], own.rows[j], lane_of(row_lane(), group));
#pragma unroll
    for (int i = 0; i < kDepth * kColumns / kSide; ++i) {
      const int lane = lane_of(column_of(lane_group(), i) % kRowLanes, group);
      read_run<T>(b, other.rows[column_of(0, i) / kRowLanes], lane);
#pragma unroll
      for (int j = 0; j < kOwn; ++j)
#pragma unroll
        for (int k = 0; k < kDepth; ++k) sums.at[j][i] += a[j][k] * b[k];
    }
  }
}

// The operand for one step through a chunk of each of the lane's rows.
template <class T, int kCount>
KVFUSE_DEVICE Operand<T, kCount * kRowLanes> operand_in(const Packed<4> (&chunks)[kCount],
                                                        int step) {
  Operand<T, kCount * kRowLanes> operand;
#pragma unroll
  for (int i = 0; i < kCount * kDepth / 2; ++i)
    operand.rows[i % kCount].words[i / kCount] =
        chunks[i % kCount].words[step * kDepth / 2 + i / kCount];
  return operand;
}

template <class T, int kRows, int kColumns>
KVFUSE_DEVICE void multiply(Sums<kRows>& sums, const Operand<T, kRows>& own,
                            const Operand<T, kColumns>& other) {
#ifdef KVFUSE_MATRIX_UNITS
  constexpr bool kInHardware = sizeof(T) == 2;
#else
  constexpr bool kInHardware = false;
#endif
  if constexpr (kInHardware) {
    multiply_in_hardware(sums, own, other);
  } else {
    multiply_in_lanes(sums, own, other);
  }
}

#if defined(__GFX11__) || defined(__GFX12__)
#define KVFUSE_FEW_REGISTERS
constexpr bool kHasFewRegisters = true;
#else
constexpr bool kHasFewRegisters = false;
#endif

#if defined(KVFUSE_FEW_REGISTERS) && defined(__AMDGCN__)
// Attention needs nearly all of RDNA's 256 registers. Left alone, the compiler puts products off,
// widens gfx11's `own` outside the loop, and spills.
template <class T>
KVFUSE_DEVICE void multiply_now(Sums<>& sums, Operand<T> own, const Operand<T>& other) {
  typedef float Floats __attribute__((vector_size(sizeof(Sums<>))));
#ifdef __GFX11__
#pragma unroll
  for (unsigned& word : own.rows[0].words) asm("" : "+v"(word) : "v"(other.rows[0].words[0]));
#endif
  multiply(sums, own, other);
  Floats made = __builtin_bit_cast(Floats, sums);
  asm volatile("" : "+v"(made));
  sums = __builtin_bit_cast(Sums<>, made);
  __builtin_amdgcn_sched_barrier(0);
}

// These numbers are made here, before any later load starts and takes registers.
template <int kCount>
KVFUSE_DEVICE void finish_here(float* x) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+v"(x[i])::"memory");
  __builtin_amdgcn_sched_barrier(0);
}
#else
#define multiply_now multiply
template <int kCount>
KVFUSE_DEVICE void finish_here(float*) {}
#endif

// Combines a value over the lanes that hold one row, in all of them.
template <class Combine>
KVFUSE_DEVICE float reduce_row(float x, Combine combine) {
#pragma unroll
  for (int group = 1; group < kGroups; group *= 2) x = combine(x, exchange(x, lane_of(0, group)));
  return x;
}

}  // namespace kvfuse

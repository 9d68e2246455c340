// Hopper's matrix instruction: four waves multiply an operand each with tiles in shared memory,
// while they go on with other work.
#pragma once

#include "hip/arch/tile.h"

namespace kvfuse {

// NVRTC 12.8 and 12.9 crash on this.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && __CUDACC_VER_MAJOR__ >= 13
#define KVFUSE_ASYNCHRONOUS

template <class T>
constexpr bool kAsynchronous = sizeof(T) == 2;

// Where the rows of the operand in shared memory lie. Strides are in bytes: to a row's next 8
// elements, and to the next 8 rows. Swizzled rows are lines of 128 bytes, which need only the last.
KVFUSE_DEVICE unsigned long long describe_tiles(const void* first, int to_next_elements,
                                                int to_next_rows, bool is_swizzled) {
  const unsigned low = unsigned(__cvta_generic_to_shared(first)) >> 4 & 0x3fff;
  const unsigned long long high = to_next_rows >> 4 | is_swizzled << 30;
  return high << 32 | low | to_next_elements >> 4 << 16;
}

#define KVFUSE_SUMS(s)                                                                      \
  "+f"(s.at[0][0]), "+f"(s.at[0][1]), "+f"(s.at[1][0]), "+f"(s.at[1][1]), "+f"(s.at[0][2]), \
      "+f"(s.at[0][3]), "+f"(s.at[1][2]), "+f"(s.at[1][3])
#define KVFUSE_SUMS_2(s) KVFUSE_SUMS((s)[0]), KVFUSE_SUMS((s)[1])
#define KVFUSE_SUMS_3(s) KVFUSE_SUMS_2(s), KVFUSE_SUMS((s)[2])
#define KVFUSE_SUMS_4(s) KVFUSE_SUMS_2(s), KVFUSE_SUMS_2(s + 2)
#define KVFUSE_NAMES_1 "%0, %1, %2, %3, %4, %5, %6, %7"
#define KVFUSE_NAMES_2 KVFUSE_NAMES_1 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define KVFUSE_NAMES_3 KVFUSE_NAMES_2 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define KVFUSE_NAMES_4 KVFUSE_NAMES_3 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define KVFUSE_NAMES_5 KVFUSE_NAMES_4 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define KVFUSE_NAMES_6 KVFUSE_NAMES_5 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define KVFUSE_NAMES_7 KVFUSE_NAMES_6 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define KVFUSE_NAMES_8 KVFUSE_NAMES_7 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define KVFUSE_TYPED_TILES(type, columns, names, operands, ...)                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type " {" names \
               "}, " operands ";"                                                               \
               : __VA_ARGS__)
#define KVFUSE_TILES(...)                    \
  if constexpr (kSame<T, Half>) {            \
    KVFUSE_TYPED_TILES("f16", __VA_ARGS__);  \
  } else {                                   \
    KVFUSE_TYPED_TILES("bf16", __VA_ARGS__); \
  }
#define KVFUSE_HELD                                                                \
  "r"(own.rows[0].words[0]), "r"(own.rows[1].words[0]), "r"(own.rows[0].words[1]), \
      "r"(own.rows[1].words[1]), "l"(tiles), "n"(int(kTransposed))

// sums[i] += own * tiles[i], for up to 8 tiles. Only inside `start_together`.
template <int kCount, bool kTransposed = false, class T>
KVFUSE_DEVICE void start_products(Sums<>* sums, const Operand<T>& own, unsigned long long tiles) {
  static_assert(kCount <= 8, "there is no instruction for that many tiles");
  // clang-format off
  if constexpr (kCount == 1) {
    KVFUSE_TILES(16, KVFUSE_NAMES_1, "{%8, %9, %10, %11}, %12, 1, 1, 1, %13",
                 KVFUSE_SUMS(sums[0]) : KVFUSE_HELD)
  } else if constexpr (kCount == 2) {
    KVFUSE_TILES(32, KVFUSE_NAMES_2, "{%16, %17, %18, %19}, %20, 1, 1, 1, %21",
                 KVFUSE_SUMS_2(sums) : KVFUSE_HELD)
  } else if constexpr (kCount == 3) {
    KVFUSE_TILES(48, KVFUSE_NAMES_3, "{%24, %25, %26, %27}, %28, 1, 1, 1, %29",
                 KVFUSE_SUMS_3(sums) : KVFUSE_HELD)
  } else if constexpr (kCount == 4) {
    KVFUSE_TILES(64, KVFUSE_NAMES_4, "{%32, %33, %34, %35}, %36, 1, 1, 1, %37",
                 KVFUSE_SUMS_4(sums) : KVFUSE_HELD)
  } else if constexpr (kCount == 5) {
    KVFUSE_TILES(80, KVFUSE_NAMES_5, "{%40, %41, %42, %43}, %44, 1, 1, 1, %45",
                 KVFUSE_SUMS_4(sums), KVFUSE_SUMS(sums[4]) : KVFUSE_HELD)
  } else if constexpr (kCount == 6) {
    KVFUSE_TILES(96, KVFUSE_NAMES_6, "{%48, %49, %50, %51}, %52, 1, 1, 1, %53",
                 KVFUSE_SUMS_4(sums), KVFUSE_SUMS_2(sums + 4) : KVFUSE_HELD)
  } else if constexpr (kCount == 7) {
    KVFUSE_TILES(112, KVFUSE_NAMES_7, "{%56, %57, %58, %59}, %60, 1, 1, 1, %61",
                 KVFUSE_SUMS_4(sums), KVFUSE_SUMS_3(sums + 4) : KVFUSE_HELD)
  } else if constexpr (kCount == 8) {
    KVFUSE_TILES(128, KVFUSE_NAMES_8, "{%64, %65, %66, %67}, %68, 1, 1, 1, %69",
                 KVFUSE_SUMS_4(sums), KVFUSE_SUMS_4(sums + 4) : KVFUSE_HELD)
  }
  // clang-format on
}

// The same for 4 or 8 tiles, with the four waves' `own` in shared memory too. Unless `kAdds`, the
// sums start at zero.
template <class T, bool kAdds, int kCount>
KVFUSE_DEVICE void start_shared_products(Sums<> (&sums)[kCount], unsigned long long own,
                                         unsigned long long tiles) {
  // clang-format off
  if constexpr (kCount == 4) {
    KVFUSE_TILES(64, KVFUSE_NAMES_4, "%32, %33, %34, 1, 1, 0, 0",
                 KVFUSE_SUMS_4(sums) : "l"(own), "l"(tiles), "n"(int(kAdds)))
  } else {
    static_assert(kCount == 8, "there is no instruction for that many tiles");
    KVFUSE_TILES(128, KVFUSE_NAMES_8, "%64, %65, %66, 1, 1, 0, 0",
                 KVFUSE_SUMS_4(sums), KVFUSE_SUMS_4(sums + 4) : "l"(own), "l"(tiles), "n"(int(kAdds)))
  }
  // clang-format on
}

// Keeps the compiler from touching the registers on the wrong side of a fence.
KVFUSE_DEVICE void pin(Sums<>& sums) { asm volatile("" : KVFUSE_SUMS(sums)::"memory"); }

template <class T>
KVFUSE_DEVICE void pin(Operand<T>& own) {
#pragma unroll
  for (auto& row : own.rows)
#pragma unroll
    for (unsigned& word : row.words) asm volatile("" : "+r"(word));
}

template <class Registers, int kCount>
KVFUSE_DEVICE void pin(Registers (&several)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pin(several[i]);
}

// The products that `start` begins become a batch. Batches end in the order of their starts.
template <class AllSums, class Start>
KVFUSE_DEVICE void start_together(AllSums& sums, Start start) {
  pin(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  start();
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Until only the kLatest batches may still run, none of which writes `sums`.
template <int kLatest, class AllSums>
KVFUSE_DEVICE void await_products(AllSums& sums) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLatest) : "memory");
  pin(sums);
}

// The products that `start` begins are made while `meanwhile` runs.
template <class AllSums, class Start, class Work>
KVFUSE_DEVICE void multiply_while(AllSums& sums, Start start, Work meanwhile) {
  start_together(sums, start);
  meanwhile();
  await_products<0>(sums);
}

// Between a thread's writes to tiles and the barrier before their products.
KVFUSE_DEVICE void publish_tiles() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

#else

template <class T>
constexpr bool kAsynchronous = false;

KVFUSE_DEVICE void publish_tiles() {}

#endif

// Four waves together hand registers over to others of their block, and keep kCount each.
template <int kCount>
KVFUSE_DEVICE void give_registers() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
#endif
}

template <int kCount>
KVFUSE_DEVICE void take_registers() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
#endif
}

}  // namespace kvfuse

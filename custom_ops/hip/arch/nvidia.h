// NVIDIA's instructions, under the names that kernels use.
// A pair is two 16-bit numbers in a word, the first in its low half.
#pragma once

#include "hip/arch/target.h"

#ifdef KVFUSE_NVIDIA
namespace kvfuse {

#define KVFUSE_INLINED

KVFUSE_DEVICE float exchange(float x, int lane_mask) { return __shfl_xor_sync(~0u, x, lane_mask); }

// Of the aligned group of kLanes that the caller is in.
template <int kLanes = kWave>
KVFUSE_DEVICE int read_lane(int x, int lane) {
  return __shfl_sync(~0u, x, lane, kLanes);
}

// Tells the compiler that all lanes hold the same number. All of them must call it.
KVFUSE_DEVICE int uniform(int x) { return read_lane(x, 0); }

KVFUSE_DEVICE bool in_all_lanes(bool holds) { return __all_sync(~0u, holds); }

#if __CUDA_ARCH__ >= 800
KVFUSE_DEVICE unsigned most_in_wave(unsigned x) { return __reduce_max_sync(~0u, x); }
#endif

KVFUSE_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

KVFUSE_DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Near 1, it is off by up to 2^-22.
KVFUSE_DEVICE float binary_log(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Bytes 0 to 3 are those of `low`.
template <int k0, int k1, int k2, int k3>
KVFUSE_DEVICE unsigned pick_bytes(unsigned low, unsigned high) {
  return __byte_perm(low, high, k0 | k1 << 4 | k2 << 8 | k3 << 12);
}

// It takes no instruction: the one that uses the pair reads the low half twice.
KVFUSE_DEVICE unsigned in_both_halves(unsigned short bits) {
  unsigned pair;
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(bits));
  return pair;
}

// x & mask | set, in one instruction.
KVFUSE_DEVICE unsigned mask_and_set(unsigned x, unsigned mask, unsigned set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(mask), "r"(set));
  return x;
}

KVFUSE_DEVICE unsigned multiply_add_halves(unsigned pair, unsigned factors, unsigned terms) {
  unsigned result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(pair), "r"(factors), "r"(terms));
  return result;
}

constexpr bool kHasBFloatPairs = __CUDA_ARCH__ >= 800;

#if __CUDA_ARCH__ >= 800
KVFUSE_DEVICE unsigned multiply_add_pairs(BFloat, unsigned pair, unsigned factors, unsigned terms) {
  unsigned result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(pair), "r"(factors), "r"(terms));
  return result;
}

KVFUSE_DEVICE unsigned to_pair(Half, float first, float second) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

KVFUSE_DEVICE unsigned to_pair(BFloat, float first, float second) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}
#endif

#if __CUDA_ARCH__ >= 890
KVFUSE_DEVICE unsigned to_halves(Fp8, unsigned short codes) {
  unsigned pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}
#endif

KVFUSE_DEVICE float widen(Half x) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
}

KVFUSE_DEVICE Half to_half(float x) {
  Half result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  return result;
}

// Four matrices of 8 by 8 numbers of 16 bits, from shared memory. Each lane names one row.
template <bool kTransposed>
KVFUSE_DEVICE Words load_matrices(const void* row) {
  const unsigned address = __cvta_generic_to_shared(row);
  Words x;
#define KVFUSE_MATRICES(way)                                                             \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" way ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(x.at[0]), "=r"(x.at[1]), "=r"(x.at[2]), "=r"(x.at[3])              \
               : "r"(address))
  if constexpr (kTransposed) {
    KVFUSE_MATRICES(".trans");
  } else {
    KVFUSE_MATRICES("");
  }
  return x;
}

// For weights: read once, so kept out of the L1 cache, where the activations live. Not `.nc`:
// the assembler moves such loads below `await_inputs`.
template <bool kWholeLine = false>
KVFUSE_DEVICE Words load_streaming(const Words* from) {
  Words x;
  if constexpr (kWholeLine) {
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.at[0]), "=r"(x.at[1]), "=r"(x.at[2]), "=r"(x.at[3])
                 : "l"(from));
  } else {
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.at[0]), "=r"(x.at[1]), "=r"(x.at[2]), "=r"(x.at[3])
                 : "l"(from));
  }
  return x;
}

#if __CUDA_ARCH__ >= 800
KVFUSE_DEVICE unsigned long long leaves_first() {
  unsigned long long policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}
#endif

// The same for whole lines, which are also the first to leave L2.
KVFUSE_DEVICE Words load_once(const Words* from) {
#if __CUDA_ARCH__ >= 800
  Words x;
  asm volatile(
      "ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
      : "=r"(x.at[0]), "=r"(x.at[1]), "=r"(x.at[2]), "=r"(x.at[3])
      : "l"(from), "l"(leaves_first()));
  return x;
#else
  return load_streaming<true>(from);
#endif
}

KVFUSE_DEVICE unsigned load_streaming(const unsigned* from) {
  unsigned x;
  asm volatile("ld.global.L1::no_allocate.u32 %0, [%1];" : "=r"(x) : "l"(from));
  return x;
}

// L2 fetches the two lines around it at once.
KVFUSE_DEVICE unsigned short load_widely(const unsigned short* from) {
#if __CUDA_ARCH__ >= 800
  unsigned short x;
  asm volatile("ld.global.L2::256B.u16 %0, [%1];" : "=h"(x) : "l"(from));
  return x;
#else
  return *from;
#endif
}

// Keeps the compiler from taking an address apart, so that offsets from it are immediates.
template <class T>
KVFUSE_DEVICE const T* settled(const T* address) {
  asm("" : "+l"(address));
  return address;
}

// The same, and a plain load from it is still a global one. NVRTC 13.0 fails to do that for Fp8.
KVFUSE_DEVICE const char* settled(const char* address) {
  address = settled<char>(address);
  __builtin_assume(__isGlobal(address));
  return address;
}

template <class T>
KVFUSE_DEVICE const T& load_global(const T* from) {
  return *from;
}

// For the cache: the compiler does not put it off until its first use, and L2 fetches whole lines.
KVFUSE_DEVICE Words load_here(const Words* from) { return load_streaming<true>(from); }

// For what another block may be writing now. They pass the multiprocessor's own cache by.
KVFUSE_DEVICE unsigned long long load_coherent(const unsigned long long* from) {
  unsigned long long x;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(x) : "l"(from));
  return x;
}

// From one address, the same in all lanes even if it is being written. All of them must call it.
KVFUSE_DEVICE unsigned long long load_guess(const unsigned long long* from) {
  return load_coherent(from);
}

KVFUSE_DEVICE void store_coherent(unsigned long long* to, unsigned long long x) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(x));
}

// Before a barrier, by all threads: one thread's `fence` after it then covers the block's stores.
KVFUSE_DEVICE void await_stores() {}

// Other blocks see the accesses before it sooner than those after it.
KVFUSE_DEVICE void fence() { __threadfence(); }

// A line of 128 bytes, into L2.
KVFUSE_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

KVFUSE_DEVICE void prefetch_range([[maybe_unused]] const void* first, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
#endif
}

// Keeps the compiler from putting off the work that makes it.
KVFUSE_DEVICE void compute_here(float& x) { asm volatile("" : "+f"(x)); }
KVFUSE_DEVICE void compute_here(const void* address) { prefetch(address); }

// The assembler moves no access to memory across it. Left alone, it puts a loop's loads together.
KVFUSE_DEVICE void keep_order() { __syncwarp(); }

KVFUSE_DEVICE void pause([[maybe_unused]] unsigned cycles) {
#if __CUDA_ARCH__ >= 900
  for (const unsigned start = clock(); unsigned(clock()) - start < cycles;) __nanosleep(40);
#endif
}

// The same uniform value. AMD's compiler then keeps what is made of it inside the loop.
KVFUSE_DEVICE int unhoisted(int x) { return x; }

// From Hopper on, a kernel can start while the one before it still runs.
constexpr bool kKernelsOverlap = __CUDA_ARCH__ >= 900;

KVFUSE_DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

KVFUSE_DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace kvfuse
#endif

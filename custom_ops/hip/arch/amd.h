// AMD's instructions, under the names that nvidia.h explains.
#pragma once

#include "hip/arch/target.h"

#ifndef KVFUSE_NVIDIA
namespace kvfuse {

#ifdef __AMDGCN_WAVEFRONT_SIZE
static_assert(kWave == __AMDGCN_WAVEFRONT_SIZE, "the device reports another wave size");
#endif

KVFUSE_DEVICE float exchange(float x, int lane_mask) { return __shfl_xor(x, lane_mask, kWave); }
template <int kLanes = kWave>
KVFUSE_DEVICE int read_lane(int x, int lane) {
  return __shfl(x, lane, kLanes);
}
KVFUSE_DEVICE int uniform(int x) { return __builtin_amdgcn_readfirstlane(x); }
KVFUSE_DEVICE bool in_all_lanes(bool holds) { return __all(holds); }
KVFUSE_DEVICE float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
KVFUSE_DEVICE float power_of_two(float x) { return __builtin_amdgcn_exp2f(x); }
KVFUSE_DEVICE float binary_log(float x) { return __builtin_log2f(x); }

template <int k0, int k1, int k2, int k3>
KVFUSE_DEVICE unsigned pick_bytes(unsigned low, unsigned high) {
  return __builtin_amdgcn_perm(high, low, k0 | k1 << 8 | k2 << 16 | k3 << 24);
}

KVFUSE_DEVICE unsigned in_both_halves(unsigned short bits) { return bits * 0x10001u; }

KVFUSE_DEVICE unsigned mask_and_set(unsigned x, unsigned mask, unsigned set) {
  return (x & mask) | set;
}

KVFUSE_DEVICE unsigned multiply_add_halves(unsigned pair, unsigned factors, unsigned terms) {
  typedef _Float16 Pair __attribute__((vector_size(4)));
  return __builtin_bit_cast(unsigned,
                            __builtin_bit_cast(Pair, pair) * __builtin_bit_cast(Pair, factors) +
                                __builtin_bit_cast(Pair, terms));
}

constexpr bool kHasBFloatPairs = false;

KVFUSE_DEVICE float widen(Half x) { return __builtin_bit_cast(_Float16, x.bits); }
KVFUSE_DEVICE Half to_half(float x) { return {__builtin_bit_cast(unsigned short, _Float16(x))}; }

#ifdef __AMDGCN__
// A load from an address that might be in shared memory is "flat": each wait for shared memory or
// for a scalar then waits for it too.
#define KVFUSE_GLOBAL __attribute__((address_space(1)))
// Of a call. A real one saves registers to memory.
#define KVFUSE_INLINED [[clang::always_inline]]
KVFUSE_DEVICE int unhoisted(int x) {
  asm volatile("" : "+v"(x));
  return uniform(x);
}
#else  // the simulator
#define KVFUSE_GLOBAL
#define KVFUSE_INLINED
KVFUSE_DEVICE int unhoisted(int x) { return x; }
#endif

template <bool kWholeLine = false>
KVFUSE_DEVICE Words load_streaming(const Words* from) {
  typedef unsigned Vector __attribute__((vector_size(16), may_alias));
  return __builtin_bit_cast(Words, __builtin_nontemporal_load((const KVFUSE_GLOBAL Vector*)from));
}

KVFUSE_DEVICE Words load_once(const Words* from) { return load_streaming(from); }

KVFUSE_DEVICE unsigned load_streaming(const unsigned* from) {
  return __builtin_nontemporal_load((const KVFUSE_GLOBAL unsigned*)from);
}

KVFUSE_DEVICE unsigned short load_widely(const unsigned short* from) { return *from; }

template <class T>
KVFUSE_DEVICE const T* settled(const T* address) {
  return address;
}

template <class T>
KVFUSE_DEVICE T load_global(const T* from) {
  typedef unsigned Vector __attribute__((vector_size(sizeof(T)), aligned(alignof(T)), may_alias));
  const Vector x = *(const KVFUSE_GLOBAL Vector*)from;
  return __builtin_bit_cast(T, x);
}

KVFUSE_DEVICE Words load_here(const Words* from) { return load_global(from); }

KVFUSE_DEVICE unsigned long long load_coherent(const unsigned long long* from) {
  return __atomic_load_n(from, __ATOMIC_RELAXED);
}

// A wave's load may be several requests, with a store in between.
KVFUSE_DEVICE unsigned long long load_guess(const unsigned long long* from) {
  const unsigned long long x = load_coherent(from), high = unsigned(uniform(int(x >> 32)));
  return high << 32 | unsigned(uniform(int(x)));
}

KVFUSE_DEVICE void store_coherent(unsigned long long* to, unsigned long long x) {
  __atomic_store_n(to, x, __ATOMIC_RELAXED);
}

// CDNA's barrier does not wait for stores. Its fence counts the write-back of L2 as one, and
// compilers up to ROCm 7.2 drop that wait when nothing else is pending. RDNA's do both.
KVFUSE_DEVICE void await_stores() {
#if defined(__AMDGCN__) && KVFUSE_WAVE == 64
  asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
#endif
}

KVFUSE_DEVICE void fence() { __threadfence(), await_stores(); }

// Kernels of one stream do not overlap here.
constexpr bool kKernelsOverlap = false;
KVFUSE_DEVICE void prefetch(const void*) {}
KVFUSE_DEVICE void prefetch_range(const void*, int) {}
KVFUSE_DEVICE void compute_here(float&) {}
KVFUSE_DEVICE void compute_here(const void*) {}
KVFUSE_DEVICE void keep_order() {}
KVFUSE_DEVICE void pause(unsigned) {}
KVFUSE_DEVICE void release_next_kernel() {}
KVFUSE_DEVICE void await_previous_kernel() {}

}  // namespace kvfuse
#endif

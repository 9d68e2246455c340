// Everything that differs between GPUs. The host defines KVFUSE_WAVE from the device's wave size.
#pragma once

#define KVFUSE_DEVICE __device__ __forceinline__

namespace kvfuse {

constexpr int kWave = KVFUSE_WAVE;

struct Half {
  unsigned short bits;
};
struct BFloat {
  unsigned short bits;
};
struct alignas(16) Words {
  unsigned at[4];
};

#if defined(__CUDACC_RTC__) && !defined(__HIP__)

KVFUSE_DEVICE float exchange(float x, int lane_mask) { return __shfl_xor_sync(~0u, x, lane_mask); }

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

// For weights: read once, so kept out of the L1 cache, where the activations live. Not `.nc`:
// the assembler moves such loads below `await_inputs`.
KVFUSE_DEVICE Words load_streaming(const Words* from) {
  Words x;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.at[0]), "=r"(x.at[1]), "=r"(x.at[2]), "=r"(x.at[3])
               : "l"(from));
  return x;
}

KVFUSE_DEVICE unsigned load_streaming(const unsigned* from) {
  unsigned x;
  asm volatile("ld.global.L1::no_allocate.u32 %0, [%1];" : "=r"(x) : "l"(from));
  return x;
}

// For what another block of this launch wrote.
KVFUSE_DEVICE float load_coherent(const float* from) {
  float x;
  asm volatile("ld.global.cg.f32 %0, [%1];" : "=f"(x) : "l"(from));
  return x;
}

KVFUSE_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// From Hopper on, a kernel starts while the one before it still runs. Until `await_inputs`
// it may read only constants, and write nothing.
KVFUSE_DEVICE void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

KVFUSE_DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

#else  // AMD

#ifdef __AMDGCN_WAVEFRONT_SIZE
static_assert(kWave == __AMDGCN_WAVEFRONT_SIZE, "the device reports another wave size");
#endif

KVFUSE_DEVICE float exchange(float x, int lane_mask) { return __shfl_xor(x, lane_mask, kWave); }
KVFUSE_DEVICE float widen(Half x) { return __builtin_bit_cast(_Float16, x.bits); }
KVFUSE_DEVICE Half to_half(float x) { return {__builtin_bit_cast(unsigned short, _Float16(x))}; }

KVFUSE_DEVICE Words load_streaming(const Words* from) {
  typedef unsigned Vector __attribute__((vector_size(16), may_alias));
  return __builtin_bit_cast(Words,
                            __builtin_nontemporal_load(reinterpret_cast<const Vector*>(from)));
}

KVFUSE_DEVICE unsigned load_streaming(const unsigned* from) {
  return __builtin_nontemporal_load(from);
}

// The caller's __threadfence has already invalidated the caches in between.
KVFUSE_DEVICE float load_coherent(const float* from) { return *from; }

// Kernels of one stream do not overlap here.
KVFUSE_DEVICE void prefetch(const void*) {}
KVFUSE_DEVICE void start_next_kernel() {}
KVFUSE_DEVICE void await_inputs() {}

#endif

}  // namespace kvfuse

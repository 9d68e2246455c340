// The HIP language for a host compiler. It comes before every kernel source.
#pragma once

#include "abi.h"

// A library is linked from several objects. Each is a whole program but for these, of which the
// linker keeps one.
#define SIMULATOR_COMMON __attribute__((weak, externally_visible))

namespace kvfuse {}

namespace simulator {

SIMULATOR_COMMON Machine* machine;

// The module's thread-local block stands for shared memory, so the simulator can poison it.
static thread_local volatile char shared_anchor;

template <class Params>
constexpr Entry entry(void (*)(Params), void (*run)(const void*), const char* line) {
  return {run, sizeof(Params), line};
}

template <class Params>
void call(void (*kernel)(Params), const void* argument) {
  kernel(*static_cast<const Params*>(argument));
}

}  // namespace simulator

#define SIMULATOR_EXPORT extern "C" SIMULATOR_COMMON __attribute__((visibility("default")))
#define SIMULATOR_ENTRY(name, line)                                            \
  SIMULATOR_EXPORT const simulator::Entry simulated_##name = simulator::entry( \
      kvfuse::name, [](const void* argument) { simulator::call(kvfuse::name, argument); }, line);

SIMULATOR_EXPORT void simulator_attach(simulator::Machine* machine) {
  simulator::machine = machine;
  simulator::shared_anchor = 0;
}

// `extern __shared__ char dynamic_shared[]` becomes a pointer to what the launch has asked for.
namespace kvfuse {
alignas(16) SIMULATOR_COMMON thread_local char (*launched_shared)[];
}
#define dynamic_shared (*launched_shared)
SIMULATOR_EXPORT void simulator_give_shared(char (*memory)[]) { kvfuse::launched_shared = memory; }

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ thread_local
#define threadIdx (simulator::machine->thread)
#define blockIdx (simulator::machine->block)
#define blockDim (simulator::machine->threads)
#define gridDim (simulator::machine->blocks)
#define __syncthreads() simulator::machine->barrier(__LINE__)

namespace simulator {

constexpr unsigned kLanes = __AMDGCN_WAVEFRONT_SIZE;
inline unsigned lane() { return threadIdx.x % kLanes; }

template <class T>
T read(T x, unsigned from, int kind) {
  if (from >= kLanes) machine->barrier(-1 - int(lane()));  // reported as divergent
  const Offer* offers = machine->share(&x, sizeof x, kind);
  __builtin_memcpy(&x, offers + from % kLanes, sizeof x);
  return x;
}

}  // namespace simulator

template <class T>
T __shfl_xor(T x, int lane_mask, int = 0) {
  return simulator::read(x, simulator::lane() ^ lane_mask, lane_mask);
}

template <class T>
T __shfl(T x, int lane, int width) {
  return simulator::read(x, int(simulator::lane()) / width * width + lane, 0);
}

inline int __all(int holds) {
  const simulator::Offer* offers = simulator::machine->share(&holds, sizeof holds, -1);
  for (unsigned lane = 0; lane < simulator::kLanes; ++lane) {
    __builtin_memcpy(&holds, offers + lane, sizeof holds);
    if (!holds) return 0;
  }
  return 1;
}

// One fibre runs at a time, so plain accesses are atomic and ordered.
inline void __threadfence() {}

template <class T>
T atomicExch(T* address, T value) {
  const T old = *address;
  *address = value;
  return old;
}

template <class T>
T atomicAdd(T* address, T value) {
  return atomicExch(address, T(*address + value));
}

inline unsigned atomicInc(unsigned* address, unsigned last) {
  return atomicExch(address, *address >= last ? 0 : *address + 1);
}

#define __popc __builtin_popcount
#define __ffs __builtin_ffs
#define __builtin_nontemporal_load(address) (*(address))

inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

extern "C" {
float cosf(float), sinf(float), expf(float), exp2f(float), tanhf(float), sqrtf(float);
float erff(float), logf(float), log1pf(float), powf(float, float), floorf(float);
float fabsf(float), fmaxf(float, float), fminf(float, float), fmaf(float, float, float);
}
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
#define __builtin_amdgcn_rcpf(x) (1 / (x))

#include "intrinsics.h"

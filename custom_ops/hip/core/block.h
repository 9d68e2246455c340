// What a stage knows about its block, and how it waits for the stage before. A stage is either a
// kernel of its own, or one of the pieces of work that the monokernel's blocks take in turn.
#pragma once

#include "hip/arch/amd.h"
#include "hip/arch/nvidia.h"
#include "hip/core/params.h"

namespace kvfuse {

// Of any wait for another block; it takes seconds.
constexpr int kMostPolls = 1 << 24;

// Returns whether there was a fault.
KVFUSE_DEVICE bool report(const Verdict& verdict, const Fault& fault) {
  if (fault.kind == FaultKind::kNone) return false;
  if (atomicExch(verdict.failed, 1) == 0) *verdict.fault = fault;
  return true;
}

// Until `await_inputs`, which all of its threads call, a stage may write nothing, and trust only
// constants, the step's inputs, and cache slots that the step does not write.
#ifndef KVFUSE_MONOKERNEL

constexpr bool kOverlaps = kKernelsOverlap;

KVFUSE_DEVICE unsigned own_thread() { return threadIdx.x; }
KVFUSE_DEVICE BlockPlace own_block() { return {blockIdx.x, blockIdx.y}; }
KVFUSE_DEVICE BlockPlace grid_size() { return {gridDim.x, gridDim.y}; }
KVFUSE_DEVICE void start_next_kernel() { release_next_kernel(); }
KVFUSE_DEVICE void await_inputs() { await_previous_kernel(); }

// A block gets its place as some stage ends, which is just when the next one loads its input.
// Where latency matters, those loads go first.
KVFUSE_DEVICE void give_way(unsigned cycles) { pause(cycles); }

template <class T>
KVFUSE_DEVICE T& large_shared() {
  __shared__ T memory;
  return memory;
}

#else

constexpr bool kOverlaps = true;

struct Piece {
  MonokernelParams whole;
  unsigned ticket;
  Launch launch;
};

KVFUSE_DEVICE Piece& own_piece() {
  __shared__ Piece piece;
  return piece;
}

// What a stage makes of threadIdx would be worked out before the first ticket, and spill.
KVFUSE_DEVICE unsigned own_thread() { return (threadIdx.x + unhoisted(0)) % kThreads; }

KVFUSE_DEVICE BlockPlace grid_size() { return own_piece().launch.grid; }
KVFUSE_DEVICE BlockPlace own_block() {
  const unsigned index = own_piece().ticket - own_piece().launch.first_ticket;
  return {index % grid_size().x, index / grid_size().x};
}

KVFUSE_DEVICE void start_next_kernel() {}
KVFUSE_DEVICE void give_way(unsigned) {}

// No piece ends before all those of earlier stages have, so one count tells when these have.
KVFUSE_DEVICE void await_inputs() {
  const Piece& piece = own_piece();
  if (threadIdx.x == 0) {
    int polls = 0;
    while (load_coherent(&piece.whole.progress->ended) < piece.launch.first_ticket &&
           ++polls < kMostPolls) {
    }
    if (polls == kMostPolls) {
      report(piece.whole.verdict, {FaultKind::kStalled, 0, 0, 0, 0});
      store_coherent(&piece.whole.progress->taken, piece.whole.tickets);
    }
    fence();
  }
  __syncthreads();
}

KVFUSE_DEVICE Words* shared_pool() {
  __shared__ Words pool[kMostLargeSharedBytes / sizeof(Words)];
  return pool;
}

// The stages take turns with it.
template <class T>
KVFUSE_DEVICE T& large_shared() {
  static_assert(sizeof(T) <= kMostLargeSharedBytes, "the host must not plan such a stage");
  return *reinterpret_cast<T*>(shared_pool());
}

#endif

}  // namespace kvfuse

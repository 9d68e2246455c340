// A whole step as one launch. Each block of each stage is a piece of work with a ticket, and the
// blocks draw the tickets in order. A piece waits only for earlier ones, which blocks that are
// running already hold, so no number of resident blocks is too few.
#pragma once

#include "hip/core/common.h"

#ifdef KVFUSE_MONOKERNEL
namespace kvfuse {

// `run(kernel, argument)` calls the stage with that number.
template <class Run>
KVFUSE_DEVICE void monokernel(const MonokernelParams& p, Run run) {
  Piece& piece = own_piece();
  const auto draw = [&] { piece.ticket = unsigned(atomicAdd(&p.progress->taken, 1ull)); };
  if (threadIdx.x == 0) piece.whole = p, draw();
  __syncthreads();
  for (int loaded = -1; piece.ticket < p.tickets;) {
    const int index = p.launch_of_ticket[piece.ticket];
    if (index != loaded && threadIdx.x < sizeof(Launch) / sizeof(Words))
      reinterpret_cast<Words*>(&piece.launch)[threadIdx.x] =
          reinterpret_cast<const Words*>(p.launches + index)[threadIdx.x];
    loaded = index;
    __syncthreads();
    KVFUSE_INLINED run(piece.launch.kernel, piece.launch.argument);
    await_stores();
    __syncthreads();
    if (threadIdx.x == 0) draw();
    if (threadIdx.x == kWave) fence(), atomicAdd(&p.progress->ended, 1ull);
    __syncthreads();
  }
  // The last block to leave makes ready for the next launch.
  if (threadIdx.x != kWave) return;
  fence();
  if (atomicAdd(&p.progress->left, 1ull) == gridDim.x - 1) *p.progress = {};
}

}  // namespace kvfuse
#endif

// A link of the chain with which the known-answer check tries graph replay. Its result depends on
// what another block wrote in the link before, on its own argument, and on a number from the host.
#pragma once

#include "hip/core/common.h"

namespace kvfuse {

KVFUSE_DEVICE void chain(const ChainParams& p) {
  start_next_kernel();
  await_inputs();
  const unsigned block = own_block().x;
  if (threadIdx.x == 0)
    p.after[block] = chained(p.before[(block + 1) % grid_size().x], *p.fed, p.link);
}

}  // namespace kvfuse

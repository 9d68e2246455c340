// Permute: each row's channels in another order.
#pragma once

#include "hip/core/common.h"

namespace kvfuse {

// One thread an element. A damaged order gives NaN, and reads nothing outside the row.
template <int kWidth>
KVFUSE_DEVICE void permute(const PermuteParams& p) {
  const Index at = global_thread();
  const int channel = int(at % kWidth), from = p.order[channel];
  start_next_kernel();
  await_inputs();
  if (at < p.elements)
    p.y[at] = unsigned(from) < kWidth ? p.x[at - channel + from] : __uint_as_float(0x7fc00000u);
}

}  // namespace kvfuse

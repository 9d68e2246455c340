// The column of hip/arch/tuning.h that a GPU's kernels are compiled with.
#pragma once

#include "hip/arch/tuning.h"
#include "runtime/device/backend.h"

namespace kvfuse::gpu {

inline Tuning tuning_of(const Properties& gpu) {
  if (gpu.vendor == Vendor::kAmd)
    return Tuning(gpu.wave_size == 64 ? Family::kCdna : Family::kRdna);
  return Tuning(gpu.overlaps_kernels ? Family::kHopperAndLater : Family::kOlderNvidia);
}

}  // namespace kvfuse::gpu

// The chip that the source is compiled for, and the types that both vendors' headers use. The host
// defines KVFUSE_WAVE from the device's wave size.
#pragma once

#include "hip/arch/tuning.h"

#define KVFUSE_DEVICE __device__ __forceinline__

namespace kvfuse {

constexpr int kWave = KVFUSE_WAVE;

#if defined(__CUDACC_RTC__) && !defined(__HIP__)
#define KVFUSE_NVIDIA
constexpr Tuning kTuning(__CUDA_ARCH__ >= 900 ? Family::kHopperAndLater : Family::kOlderNvidia);
#else
constexpr Tuning kTuning(kWave == 64 ? Family::kCdna : Family::kRdna);
#endif

struct Half {
  unsigned short bits;
};
struct BFloat {
  unsigned short bits;
};
struct Fp8 {  // OCP's E4M3FN on every chip
  unsigned char bits;
};
struct Int8 {
  unsigned char bits;
};
struct alignas(16) Words {
  unsigned at[4];
};

}  // namespace kvfuse

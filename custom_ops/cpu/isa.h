// The inner loops, which simd_kernels.cpp compiles once for each instruction set.
#pragma once

#include <string>

#include "shared/tensor.h"

namespace kvfuse::cpu {

constexpr int kKeysPerBlock = 64;
constexpr int kMostRows = 64;

// Some query rows of one KV head, against the slots from `begin` to `end`.
struct AttentionTask {
  const float* queries;  // [rows][head_size], already scaled
  const int* first;      // [rows]: each row sees the slots from `first` to `last`
  const int* last;
  int rows, head_size;
  float softcap;
  DType cache_type;
  const void *keys, *values;  // [slots][head_size]
  const bool* occupied;       // [slots], or null
  int begin, end;
  float* sums;    // out, [rows][head_size]: values weighted by exp(score - maximum)
  float* maxima;  // out, [rows]
  float* totals;  // out, [rows]: the sum of the weights
  float* scratch;

  static constexpr int scratch_floats(int head_size) {
    return 2 * (kMostRows + kKeysPerBlock) * head_size + kKeysPerBlock * kMostRows;
  }
};

struct Isa {
  int lanes;      // head sizes and converted counts must be multiples of this
  int tile_rows;  // the most rows of an AttentionTask
  void (*attend)(const AttentionTask&);
  void (*to_float)(DType, const void* from, float* to, int count);
  void (*from_float)(DType, const float* from, void* to, int count);
};

enum class IsaLevel { kPortable, kAvx2, kAvx512 };

// The level named, or for "" the best. Throws if this processor lacks it.
IsaLevel isa_level(const std::string& name);

// The widest form, up to `level`, whose vectors divide the head.
const Isa& select_isa(IsaLevel level, int head_size);

extern const Isa kPortable, kAvx2, kAvx512;

}  // namespace kvfuse::cpu

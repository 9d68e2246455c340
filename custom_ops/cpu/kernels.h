// The CPU kernels. Shapes have been checked; the lengths inside the tensors are checked here.
#pragma once

#include <functional>

#include "cpu/isa.h"
#include "shared/contracts.h"

namespace kvfuse::cpu {

// Calls a function for 0 to count - 1, on any threads.
using ParallelFor = std::function<void(int64_t count, const std::function<void(int64_t)>&)>;

struct LocateArguments {
  StepSizes step;
  int batch;
  bool mask_counts, prompt_from_first;
  const int64_t* mask;
  const int32_t* seqlens;
  RowInputs rows;
  int64_t bias_width;
  const int64_t* position_ids;
  const int64_t* position_limit;
  Span* spans;
  int64_t* positions;
  bool* occupied;
};

struct AppendArguments {
  AppendSettings settings;
  Tensor query, key, value;
  Tensor pasts[2];
  const Span* spans;
  const float *cos, *sin;
  Tensor rotated_query;
  Tensor presents[2];
};

struct AttentionArguments {
  AttentionSettings settings;
  Tensor query, keys, values;
  const Span* spans;
  const bool* occupied;
  Tensor output;
};

void locate(const LocateArguments& arguments);
void append(const AppendArguments& arguments, const Isa& isa, const ParallelFor& parallel_for);
void attention(const AttentionArguments& arguments, const Isa& isa,
               const ParallelFor& parallel_for);

inline void* element(const Tensor& tensor, int64_t index) {
  return tensor.as<char>() + index * size_of(tensor.type);
}

}  // namespace kvfuse::cpu

// The arguments of the kernels for experts. The host compiles this file too.
// A choice is one of a token's k experts; choices are numbered token by token.
#pragma once

#include "hip/matmul/params.h"

namespace kvfuse {

struct RouteParams {
  const void *logits, *bias, *expert_scales;
  int* experts;
  float* shares;
  long long tokens;
  float scale;
  Feed token_ids;  // with `table`
  const int* table;
  int vocabulary;
  Verdict verdict;
};

struct Choices {
  const int* experts;  // in ExpertParams, null means that each token has all, in order
  int count, k;
  int layer_experts;
  Verdict verdict;

  constexpr int id(int choice) const { return experts ? experts[choice] : choice % k; }
};

// Choices of one expert, which one product takes as its rows. They lie together once sorted.
struct Group {
  int expert, first, rows;
};

struct Grouping {
  int *places, *sorted;  // of each choice; the choice in each
  Group* groups;         // the spare ones have no rows
  int most_groups, most_rows;
};

struct ExpertParams {
  NormInputs in;
  int choices_of_row;  // of the input
  int first_group;     // of this launch
  WeightParams weights;
  const void* bias;
  SinkParams sinks[2];
  Choices choices;
  RouteParams route;
  Grouping grouping;
  void* arranged;  // the input, in the order of `grouping.sorted`
};

// The adjacent columns of a thread of mix_products.
constexpr int mixed_run(int width) { return width % 4 ? 1 : 4; }

struct MixParams {
  const void* x;  // or, for mix_products, each choice's product
  WeightParams weights;
  const void* bias;
  const float* shares;
  Choices choices;
  SinkParams sink;
  Prefetches prefetches;
};

}  // namespace kvfuse

// One token of the gated delta rule, for one head.
#pragma once

#include "cpu/isa.h"
#include "cpu/simd.h"

namespace kvfuse::cpu {
namespace {

// kCount vectors of columns, from `first` on. The second pass finds them in the nearest cache.
template <int kCount>
void advance_columns(const DeltaToken& token, int first) {
  Floats change[kCount] = {}, output[kCount] = {};
  float* row = token.state + first;
  for (int i = 0; i < token.key_size; ++i, row += token.value_size)
    for (int v = 0; v < kCount; ++v) change[v] += token.key[i] * load(row + v * kLanes);
  const float kept = token.kept;
  for (int v = 0; v < kCount; ++v)
    change[v] = token.beta * (load(token.value + first + v * kLanes) - kept * change[v]);
  row = token.state + first;
  for (int i = 0; i < token.key_size; ++i, row += token.value_size) {
    const float key = token.key[i], query = token.query[i];
    for (int v = 0; v < kCount; ++v) {
      const Floats next = kept * load(row + v * kLanes) + key * change[v];
      store(row + v * kLanes, next);
      output[v] += query * next;
    }
  }
  for (int v = 0; v < kCount; ++v) store(token.output + first + v * kLanes, output[v]);
}

void advance_state(const DeltaToken& token) {
  constexpr int kWide = 4;
  int first = 0;
  for (; first + kWide * kLanes <= token.value_size; first += kWide * kLanes)
    advance_columns<kWide>(token, first);
  for (; first < token.value_size; first += kLanes) advance_columns<1>(token, first);
}

}  // namespace
}  // namespace kvfuse::cpu

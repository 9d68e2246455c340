// The kernels that open a step: the bounds check, and the tokens' cosines and sines.
#pragma once

#include "hip/common.h"

namespace kvfuse {

enum class Lengths { kSeqlens, kMaskWidth, kMaskCount };

// One block a row. A row that fails gets an empty span, so that later kernels stay in bounds.
template <Lengths kLengths>
KVFUSE_DEVICE void locate(const LocateParams& p) {
  start_next_kernel();
  const FeedSlot given = resolve(kLengths == Lengths::kSeqlens ? p.seqlens : p.mask);
  const Index width = kLengths == Lengths::kSeqlens ? resolve(p.total_length).width : given.width;
  const auto* position_ids = static_cast<const long long*>(resolve(p.position_ids).data);
  await_inputs();

  const int row = blockIdx.x;
  const StepSizes step{p.tokens, p.past_length, width};
  const long long* mask = nullptr;
  Index total = width;
  Fault fault{};
  if constexpr (kLengths == Lengths::kSeqlens) {
    total = static_cast<const int*>(given.data)[row] + 1LL;
  } else {
    mask = static_cast<const long long*>(given.data) + row * width;
  }
  if constexpr (kLengths == Lengths::kMaskCount) {
    float ones = 0, end_of_ones = 0;  // exact: a cache has at most 2^24 slots
#pragma unroll 8
    for (int slot = threadIdx.x; slot < width; slot += kThreads) {
      if (mask[slot]) ones += 1, end_of_ones = float(slot + 1);
    }
    total = Index(sum_block(ones));
    end_of_ones = reduce_block(end_of_ones, [](float a, float b) { return most(a, b); });
    fault = check_counted_mask(step, row, total, mask[0] != 0, Index(end_of_ones));
  }
  const Fault length_fault = check_length(step, row, total);
  if (length_fault.kind != FaultKind::kNone) fault = length_fault;
  if (report(p.verdict, fault)) total = 0;
  if (threadIdx.x == 0) p.spans[row] = {total ? int(step.start(total)) : 0, int(total)};

  for (Index token = threadIdx.x; token < p.tokens; token += kThreads) {
    const Index at = row * p.tokens + token;
    const Index position = position_ids ? position_ids[at] : step.position(total, token);
    const bool bad =
        !total || (p.position_limit &&
                   report(p.verdict, check_position(row, total, position, *p.position_limit)));
    p.positions[at] = bad ? 0 : position;
  }
  if (!p.occupied) return;
  const Index end = p.clear_to_end ? step.capacity() : total;
#pragma unroll 8
  for (int slot = threadIdx.x; slot < end; slot += kThreads)
    p.occupied[row * step.capacity() + slot] =
        slot < total && (kLengths != Lengths::kMaskWidth || mask[slot]);
}

// One thread a token and pair of channels. With no Table, computes the angles.
template <class Table>
KVFUSE_DEVICE void rotary(const RotaryParams& p) {
  start_next_kernel();
  const auto* positions = static_cast<const long long*>(resolve(p.positions).data);
  await_inputs();
  const Index at = global_thread(), token = at / p.pairs, pair = at % p.pairs;
  if (token >= p.tokens) return;
  const Index position = positions[token];
  if constexpr (kPresent<Table>) {
    if (report(p.verdict, check_position(int(token), position + 1, position, p.table_rows))) return;
    p.cos[at] = load<Table>(p.cos_source, position * p.pairs + pair);
    p.sin[at] = load<Table>(p.sin_source, position * p.pairs + pair);
  } else {
    const float angle = float(position) * load<float>(p.cos_source, pair);
    p.cos[at] = cosf(angle) * p.amplitude;
    p.sin[at] = sinf(angle) * p.amplitude;
  }
}

}  // namespace kvfuse

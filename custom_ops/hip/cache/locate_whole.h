// Places a step in the whole text, after Locate has placed it in the sliding windows.
#pragma once

#include "hip/cache/params.h"
#include "hip/core/common.h"

namespace kvfuse {

// One block a row. A row that fails gets empty spans, as from Locate.
KVFUSE_DEVICE void locate_whole(const LocateWholeParams& p) {
  start_next_kernel();
  const FeedSlot mask = resolve(p.mask);
  await_inputs();

  const int row = own_block().x;
  const Span own = p.window_spans[row];
  const long long first_entry = static_cast<const long long*>(mask.data)[row * mask.width];
  const Placement placed = place_in_whole(p.sizes, row, own, first_entry);
  const bool failed = report(p.verdict, placed.fault);
  const Span span = placed.span;
  if (threadIdx.x == 0) p.checked_spans[row] = failed ? Span{} : own, p.spans[row] = span;

  for (Index token = threadIdx.x; token < p.sizes.tokens; token += kThreads) {
    const Index position = position_of(span, token);
    const bool bad =
        failed || (p.position_limit &&
                   report(p.verdict, check_position(row, span.total, position, *p.position_limit)));
    p.positions[row * p.sizes.tokens + token] = bad ? 0 : position;
  }
  if (!p.occupied) return;
  const bool* own_occupied = p.window_occupied + row * p.sizes.window_width;
  const int slid = failed ? 0 : span.start - own.start;
  const Index end = p.clear_to_end ? p.sizes.capacity() : span.total;
#pragma unroll 8
  for (int slot = threadIdx.x; slot < end; slot += kThreads)
    p.occupied[row * p.sizes.capacity() + slot] =
        slot < span.total && (slot < slid || own_occupied[slot - slid]);
}

}  // namespace kvfuse

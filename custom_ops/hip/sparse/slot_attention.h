// Attention over listed slots. A row's lists become its block table, for pages of a single slot.
#pragma once

#include "hip/attention/decode.h"
#include "hip/sparse/select.h"

namespace kvfuse {

// One block a row: the window's slots, and then the selected ones that it lacks.
template <int = 0>
KVFUSE_DEVICE void join_slots(const JoinParams& p) {
  start_next_kernel();
  await_inputs();
  const int row = own_block().x;
  const RowSlots window = p.window.of(row), selected = p.selected.of(row);
  report(p.verdict, window.fault), report(p.verdict, selected.fault);
  int* pages = p.pages + Index(row) * (p.window.width + p.selected.width);
  int count = 0;
  for (int first = 0; first < window.count + selected.count; first += kThreads) {
    const int place = first + threadIdx.x, rank = place - window.count;
    const int slot = rank < 0                ? window.slots[place]
                     : rank < selected.count ? selected.slots[rank]
                                             : 0;
    bool is_kept = rank < selected.count && !report(p.verdict, check_slot(row, slot, p.slot_count));
#pragma unroll 8
    for (int i = 0; i < window.count; ++i) is_kept &= (window.slots[i] != slot) | (rank < 0);
    const Scan scan = scan_block(is_kept);
    if (is_kept) pages[count + scan.before] = slot;
    count += scan.total;
  }
  if (threadIdx.x) return;
  p.spans[row] = span_of_list(count), p.offsets[row + 1] = row + 1;
  if (row == 0) p.offsets[0] = 0;
}

// `decode` takes its block table for an input of the step, and would read it too soon.
template <class Form, int kRows>
KVFUSE_DEVICE void decode_joined(const AttentionParams& p) {
  await_inputs();
  decode<Form, kRows>(p);
}

}  // namespace kvfuse

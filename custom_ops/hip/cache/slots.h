// Which row a token belongs to and where a row's slots lie, in a plain or a paged cache.
#pragma once

#include "hip/cache/params.h"
#include "hip/core/common.h"

namespace kvfuse {

constexpr int kNowhere = -1;

// Of the row whose tokens start at `offset`, when each row's are cut into runs of kTokens.
template <int kTokens>
constexpr unsigned first_packed_run(int row, int offset) {
  return (unsigned(offset) + row * (kTokens - 1u)) / kTokens;
}

template <bool kIsPaged, int kKvHeads>
struct Addressing {
  static constexpr bool kPaged = kIsPaged;

  template <int kTokens>
  static KVFUSE_DEVICE int likely_row(const Slots& slots, int run) {
    if (kPaged) return least(run, slots.sizes.batch - 1);
    if (slots.sizes.tokens <= kTokens) return run;  // a step's first load waits for the division
    return run / parts_of(int(slots.sizes.tokens), kTokens);
  }

  // Each row's tokens are cut into runs of kTokens. A few of the runs may be empty.
  template <int kTokens>
  static KVFUSE_DEVICE TokenRun run(const Slots& slots, int index) {
    TokenRun found;
    if constexpr (kPaged) {
      const auto first_run = [](int row, int offset) {
        return first_packed_run<kTokens>(row, offset);
      };
      int row = likely_row<kTokens>(slots, index);
      int start = slots.offsets[row], end = slots.offsets[row + 1];
      if (first_run(row, start) > unsigned(index) || first_run(row + 1, end) <= unsigned(index)) {
        row = 0;
        for (int high = slots.sizes.batch - 1; row < high;) {
          const int middle = (row + high + 1) / 2;
          first_run(middle, slots.offsets[middle]) <= unsigned(index) ? row = middle
                                                                      : high = middle - 1;
        }
        start = slots.offsets[row], end = slots.offsets[row + 1];
      }
      const int first = int((index - first_run(row, start)) * kTokens);
      // LocatePages reports wrong offsets.
      if (first < 0 || start < 0 || end < start || end > slots.sizes.tokens) return {};
      found.row = row, found.first = first, found.row_start = start, found.row_tokens = end - start;
    } else {
      found.row_tokens = int(slots.sizes.tokens);
      const int runs = parts_of(found.row_tokens, kTokens);
      found.row = likely_row<kTokens>(slots, index),
      found.first = (index - found.row * runs) * kTokens;
      found.row_start = found.row * found.row_tokens;
    }
    found.count = most(least(found.row_tokens - found.first, kTokens), 0);
    return found;
  }

  static KVFUSE_DEVICE Fault check(const Slots& slots, const TokenRun& run, Span span) {
    const Fault fault = check_span(run.row, span, run.row_tokens, slots.sizes.capacity());
    if (kPaged || !slots.picked || fault.kind != FaultKind::kNone) return fault;
    return check_picked(run.row, picked(slots, run.row), slots.sizes.page_count);
  }

  // A slot of a head starts `origin + place * kStride` heads into the cache.
  static constexpr int kStride = kPaged ? kKvHeads : 1;

  static KVFUSE_DEVICE Index origin(const Slots& slots, int row, int kv_head) {
    if constexpr (kPaged) return kv_head;
    // A wrong one is reported, so any will do for it.
    if (slots.picked) row = most(least(picked(slots, row), int(slots.sizes.page_count) - 1), 0);
    return (Index(row) * kKvHeads + kv_head) * slots.sizes.page_size;
  }

  static KVFUSE_DEVICE int page(const Slots& slots, int row, int slot) {
    return kPaged ? (slots.pages + row * slots.sizes.pages_per_row)[slots.page_size.divide(slot)]
                  : 0;
  }

  static KVFUSE_DEVICE int place_in(const Slots& slots, unsigned page, int slot) {
    if constexpr (!kPaged) return slot;
    const unsigned pages_on = page - slots.page_size.divide(slot);
    return page < unsigned(slots.sizes.page_count)
               ? int(pages_on * unsigned(slots.sizes.page_size) + slot)
               : kNowhere;
  }

  static KVFUSE_DEVICE int place(const Slots& slots, int row, int slot) {
    return place_in(slots, page(slots, row, slot), slot);
  }

 private:
  static KVFUSE_DEVICE int picked(const Slots& slots, int row) {
    return int(load_coherent(reinterpret_cast<const unsigned long long*>(slots.picked + row)));
  }
};

}  // namespace kvfuse

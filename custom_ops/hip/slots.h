// Which row a token belongs to and where a row's slots lie, in a plain or a paged cache.
#pragma once

#include "hip/common.h"

namespace kvfuse {

constexpr int kNowhere = -1;

// Some of one row's new tokens.
struct TokenRun {
  int row, first, count;
  int row_start, row_tokens;  // among the step's tokens
};

template <bool kIsPaged, int kKvHeads>
struct Addressing {
  static constexpr bool kPaged = kIsPaged;

  // Each row's tokens are cut into runs of kTokens. A few of the runs may be empty.
  template <int kTokens>
  static KVFUSE_DEVICE TokenRun run(const Slots& slots, int index) {
    TokenRun found;
    if constexpr (kPaged) {
      const auto first_run = [&](int row) {
        return (slots.offsets[row] + Index(row) * (kTokens - 1)) / kTokens;
      };
      int low = least(index, slots.sizes.batch - 1), high = low;  // right if all rows decode
      if (first_run(low) > index || first_run(low + 1) <= index)
        low = 0, high = slots.sizes.batch - 1;
      while (low < high) {
        const int middle = (low + high + 1) / 2;
        first_run(middle) <= index ? low = middle : high = middle - 1;
      }
      found.row = low, found.row_start = slots.offsets[low];
      const int end = slots.offsets[low + 1];
      const Index first = (index - first_run(low)) * kTokens;
      if (first < 0 ||
          check_offsets(slots.sizes, low, found.row_start, end).kind != FaultKind::kNone)
        return {};  // LocatePages has reported it
      found.row_tokens = end - found.row_start, found.first = int(first);
    } else {
      found.row_tokens = int(slots.sizes.tokens);
      const int runs = parts_of(found.row_tokens, kTokens);
      found.row = index / runs, found.first = index % runs * kTokens;
      found.row_start = found.row * found.row_tokens;
    }
    found.count = most(least(found.row_tokens - found.first, kTokens), 0);
    return found;
  }

  static KVFUSE_DEVICE Fault check(const Slots& slots, const TokenRun& run, Span span) {
    return check_span(run.row, span, run.row_tokens, slots.sizes.capacity());
  }

  // A slot of a head starts `origin + place * kStride` heads into the cache.
  static constexpr int kStride = kPaged ? kKvHeads : 1;

  static KVFUSE_DEVICE Index origin(const Slots& slots, int row, int kv_head) {
    return kPaged ? kv_head : (Index(row) * kKvHeads + kv_head) * slots.sizes.page_size;
  }

  static KVFUSE_DEVICE int place(const Slots& slots, int row, int slot) {
    if constexpr (!kPaged) return slot;
    const unsigned size = unsigned(slots.sizes.page_size), column = slot / size;
    const int page = slots.pages[row * slots.sizes.pages_per_row + column];
    return page >= 0 && page < slots.sizes.page_count ? int((page - column) * size + slot)
                                                      : kNowhere;
  }
};

}  // namespace kvfuse

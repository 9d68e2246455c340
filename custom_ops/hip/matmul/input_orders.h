// The orders in which the projections of quantised weights read several rows of input. A lane's run
// of weights and those of the other lanes of its row make a segment, which they multiply in steps.
#pragma once

#include "hip/arch/shared_lines.h"

namespace kvfuse {

// Where one of a row's chunks goes. A run has 1, 2 or 4.
class ChunkPlace {
 public:
  KVFUSE_DEVICE ChunkPlace(unsigned step, unsigned group) : step_(step), group_(group) {}

  static KVFUSE_DEVICE ChunkPlace of(unsigned chunk, unsigned run_chunks) {
    const unsigned run = chunk >> run_chunks / 2;
    return {run / kGroups * run_chunks + (chunk & (run_chunks - 1)), run % kGroups};
  }

  // For project_batch, among the chunks of all rows.
  KVFUSE_DEVICE int in_batch(int rows, int row) const {
    return (step_ * rows + row) * kGroups + group_;
  }

  // For project_staged: its `i`-th pair, among the row's.
  KVFUSE_DEVICE unsigned word_in_line(unsigned i) const {
    constexpr int kStepWords = kDepth / 2;
    return 4 * kGroups * step_ + i / kStepWords * (kSide / 2) +
           place_in_operand(group_, i % kStepWords);
  }

 private:
  unsigned step_, group_;
};

// Of an even element of a row and the next. Within their chunk, they follow `order_of_codes`.
template <class T, int kWidth>
KVFUSE_DEVICE void store_arranged(void* array, const Arrangement& to, int row, unsigned element,
                                  const float (&pair)[2]) {
  const ChunkPlace chunk = ChunkPlace::of(element / kChunk, to.run_chunks);
#pragma unroll
  for (unsigned n = 0; n < 2; ++n) {
    const unsigned own = element % kChunk + n, i = to.bits == 4 ? own % 4 * 2 + own / 4 : own;
    const Index at = to.order == InputOrder::kOfBatch
                         ? chunk.in_batch(to.rows, row) * kChunk + i
                         : Index(row) * kWidth + (2 * chunk.word_in_line(i / 2) + i % 2);
    store<T>(array, at, pair[n]);
  }
}

}  // namespace kvfuse

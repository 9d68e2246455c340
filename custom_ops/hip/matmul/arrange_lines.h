// The input of project_staged, as it is copied into shared memory.
#pragma once

#include "hip/matmul/input_orders.h"
#include "hip/matmul/projection.h"

namespace kvfuse {

// The input's rows, normalised and rounded. Their elements are in the order in which the lanes
// unpack the weights, and zeros follow them.
template <class Weights>
struct Lines {
  // For Arranging: the way back from ChunkPlace, for the row's `number`-th element.
  static KVFUSE_DEVICE int declared(unsigned number) {
    constexpr int kRun = Weights::kRunChunks, kStepWords = kDepth / 2;
    const unsigned word = number / 2, place = word % (kSide / 2), first = word / 4;
    const unsigned chunk =
        first / (kRun * kGroups) * kRun * kGroups + group_at(place) * kRun + first / kGroups % kRun;
    const unsigned i = word % (4 * kGroups) / (kSide / 2) * kStepWords + word_at(place);
    return chunk * kChunk + Weights::order(2 * i + number % 2);
  }
  static KVFUSE_DEVICE Index element(int, int width, int row, int number) {
    return Index(row) * width + number;
  }

  // By all threads of a block.
  template <class Norm, class Given>
  static KVFUSE_DEVICE void write_row(void* rows, int row,
                                      const NormedRow<Norm, Weights::kChunks>& normed,
                                      const Given& given) {
    constexpr int kChunks = staged_row_chunks(Weights::kIn);
    Packed<4>* to = static_cast<Packed<4>*>(rows) + Index(row) * kChunks;
    const auto write = [&](unsigned chunk, const float (&x)[kChunk]) {
      const Packed<4> ordered = in_order<Weights>(x);
      if constexpr (Weights::kIsDense) {
        to[chunk] = ordered;
      } else {
        const ChunkPlace place = ChunkPlace::of(chunk, Weights::kRunChunks);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          reinterpret_cast<unsigned*>(to)[place.word_in_line(i)] = ordered.words[i];
      }
    };
    normed.each_chunk(given, write);
    if (Weights::kChunks + threadIdx.x < kChunks) write(Weights::kChunks + threadIdx.x, {});
  }
};

// One block a row.
template <class Weights, class Input, class Norm>
KVFUSE_DEVICE void arrange_lines(const ProjectParams& p) {
  start_next_kernel();
  const NormedRow<Norm, Weights::kChunks> row(p.in);
  await_inputs();
  Lines<Weights>::write_row(p.arranged, own_block().x, row,
                            row.template load<Input>(p.in.x, own_block().x));
}

}  // namespace kvfuse

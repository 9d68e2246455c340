// Rows of 16-bit numbers in shared memory, a line of 128 bytes of each, which every wave of a block
// multiplies with an operand of its own. They are copied there in whole lines, as they are stored.
#pragma once

#include "hip/arch/hopper.h"

namespace kvfuse {

constexpr int kLineSteps = kLineChunks * kChunk / kSide;

// Which of the 8 words of an operand's row a lane's `word` is, and the other way.
#ifdef KVFUSE_NVIDIA
constexpr int kToNextGroup = 1, kToNextWord = kGroups;
#else
constexpr int kToNextGroup = kDepth / 2, kToNextWord = 1;
#endif
constexpr int place_in_operand(int group, int word) {
  return group * kToNextGroup + word * kToNextWord;
}
constexpr int group_at(unsigned place) { return place / kToNextGroup % kGroups; }
constexpr int word_at(unsigned place) { return place / kToNextWord % (kDepth / 2); }

// A row's chunks change places, so that 8 rows' lie in different banks. Hopper reads that order.
template <class T, int kRows>
struct alignas(kLinesAlignment) SharedLines {
  Packed<4> chunks[kRows][kLineChunks];

  KVFUSE_DEVICE Packed<4>& at(unsigned row, unsigned chunk) {
    return chunks[row][chunk ^ row % kLineChunks];
  }

  KVFUSE_DEVICE Operand<T> read(int tile, int step) {
    constexpr int kWords = kDepth / 2, kTogether = place_in_operand(0, 1) == 1 ? kWords : 1;
    Operand<T> operand;
#pragma unroll
    for (int i = 0; i < kHeldRows * kWords; i += kTogether) {
      const unsigned j = i / kWords, place = place_in_operand(lane_group(), i % kWords);
      Packed<4>& chunk = at(tile * kSide + j * kRowLanes + row_lane(), 2 * step + place / 4);
      const auto read = reinterpret_cast<Packed<kTogether>*>(&chunk)[place % 4 / kTogether];
#pragma unroll
      for (int n = 0; n < kTogether; ++n) operand.rows[j].words[i % kWords + n] = read.words[n];
    }
    return operand;
  }
};

// What holds SharedLines, in a block's memory that has kLinesAlignment bytes to spare.
template <class Holder>
KVFUSE_DEVICE Holder& aligned_in(char* shared) {
#ifdef KVFUSE_NVIDIA  // whose general addresses take instructions to make
  const unsigned misfit = __cvta_generic_to_shared(shared) % kLinesAlignment;
#else
  const unsigned misfit = reinterpret_cast<unsigned long long>(shared) % kLinesAlignment;
#endif
  return *reinterpret_cast<Holder*>(shared + (kLinesAlignment - misfit) % kLinesAlignment);
}

// RDNA's compiler would put products off, read far ahead, and spill.
template <int kTiles, int kCount>
KVFUSE_DEVICE void settle([[maybe_unused]] Sums<> (&sums)[kTiles][kCount]) {
#if defined(KVFUSE_FEW_REGISTERS) && defined(__AMDGCN__)
  typedef float Floats __attribute__((vector_size(sizeof(Sums<>))));
#pragma unroll
  for (int n = 0; n < kTiles * kCount; ++n) {
    Floats made = __builtin_bit_cast(Floats, sums[n / kCount][n % kCount]);
    asm volatile("" : "+v"(made));
    sums[n / kCount][n % kCount] = __builtin_bit_cast(Sums<>, made);
  }
  __builtin_amdgcn_sched_barrier(0);
#endif
}

// sums[t][i] += own[t][n] * the i-th 16 rows of step `first + n` through the lines. All waves call
// this together, after `publish_tiles` and a barrier.
template <class T, int kTiles, int kSteps, int kCount, class Work>
KVFUSE_DEVICE void multiply_lines(Sums<> (&sums)[kTiles][kCount], Operand<T> (&own)[kTiles][kSteps],
                                  SharedLines<T, kCount * kSide>* lines, int first,
                                  Work meanwhile) {
#ifdef KVFUSE_ASYNCHRONOUS
  const unsigned long long tiles = describe_tiles(lines, 16, kLinesAlignment, true);
  const auto start = [&] {
#pragma unroll
    for (int n = 0; n < kSteps * kTiles; ++n) {
      const int t = n % kTiles, step = first + n / kTiles;
      const int bytes = step / kLineSteps * sizeof *lines + step % kLineSteps * kSide * sizeof(T);
      start_products<kCount>(sums[t], own[t][step - first], tiles + bytes / 16);
    }
  };
  pin(own);
  multiply_while(sums, start, meanwhile);
  pin(own);  // or the next operands take their registers, and the products go one by one
#else
  meanwhile();
#pragma unroll
  for (int n = 0; n < kSteps * kCount; ++n) {
    const int i = n % kCount, step = first + n / kCount;
    const Operand<T> other = lines[step / kLineSteps].read(i, step % kLineSteps);
#pragma unroll
    for (int t = 0; t < kTiles; ++t) multiply(sums[t][i], own[t][step - first], other);
    if (i + 1 == kCount) settle(sums);
  }
#endif
}

#ifdef KVFUSE_ASYNCHRONOUS

// Starts a batch: sums[i] = the dot products of 64 rows of `own`, from `first_row` on, with the
// i-th 16 rows of `others`, through kSteps of the lines.
template <int kSteps, class T, int kRows, int kCount>
KVFUSE_DEVICE void start_dot_products(Sums<> (&sums)[kCount], const SharedLines<T, kRows>* own,
                                      int first_row, const SharedLines<T, kCount * kSide>* others) {
  const auto rows = describe_tiles(own->chunks[first_row], 16, kLinesAlignment, true);
  const auto tiles = describe_tiles(others, 16, kLinesAlignment, true);
  start_together(sums, [&] {
    start_shared_products<T, false>(sums, rows, tiles);
#pragma unroll
    for (int step = 1; step < kSteps; ++step) {
      const int line = step / kLineSteps, bytes = step % kLineSteps * kSide * sizeof(T);
      start_shared_products<T, true>(sums, rows + (line * sizeof *own + bytes) / 16,
                                     tiles + (line * sizeof *others + bytes) / 16);
    }
  });
}

// Starts a batch: sums += the rows of `lines`, each times its column of `weights`.
template <class T, int kSteps, int kCount>
KVFUSE_DEVICE void start_weighted_sums(Sums<> (&sums)[kCount], const Operand<T> (&weights)[kSteps],
                                       const SharedLines<T, kSteps * kSide>* lines) {
  constexpr int kPaired = kCount / (2 * kLineSteps) * (2 * kLineSteps);  // two lines at once
  const auto first = describe_tiles(lines, sizeof *lines, kLinesAlignment, true);
  const auto tiles = [&](int step, int tile) {
    return first + (tile / kLineSteps * sizeof *lines + step * kSide * sizeof *lines->chunks) / 16;
  };
  start_together(sums, [&] {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int tile = 0; tile < kPaired; tile += 2 * kLineSteps)
        start_products<2 * kLineSteps, true>(sums + tile, weights[step], tiles(step, tile));
      if constexpr (kPaired < kCount)
        start_products<kLineSteps, true>(sums + kPaired, weights[step], tiles(step, kPaired));
    }
  });
}

#endif

}  // namespace kvfuse

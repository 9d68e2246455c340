// Projections of up to 16 rows, which `arrange` has put in the lanes' order.
#pragma once

#include "hip/matmul/input_orders.h"
#include "hip/matmul/wave_tile.h"
#include "hip/matmul/weight_stream.h"

namespace kvfuse {

// The input rows, normalised and rounded, in the order in which the lanes read them.
template <class Weights>
struct Arranged {
  static constexpr int kRunChunks = Weights::kRunChunks, kSegmentChunks = kRunChunks * kGroups;
  static constexpr int kSegments = parts_of(Weights::kChunks, kSegmentChunks);
  static constexpr int kChunks = kSegments * kSegmentChunks;

  static KVFUSE_DEVICE int index(int segment, int in_run, int rows, int row, int group) {
    if (Weights::kIsDense) return row * kChunks + segment * kGroups + group;  // as it is declared
    return ChunkPlace(segment * kRunChunks + in_run, group).in_batch(rows, row);
  }
  static KVFUSE_DEVICE int index(int rows, int row, unsigned chunk) {
    if (Weights::kIsDense) return row * kChunks + chunk;
    return ChunkPlace::of(chunk, kRunChunks).in_batch(rows, row);
  }

  // For Arranging. Only a chunk's elements change their numbers.
  static KVFUSE_DEVICE int declared(unsigned number) {
    return number / kChunk * kChunk + Weights::order(number % kChunk);
  }
  static KVFUSE_DEVICE Index element(int rows, int, int row, unsigned number) {
    return index(rows, row, number / kChunk) * kChunk + number % kChunk;
  }
};

// One block a row.
template <class Weights, class Input, class Norm>
KVFUSE_DEVICE void arrange(const ProjectParams& p) {
  start_next_kernel();
  using Order = Arranged<Weights>;
  const NormedRow<Norm, Weights::kChunks> row(p.in);
  const auto write = [&](int chunk, const float (&x)[kChunk]) {
    static_cast<Packed<4>*>(p.arranged)[Order::index(p.rows, own_block().x, chunk)] =
        in_order<Weights>(x);
  };
  await_inputs();
  row.each_chunk(row.template load<Input>(p.in.x, own_block().x), write);
  if (Weights::kChunks + threadIdx.x < Order::kChunks) write(Weights::kChunks + threadIdx.x, {});
}

// A piece is a segment.
template <class Form, int kRows>
struct BatchReader {
  using Weights = typename Form::Weights;
  static constexpr int kPieces = Arranged<Weights>::kSegments, kOwn = kDepth * kRows / kSide;
  using Totals = kvfuse::Totals<kHeldRows * kOwn>;

  // Even a load that finds its line at hand comes back only after all earlier ones of the
  // multiprocessor. So the inputs start with their weights, and not as they are needed.
  struct Held {
    HeldRuns<Weights> runs;
    Packed<4> inputs[Weights::kRunChunks][kRows / kRowLanes];
  };

  KVFUSE_DEVICE void fetch(Held& held, int tile, PieceAt segment) const {
    held.runs =
        HeldRuns<Weights>::template at<kGroups>(p.weights, segment, lane_group(), [&](int j) {
          return column_in<typename Form::Epilogue>(tile, row_lane() + j * kRowLanes);
        });
  }

  KVFUSE_DEVICE void fetch_inputs(Held& held, int segment) const {
    const auto* inputs = static_cast<const Packed<4>*>(p.arranged);
#pragma unroll
    for (int in_run = 0; in_run < Weights::kRunChunks; ++in_run)
#pragma unroll
      for (int j = 0; j < kRows / kRowLanes; ++j) {
        const int row = least(held_row(j), p.rows - 1);
        held.inputs[in_run][j] =
            inputs[Arranged<Weights>::index(segment, in_run, p.rows, row, lane_group())];
      }
  }

  static KVFUSE_DEVICE Sums<> as_sums(const Totals& totals) {
    Sums<> sums{};
#pragma unroll
    for (int n = 0; n < kHeldRows * kOwn; ++n) sums.at[n / kOwn][n % kOwn] = totals.at[n];
    return sums;
  }

  KVFUSE_DEVICE void add(Totals& totals, const Held& held) const {
    using Element = typename Weights::Element;
    Sums<> sums = as_sums(totals);
#pragma unroll
    for (int in_run = 0; in_run < Weights::kRunChunks; ++in_run) {
      Packed<4> weights[kHeldRows];
#pragma unroll
      for (int j = 0; j < kHeldRows; ++j) weights[j] = Weights::unpack(held.runs.of[j], in_run);
#pragma unroll
      for (int step = 0; step < kChunk / kDepth; ++step)
        multiply(sums, operand_in<Element>(weights, step),
                 operand_in<Element>(held.inputs[in_run], step));
    }
#pragma unroll
    for (int n = 0; n < kHeldRows * kOwn; ++n) totals.at[n] = sums.at[n / kOwn][n % kOwn];
  }

  const ProjectParams& p;
};

// For up to kRows rows: kRowLanes, or 16.
template <class Form, class Shape, int kRows>
KVFUSE_DEVICE void project_batch(const ProjectParams& p) {
  using Reader = BatchReader<Form, kRows>;
  __shared__ typename WeightStream<Reader, Shape>::Shares shares;
  const Reader reader{p};
  WeightStream<Reader, Shape> stream(reader);
  TileEnd<typename Form::Epilogue, 1, kRows> end;
  const auto prepare = [&](int tile) { end.prepare(p, tile, 0, p.rows); };

  start_next_kernel();
  stream.start();
  prefetch_weights(p.prefetches.waiting);
  await_inputs();
  stream.run(
      shares, [&](auto& totals, const auto& held, int) { reader.add(totals, held); },
      [&] { prefetch_while_working<Shape>(p.prefetches), stream.prepare_first_tile(prepare); });
  stream.each_tile(shares, prepare, [&](int tile, const auto& totals) {
    end.finish(p, tile, 0, p.rows, [&](int) { return Reader::as_sums(totals); });
  });
}

}  // namespace kvfuse

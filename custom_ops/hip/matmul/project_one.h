// The projection of one row on matrix units. Each block arranges the row for itself.
//
// Scaling each weight would take longer than loading it. One row leaves the other operand's rows
// free, so each run of a piece gets a row of its own there, with zeros beside the run's inputs. A
// lane then finds its run's sum among its sums, and scales it once.
#pragma once

#include "hip/matmul/weight_stream.h"

namespace kvfuse {

// A piece is kOneRowRuns runs of each column: mostly a line, which adjacent rows of an operand
// share.
template <class Weights, class Epilogue>
struct OneRow {
  static constexpr int kSpread = kOneRowRuns / kGroups, kPairs = kSide / kSpread / 2;
  static constexpr int kRunChunks = Weights::kRunChunks, kPieceChunks = kOneRowRuns * kRunChunks;
  static constexpr int kRowPieces = parts_of(Weights::kChunks, kPieceChunks);
  using Held = HeldRuns<Weights>;
  using Totals = kvfuse::Totals<kHeldRows>;
  using Inputs = Packed<4>[kPieceChunks];  // of a piece

  static KVFUSE_DEVICE int own_run() { return lane_group() * kSpread + row_lane() % kSpread; }
  static KVFUSE_DEVICE int own_pair(int tile) {
    return tile * kPairs + row_lane() / kSpread % kPairs;
  }
  static KVFUSE_DEVICE int column(int tile, int j) {
    const int side = (row_lane() + j * kRowLanes) / kSpread / kPairs;
    return Epilogue::column(least(own_pair(tile), Epilogue::kPairs - 1), side);
  }
  static KVFUSE_DEVICE bool finishes(int tile) {
    return own_run() == 0 && row_lane() < kSide / 2 && own_pair(tile) < Epilogue::kPairs;
  }

  static KVFUSE_DEVICE Held fetch(const WeightParams& weights, Index first_row, int tile,
                                  PieceAt piece) {
    return Held::template at<kOneRowRuns>(weights, piece, own_run(),
                                          [&](int j) { return first_row + column(tile, j); });
  }

  // They are in shared memory.
  static KVFUSE_DEVICE void fetch_inputs(Held&, int) {}

  // `inputs` get kRows rows of the input, and then a piece of zeros.
  template <int kRows, class Norm, int kBlockThreads, class Given>
  static KVFUSE_DEVICE void arrange(
      Inputs* inputs, const NormedRow<Norm, kRows * Weights::kChunks, kBlockThreads>& normed,
      const Given& given) {
    constexpr int kChunks = Weights::kChunks, kPadding = kRowPieces * kPieceChunks - kChunks;
    const auto at = [&](unsigned row, unsigned chunk) -> Packed<4>& {
      return (&inputs[row * kRowPieces][0])[chunk];
    };
    if (threadIdx.x < kPieceChunks) at(kRows, threadIdx.x) = {};
    if constexpr (kPadding > 0) {
      for (unsigned n = threadIdx.x; n < kRows * kPadding; n += kBlockThreads)
        at(n / kPadding, kChunks + n % kPadding) = {};
    }
    normed.each_chunk(given, [&](unsigned chunk, const float (&x)[kChunk]) {
      at(kRows > 1 ? chunk / kChunks : 0, kRows > 1 ? chunk % kChunks : chunk) =
          in_order<Weights>(x);
    });
    __syncthreads();
  }

  // Where a lane finds what it gives the other operand: a run's inputs, or zeros in other banks.
  struct Feed {
    KVFUSE_DEVICE Feed(const Inputs* inputs, int pieces) : first(inputs[pieces] + 1) {
#pragma unroll
      for (int i = 0; i < kSpread; ++i) {
        if (row_lane() == column_of(lane_group(), i))
          first = inputs[0] + (lane_group() * kSpread + i) * kRunChunks, stride = kPieceChunks;
      }
    }

    const Packed<4>* first;
    int stride = 0;
  };

  static KVFUSE_DEVICE void add(Totals& totals, const Held& held, const Feed& feed, int piece,
                                float factor = 1) {
    using Element = typename Weights::Element;
    const Packed<4>* inputs = feed.first + piece * feed.stride;
    Sums<> sums = {};
#pragma unroll
    for (int in_run = 0; in_run < kRunChunks; ++in_run) {
      Packed<4> numbers[kHeldRows], x[1] = {inputs[in_run]};
#pragma unroll
      for (int j = 0; j < kHeldRows; ++j) numbers[j] = Weights::unscaled(held.of[j], in_run);
#pragma unroll
      for (int step = 0; step < kChunk / kDepth; ++step)
        multiply(sums, operand_in<Element>(numbers, step), operand_in<Element>(x, step));
    }
#pragma unroll
    for (int j = 0; j < kHeldRows; ++j) {
      float sum = 0;  // A choice between them would become an index, and put them in memory.
#pragma unroll
      for (int i = 0; i < kSpread; ++i) sum += float(row_lane() % kSpread == i) * sums.at[j][i];
      totals.at[j] += factor * Weights::scale_of(held.of[j]) * sum;
    }
  }

  // By all lanes of a wave.
  static KVFUSE_DEVICE void finish(Epilogue& epilogue, const ProjectParams& p, int row, int tile,
                                   Totals totals) {
#pragma unroll
    for (float& total : totals.at) {
      total = reduce_row(total, [](float a, float b) { return a + b; });
#pragma unroll
      for (int i = 1; i < kSpread; i *= 2) total += exchange(total, lane_of(i, 0));
    }
    float second = totals.at[kHeldRows - 1];
    if (kHeldRows == 1) second = exchange(second, lane_of(kSide / 2, 0));
    if (!finishes(tile)) return;
    epilogue.aim(p, row, own_pair(tile));
    epilogue.finish(p, row, own_pair(tile), {{totals.at[0], second}});
  }
};

template <class Reader, class Shape>
struct OneRowShared {
  typename Reader::Inputs inputs[Reader::kPieces + 1];
  typename WeightStream<Reader, Shape>::Shares shares;

  KVFUSE_DEVICE void multiply(WeightStream<Reader, Shape>& stream) {
    const typename Reader::Feed feed(inputs, Reader::kPieces);
    stream.run(
        shares,
        [&](auto& totals, const auto& held, int piece) { Reader::add(totals, held, feed, piece); },
        [] {});
  }

  // `launched` is the kernel's own memory, for more than any stage may have.
  static KVFUSE_DEVICE OneRowShared& in(char* launched) {
    if constexpr (sizeof(OneRowShared) > kMostLargeSharedBytes) {
      return *reinterpret_cast<OneRowShared*>(launched);
    } else {
      return large_shared<OneRowShared>();
    }
  }
};

template <class Form, class Row = OneRow<typename Form::Weights, typename Form::Epilogue>>
struct OneRowReader : Row {
  static constexpr int kPieces = Row::kRowPieces;

  KVFUSE_DEVICE void fetch(typename Row::Held& held, int tile, PieceAt piece) const {
    held = Row::fetch(weights, 0, tile, piece);
  }

  const WeightParams& weights;
};

template <class Form, class Shape>
KVFUSE_DEVICE void project_one(const ProjectParams& p, char* memory = nullptr) {
  using Reader = OneRowReader<Form>;
  auto& shared = OneRowShared<Reader, Shape>::in(memory);
  const Reader reader{{}, p.weights};
  WeightStream<Reader, Shape> stream(reader);
  typename Form::Epilogue epilogue;
  const auto prepare = [&](int tile) {
    if (Reader::finishes(tile)) epilogue.prepare(p, 0, Reader::own_pair(tile));
  };

  // Loads come back in order, and mostly a block starts just as its input is ready. So only some go
  // ahead of the input's, except in a short stage that can start during attention.
  constexpr bool kMayWait = !Form::Norm::kExists && Shape::kShare <= 2 * Shape::kInFlight;
  constexpr int kEarly = kMayWait ? Shape::kInFlight : parts_of(Shape::kInFlight, 2);
  start_next_kernel();
  const NormedRow<typename Form::Norm, Form::Weights::kChunks, Shape::kThreads> row(p.in);
  stream.template start<0, kEarly>();
  prefetch_weights(p.prefetches.waiting);
  await_inputs();
  const auto x = row.template load<typename Form::Input>(p.in.x, 0);
  stream.prepare_first_tile(prepare);
  stream.template start<kEarly>(), keep_order();
  Reader::template arrange<1>(shared.inputs, row, x);

  shared.multiply(stream);
  prefetch_while_working<Shape>(p.prefetches);  // any sooner, it would hold up the last loads
  stream.each_tile(shared.shares, prepare,
                   [&](int tile, auto totals) { Reader::finish(epilogue, p, 0, tile, totals); });
}

}  // namespace kvfuse

// MixExperts: the sum of a token's products, by their shares, always in the same order.
#pragma once

#include "hip/experts/groups.h"
#include "hip/matmul/project_one.h"

namespace kvfuse {

// A token's kChoices experts, as one projection whose depth is all of theirs in turn. Lane j holds
// the expert and the share of choice j.
template <class Form, int kChoices,
          class Row = OneRow<typename Form::Weights, typename Form::Epilogue>>
struct MixReader : Row {
  static constexpr int kPieces = kChoices * Row::kRowPieces;

  KVFUSE_DEVICE Index first_row(int choice) const {
    return Index(read_lane(expert, choice)) * Form::Weights::kOut;
  }
  KVFUSE_DEVICE float share_of(int choice) const {
    return __uint_as_float(read_lane(__float_as_uint(share), choice));
  }

  KVFUSE_DEVICE void fetch(typename Row::Held& held, int tile, PieceAt piece) const {
    const unsigned number = piece.number();
    held = Row::fetch(p.weights, first_row(number / Row::kRowPieces), tile,
                      {number % Row::kRowPieces, 0});
  }

  // The lanes of a column take the choices in turn.
  template <class Bias>
  KVFUSE_DEVICE typename Row::Totals biases(int tile) const {
    typename Row::Totals totals{};
#pragma unroll
    for (int first = 0; kPresent<Bias> && first < kChoices; first += kOneRowRuns) {
      const int choice = least(first + Row::own_run(), kChoices - 1);
      const Index row = first_row(choice);
      const float factor = share_of(choice);
#pragma unroll
      for (int j = 0; j < kHeldRows; ++j) {
        const float term = factor * load<Bias>(p.bias, row + Row::column(tile, j));
        totals.at[j] += first + Row::own_run() < kChoices ? term : 0;
      }
    }
    return totals;
  }

  const MixParams& p;
  int expert = 0;
  float share = 0;
};

// For a few tokens, on matrix units: a row of the grid takes one token, as project_one would.
template <class Form, class Shape, class Bias, int kChoices>
KVFUSE_DEVICE void mix_choices(const MixParams& p, char* memory = nullptr) {
  using Reader = MixReader<Form, kChoices>;
  auto& shared = OneRowShared<Reader, Shape>::in(memory);
  const int token = own_block().y, own_choice = token * kChoices + least(own_lane(), kChoices - 1);
  Reader reader{{}, p};
  WeightStream<Reader, Shape> stream(reader);
  const NormedRow<typename Form::Norm, kChoices * Form::Weights::kChunks, Shape::kThreads> row(
      NormInputs{});
  ProjectParams output{};
  output.sinks[0] = p.sink;
  typename Form::Epilogue epilogue;
  typename Reader::Totals biases;
  const auto prepare = [&](int tile) {
    biases = reader.template biases<Bias>(tile);
    if (Reader::finishes(tile)) epilogue.prepare(output, token, Reader::own_pair(tile));
  };

  start_next_kernel();
  // The kernel before has mostly stored the experts by the time that this one starts.
  const volatile int* const id = p.choices.experts + own_choice;
  const int guess = kOverlaps ? *id : -1;
  const bool has_started = in_all_lanes(is_expert(p.choices, guess));
  if (has_started) reader.expert = guess, stream.start();
  await_inputs();
  const auto x = row.template load<typename Form::Input>(p.x, token);
  reader.share = p.shares[own_choice];
  const int actual = kOverlaps ? int{*id} : p.choices.experts[own_choice];
  if (!in_all_lanes(has_started && actual == guess))
    reader.expert = checked_expert(p.choices, own_choice, actual), stream.start();
  Reader::template arrange<kChoices>(shared.inputs, row, x);
  stream.prepare_first_tile(prepare);

  const typename Reader::Feed feed(shared.inputs, Reader::kPieces);
  stream.run(
      shared.shares,
      [&](auto& totals, const auto& held, unsigned piece) {
        Reader::add(totals, held, feed, piece, reader.share_of(piece / Reader::kRowPieces));
      },
      [&] { prefetch_while_working<Shape>(p.prefetches); });
  stream.each_tile(shared.shares, prepare, [&](int tile, auto totals) {
#pragma unroll
    for (int j = 0; j < kHeldRows; ++j) totals.at[j] += biases.at[j];
    Reader::finish(epilogue, output, token, tile, totals);
  });
}

// Else, once each choice has its product.
template <class Sink, int kWidth>
KVFUSE_DEVICE void mix_products(const MixParams& p) {
  start_next_kernel();
  await_inputs();
  constexpr int kRun = mixed_run(kWidth);
  const Index at = global_thread() * kRun, first = at / kWidth * p.choices.k;
  if (first >= p.choices.count) return;
  const int column = int(at % kWidth);
  float totals[kRun] = {};
#pragma unroll 8
  for (int n = 0; n < p.choices.k; ++n) {
    float run[kRun];
    load_run<float>(p.x, (first + n) * kWidth + column, run);
#pragma unroll
    for (int i = 0; i < kRun; ++i) totals[i] += p.shares[first + n] * run[i];
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i) totals[i] = Sink::result(p.sink, at + i, column + i, totals[i]);
  store_run<typename Sink::Output>(p.sink.output, at, totals);
}

}  // namespace kvfuse

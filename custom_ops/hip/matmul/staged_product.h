// The product of many rows on matrix units. Each wave unpacks its columns' weights in registers,
// once for all the rows of a tile, and all waves share the inputs. `Work` names a block's
// stretches, and takes their sums.
#pragma once

#include "hip/matmul/staged_loader.h"

namespace kvfuse {

template <class Shape>
using WaveSums = Sums<>[Shape::kWaveTiles][Shape::kRows / kSide];

// Among the block's.
template <class Shape>
KVFUSE_DEVICE unsigned own_tile(int n) {
  return threadIdx.x / kWave * Shape::kWaveTiles + n;
}

// The loop is not unrolled, as an epilogue can be long. So each round picks its sums out of the
// registers, while its operands come.
template <class Epilogue, class Shape>
KVFUSE_DEVICE void finish_stretch(const ProjectParams& p, const Stretch& stretch,
                                  WaveSums<Shape>& sums) {
  constexpr int kTiles = Shape::kWaveTiles;
  const int wave = stretch.column_tile * kWaves + threadIdx.x / kWave;
#pragma unroll 1
  for (int row = stretch.first_row; row < stretch.end_row; row += kSide) {
    TileEnd<Epilogue, kTiles> end;
    end.prepare(p, wave, row, stretch.end_row);
#pragma unroll
    for (int i = 1; i < Shape::kRows / kSide; ++i) {
      if (row != stretch.first_row + i * kSide) continue;
#pragma unroll
      for (int n = 0; n < kTiles * kHeldRows * kDepth; ++n) {
        const int tile = n / (kHeldRows * kDepth), j = n / kDepth % kHeldRows;
        float sum = sums[tile][i].at[j][n % kDepth];
        compute_here(sum);  // or `i` becomes an index, and puts them all in memory
        sums[tile][0].at[j][n % kDepth] = sum;
      }
    }
    end.finish(p, wave, row, stretch.end_row, [&](int t) { return sums[t][0]; });
  }
}

// Turns a lane's weights in a slot into operands, kUnpackedChunks of each column in a turn.
template <class Form, class Shape>
class Unpacker {
  using Weights = typename Form::Weights;
  using Slots = StagedSlots<Weights, Shape>;
  static constexpr int kChunkSteps = kChunk / kDepth, kTiles = Shape::kWaveTiles;

 public:
  static constexpr int kTurns = Shape::kStepChunks / kGroups / Shape::kUnpackedChunks;
  static constexpr int kTurnSteps = Shape::kUnpackedChunks * kChunkSteps;
  using Operands = Operand<typename Weights::Element>[kTiles][kTurnSteps];

  KVFUSE_DEVICE Unpacker(Slots& slots, const Stretch& stretch) : slots_(slots) {
#pragma unroll
    for (int n = 0; n < kTiles * kHeldRows; ++n)
      rows_[n] = weight_row<Form, Shape>(stretch, column(0) + n * kRowLanes);
  }

  KVFUSE_DEVICE void unpack(Operands& to, typename Slots::Turn slot, int step, int turn) {
#pragma unroll
    for (int n = 0; n < Shape::kUnpackedChunks * kTiles; ++n) {
      const int tile = n % kTiles, chunk = turn * Shape::kUnpackedChunks + n / kTiles;
      const int in_run = chunk % Weights::kRunChunks;
      Packed<4> numbers[kHeldRows];
#pragma unroll
      for (int j = 0; j < kHeldRows; ++j) {
        if (in_run == 0) read(tile * kHeldRows + j, slot, step, chunk / Weights::kRunChunks);
        numbers[j] = Weights::unpack(held_[tile * kHeldRows + j], in_run);
      }
#pragma unroll
      for (int i = 0; i < kChunkSteps; ++i)
        to[tile][n / kTiles * kChunkSteps + i] = operand_in<typename Weights::Element>(numbers, i);
    }
  }

 private:
  static KVFUSE_DEVICE unsigned column(int n) {
    return own_tile<Shape>(0) * kSide + row_lane() + n * kRowLanes;
  }

  // 16-bit weights are gathered in the operand's order, so that the inputs can keep theirs.
  KVFUSE_DEVICE typename Slots::Codes codes(int n, int slot, int segment) const {
    const auto run = [&](unsigned in_segment) -> const typename Slots::Codes& {
      return (&slots_.codes(slot, column(0),
                            segment * kGroups + in_segment))[n * kRowLanes * Slots::kRuns];
    };
    if constexpr (Weights::kIsDense && kChunkSteps > 1) {
      Packed<4> gathered;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const unsigned place = place_in_operand(lane_group(), i % (kDepth / 2));
        gathered.words[i] = run(i / (kDepth / 2) * 2 + place / 4).words[place % 4];
      }
      return gathered;
    } else {
      return run(lane_group());
    }
  }

  KVFUSE_DEVICE void read(int n, typename Slots::Turn slot, int step, int segment) {
    constexpr int kBlockRuns = Weights::kBlockSize / (Weights::kRunChunks * kChunk);
    const unsigned run = segment * kGroups + lane_group(), in_row = Slots::run_in_row(step, run);
    const unsigned first = Slots::template Side<0>::first_block(step);
    constexpr int kSteps = Slots::template Side<0>::kSteps;
    const unsigned blocks =
        kSteps * Slots::kRuns % kBlockRuns
            ? in_row / kBlockRuns - first
            : (in_row - step * Slots::kRuns + unsigned(step) % kSteps * Slots::kRuns) / kBlockRuns;
    held_[n] = Weights::run_from(codes(n, slot.slot, segment), first + blocks, [&](int side) {
      return side ? slots_.template side<1>(slot.sides).entry(column(n), rows_[n], step, blocks)
                  : slots_.template side<0>(slot.sides).entry(column(n), rows_[n], step, blocks);
    });
  }

  Slots& slots_;
  unsigned rows_[kTiles * kHeldRows];
  typename Weights::Run held_[kTiles * kHeldRows];
};

// Where products run by themselves, a wave unpacks the next operands meanwhile. It then meets the
// others early in a step, when each has products running, and so one more slot is in use.
template <class Form>
constexpr bool kUnpacksAhead = kAsynchronous<typename Form::Weights::Element>;

template <class Form, class Shape, class Work, class Slots, class Meet>
KVFUSE_DEVICE void multiply_slots(const Work& work, Slots& slots, Meet meet) {
  using Unpacking = Unpacker<Form, Shape>;
  constexpr bool kAhead = kUnpacksAhead<Form>;
  constexpr int kTurns = Unpacking::kTurns;
  static_assert(!kAhead || kTurns % 2 == 0, "two sets of operands take turns");
  typename Slots::Turn slot;
#pragma unroll 1
  for (int taken = 0;; ++taken) {
    const Stretch stretch = work.stretch(taken);
    if (stretch.step == stretch.end_step) return;
    Unpacking unpacker(slots, stretch);
    typename Unpacking::Operands own[2];
    WaveSums<Shape> sums = {};
    if (kAhead) unpacker.unpack(own[0], slot, stretch.step, 0);
#pragma unroll 1
    for (int step = stretch.step; step < stretch.end_step; ++step) {
      const auto next_slot = slot.next(step + 1, step + 1 == stretch.end_step);
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        if (!kAhead) unpacker.unpack(own[turn % 2], slot, step, turn);
        multiply_lines(sums, own[turn % 2], slots.inputs[slot.slot], turn * Unpacking::kTurnSteps,
                       [&] {
                         if (!kAhead) return;
                         const bool is_last = turn + 1 == kTurns;
                         // After a stretch's last step, the result is not used.
                         unpacker.unpack(own[1 - turn % 2], is_last ? next_slot : slot,
                                         is_last ? least(step + 1, stretch.end_step - 1) : step,
                                         (turn + 1) % kTurns);
                         if (turn == 0) meet();
                       });
      }
      if (!kAhead) meet();
      slot = next_slot;
    }
    work.take(stretch, sums);
  }
}

template <class Form, class Shape, class Work>
KVFUSE_DEVICE void multiply_stretches(const Work& work, char* shared) {
  using Loading = Pipeline<Form, Shape, Work, Shape::kSlots - kUnpacksAhead<Form>>;
  constexpr bool kIsCrowded = sizeof(WaveSums<Shape>) >= 96 * sizeof(float);
  auto& slots = StagedSlots<typename Form::Weights, Shape>::in(shared);
  start_next_kernel();
  if constexpr (!Shape::kLoadsApart) {
    Loading pipeline(work, slots);
    multiply_slots<Form, Shape>(work, slots, [&] { pipeline.meet(), pipeline.fill(); });
  } else if (own_wave() >= kWaves) {
    if constexpr (kIsCrowded) give_registers<72>();
    Loading pipeline(work, slots);
    for (bool was_loading = true; pipeline.has_steps(); was_loading = pipeline.is_loading()) {
      pipeline.meet(), pipeline.fill();
      if (was_loading && !pipeline.is_loading() && threadIdx.x == kThreads) work.after_loads();
    }
  } else {
    if constexpr (kIsCrowded) take_registers<216>();
    await_inputs();
    Loading::meet_others();
    multiply_slots<Form, Shape>(work, slots, [] { Loading::meet_others(); });
  }
}

}  // namespace kvfuse

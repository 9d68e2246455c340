// The operands of project_staged in shared memory: slots that take turns, each with a step of the
// depth.
#pragma once

#include "hip/arch/shared_lines.h"
#include "hip/matmul/projection.h"
#include "hip/matmul/wave_tile.h"

namespace kvfuse {

template <int kTileRows, int kLoading, int kTilesOfWave, int kChunksOfStep, int kSlotCount,
          int kChunksAtOnce>
struct StagedShape {
  static constexpr int kRows = kTileRows, kWaveTiles = kTilesOfWave;
  // The usual threads multiply. They load too, unless further ones do only that.
  static constexpr int kLoaders = kLoading ? kLoading : kThreads;
  static constexpr bool kLoadsApart = kLoading;
  static constexpr int kTiles = kWaves * kWaveTiles, kColumns = kTiles * kSide;
  static constexpr int kStepChunks = kChunksOfStep, kSlots = kSlotCount;
  static constexpr int kUnpackedChunks = kChunksAtOnce;  // of a lane, for each of its columns
};

// Steps of one tile of the output, which a block multiplies.
struct Stretch {
  int column_tile, first_row, end_row;
  int step, end_step;  // equal if the block has no more work
  int expert = 0;
  int partial = -1;  // where its sums go, if it is not the tile's whole depth
};

// The row of the weights for a block's column.
template <class Form, class Shape>
KVFUSE_DEVICE unsigned weight_row(const Stretch& stretch, unsigned column) {
  const unsigned tile = stretch.column_tile * Shape::kTiles + column / kSide;
  return stretch.expert * Form::Weights::kOut +
         column_in<typename Form::Epilogue, Shape::kWaveTiles>(tile, column % kSide);
}

// Some steps' part of one of the arrays beside the codes, for each column of a block.
template <class Weights, class Shape, int kWhich>
struct StagedSide {
  static constexpr SideStrip kStrip =
      side_strip(Weights::kIn, Weights::kBlockSize, Shape::kStepChunks, Weights::side_bits(0),
                 Weights::side_bits(kWhich));
  static constexpr int kSteps =
      side_steps(Weights::kBlockSize, Shape::kStepChunks, Weights::side_bits(0));
  static constexpr int kPieces = kStrip.pieces, kPieceBytes = kStrip.piece_bytes;
  static constexpr bool kStartsAligned = kStrip.starts_aligned;
  static constexpr int kBytes = Shape::kColumns * kStrip.bytes();
  using Piece = Packed<kPieceBytes / 4>;

  static KVFUSE_DEVICE unsigned first_block(unsigned step) {
    return step / kSteps * (kSteps * Shape::kStepChunks * kChunk) / Weights::kBlockSize;
  }

  // Never past the piece in which the row ends.
  static KVFUSE_DEVICE const void* source(const WeightParams& weights, Index row, int step, int n) {
    constexpr unsigned kLast = side_offset<Weights>(kWhich, 1u, 0) - 1;
    const unsigned wanted = side_offset<Weights>(kWhich, 0, first_block(step)) + n * kPieceBytes;
    const char* array = static_cast<const char*>(kWhich ? weights.zero_points : weights.scales);
    const Index first = side_offset<Weights>(kWhich, row, 0);
    if (kStartsAligned) return array + least(wanted, kLast + 1 - kPieceBytes) + first;
    return array + ((first + least(wanted, kLast)) & -Index(kPieceBytes));
  }

  KVFUSE_DEVICE Piece& piece(unsigned column, int n) const {
    return reinterpret_cast<Piece*>(memory)[column * kPieces + n];
  }

  // Of the block that lies `blocks` after the strip's first.
  KVFUSE_DEVICE const char* entry(unsigned column, unsigned row, int step, unsigned blocks) const {
    const char* strip = reinterpret_cast<const char*>(&piece(column, 0));
    if (kStartsAligned) return strip + side_offset<Weights>(kWhich, 0u, blocks);
    const unsigned first = side_offset<Weights>(kWhich, row, first_block(step));
    return strip + (side_offset<Weights>(kWhich, row, first_block(step) + blocks) -
                    first / kPieceBytes * kPieceBytes);
  }

  char* memory;
};

// Where a step's operands lie. The sides go round the slots by themselves, and more slowly.
template <class Weights, class Shape>
struct SlotTurn {
  static KVFUSE_DEVICE bool has_new_sides(unsigned step, bool begins_stretch) {
    return step % StagedSide<Weights, Shape, 0>::kSteps == 0 || begins_stretch;
  }

  KVFUSE_DEVICE SlotTurn next(int next_step, bool begins_stretch) const {
    const auto after = [](int slot) { return slot + 1 == Shape::kSlots ? 0 : slot + 1; };
    if (StagedSide<Weights, Shape, 0>::kSteps == 1) return {after(slot), after(slot)};
    return {after(slot), has_new_sides(next_step, begins_stretch) ? after(sides) : sides};
  }

  int slot = 0, sides = 0;
};

template <class Weights, class Shape>
struct StagedSlots {
  using Turn = SlotTurn<Weights, Shape>;
  static constexpr int kLines = Shape::kStepChunks / kLineChunks;
  static constexpr int kRuns = Shape::kStepChunks / Weights::kRunChunks;  // of a column
  using Codes = Packed<Weights::kRunWords>;
  template <int kWhich>
  using Side = StagedSide<Weights, Shape, kWhich>;
  static constexpr int kCodeBytes = Shape::kColumns * kRuns * sizeof(Codes);

  static KVFUSE_DEVICE StagedSlots& in(char* shared) { return aligned_in<StagedSlots>(shared); }

  // Past the end of a row, the last run is multiplied again, by zeros.
  static KVFUSE_DEVICE unsigned run_in_row(unsigned step, unsigned run) {
    constexpr unsigned kRowRuns = Weights::kChunks / Weights::kRunChunks;
    return kRowRuns % kRuns ? least(step * kRuns + run, kRowRuns - 1) : step * kRuns + run;
  }

  // A column's runs change places, so that a wave reads different banks.
  KVFUSE_DEVICE Codes& codes(int slot, unsigned column, unsigned run) {
    const unsigned moved = run ^ (column % 2 * 4 | column / 2 % 4) % kRuns;
    return reinterpret_cast<Codes*>(weights[slot])[column * kRuns + moved];
  }

  template <int kWhich>
  KVFUSE_DEVICE Side<kWhich> side(int slot) {
    return {weights[slot] + kCodeBytes + kWhich * Side<0>::kBytes};
  }

  SharedLines<typename Weights::Element, Shape::kRows> inputs[Shape::kSlots][kLines];
  alignas(16) char weights[Shape::kSlots][kCodeBytes + Side<0>::kBytes + Side<1>::kBytes];
};

}  // namespace kvfuse

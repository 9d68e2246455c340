// How the kernels for a few rows on matrix units read weights: once, as they are stored, straight
// into registers. A block has adjacent tiles of columns, each so many pieces deep. All its pieces
// make one line, of which each wave takes an equal share, so no width or depth leaves a wave idle.
#pragma once

#include "hip/arch/tile.h"
#include "hip/matmul/projection.h"

namespace kvfuse {

template <bool kLight, int kBlockThreads, int kBlockTiles, int kWavePieces, int kPiecesTogether,
          int kPiecesInFlight>
struct StreamShape {
  static constexpr bool kIsLight = kLight;  // see Tuning::is_light
  static constexpr int kThreads = kBlockThreads, kWaves = kThreads / kWave, kTiles = kBlockTiles;
  static constexpr int kShare = kWavePieces, kInFlight = kPiecesInFlight;
  // It divides the share, the pieces in flight and a tile's: so many have their tile in common.
  static constexpr int kTogether = kPiecesTogether;
};

// A lane's sums of some of a tile's pieces.
template <int kCount>
struct alignas(least(4 * kCount, 16)) Totals {
  float at[kCount];
};

// One of a tile's pieces: a constant number after one that others are counted from too.
struct PieceAt {
  KVFUSE_DEVICE unsigned number() const { return first + later; }

  unsigned first;
  int later;
};

// A tile has Reader::kPieces. Reader::fetch(held, tile, piece) loads one's weights into a
// Reader::Held, and Reader::fetch_inputs(held, piece) whatever has to wait for the stage before.
template <class Reader, class Shape>
class WeightStream {
  static constexpr unsigned kPieces = Reader::kPieces, kShare = Shape::kShare;
  static constexpr int kInFlight = Shape::kInFlight, kTogether = Shape::kTogether;
  using Own = typename Reader::Totals;

 public:
  // What a wave has of a tile lies at the sum of their numbers.
  using Shares = Own[stream_shares(Shape::kWaves, kShare, kPieces)][kWave];

  KVFUSE_DEVICE explicit WeightStream(const Reader& reader) : reader_(reader) {}

  static KVFUSE_DEVICE int tile_at(int in_block) {
    return own_block().x * Shape::kTiles + in_block;
  }

  template <int kBegin = 0, int kEnd = kInFlight>
  KVFUSE_DEVICE void start() {
#pragma unroll
    for (int n = kBegin; n < kEnd; ++n) fetch(wave_ * kShare, n);
  }

  // `multiply(totals, held, piece)` adds a piece's products. `after_loads` runs once all have
  // begun.
  template <class Multiply, class After>
  KVFUSE_DEVICE void run(Shares& shares, Multiply multiply, After after_loads) {
    constexpr int kRest = kShare % kInFlight;
    Own totals{};
    const auto take = [&](unsigned first, int n, bool is_last) {
      const Position at = position(first, n);
      multiply(totals, held_[n % kInFlight], at.piece.number());
      if ((n + 1) % kTogether == 0 && (is_last || at.piece.number() == kPieces - 1))
        shares[wave_ + at.tile][own_lane()] = totals, totals = {};
    };
    unsigned first = wave_ * kShare;
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) fetch_inputs(first, n);
    keep_order();
#pragma unroll 1
    for (int round = 1; round < kShare / kInFlight; ++round, first += kInFlight) {
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) take(first, n, false), replace(first, n, kInFlight);
    }
#pragma unroll
    for (int n = 0; n < kInFlight + kRest; ++n) {
      if (n == kRest) after_loads();
      take(first, n, n + 1 == kInFlight + kRest);
      if (n < kRest) replace(first, n, kRest);
    }
  }

  // After `run` and a barrier.
  static KVFUSE_DEVICE Own totals_of(const Shares& shares, unsigned tile) {
    const unsigned first = tile * kPieces / kShare, last = (tile * kPieces + kPieces - 1) / kShare;
    Own totals{};
#pragma unroll
    for (unsigned n = 0; n < least<unsigned>(parts_of(kPieces, kShare) + 1, Shape::kWaves); ++n) {
      const Own share = shares[least(first + n, last) + tile][own_lane()];
#pragma unroll
      for (unsigned i = 0; i < sizeof(Own) / sizeof(float); ++i)
        totals.at[i] += first + n <= last ? share.at[i] : 0;
    }
    return totals;
  }

  // Waves take the block's tiles in turn. `prepare` has been called for each one's first.
  template <class Prepare, class Finish>
  KVFUSE_DEVICE void each_tile(const Shares& shares, Prepare prepare, Finish finish) const {
    __syncthreads();
#pragma unroll 1
    for (int tile = wave_; tile < Shape::kTiles; tile += Shape::kWaves) {
      finish(tile_at(tile), totals_of(shares, tile));
      if (Shape::kTiles <= Shape::kWaves) return;
      if (tile + Shape::kWaves < Shape::kTiles) prepare(tile_at(tile + Shape::kWaves));
    }
  }

  template <class Prepare>
  KVFUSE_DEVICE void prepare_first_tile(Prepare prepare) const {
    if (wave_ < Shape::kTiles) prepare(tile_at(wave_));
  }

 private:
  struct Position {
    unsigned tile;
    PieceAt piece;
  };

  static KVFUSE_DEVICE Position position(unsigned first, int n) {
    const unsigned group = first / kTogether + n / kTogether, groups = kPieces / kTogether;
    return {group / groups, {group % groups * kTogether, n % kTogether}};
  }

  // Memory is faster with a row's adjacent lines asked for together. So the first `count` pieces
  // are replaced in bursts, each after its last one has been taken.
  KVFUSE_DEVICE void replace(unsigned first, int taken, int count) {
    constexpr int kLong = kTuning.burst_pieces;
    constexpr int kBurst = kInFlight > kLong && kInFlight % kLong ? kLong / 2 : kLong;
    if ((taken + 1) % kBurst && taken + 1 < count) return;
#pragma unroll
    for (int n = 0; n < kBurst; ++n) {
      const int next = taken / kBurst * kBurst + n + kInFlight;
      if (n <= taken % kBurst) fetch(first, next), fetch_inputs(first, next);
    }
    keep_order();
  }

  // A share that runs past the block's tiles reads the last again, for sums that nobody adds.
  KVFUSE_DEVICE void fetch(unsigned first, int n) {
    const Position at = position(first, n);
    const bool may_overrun = Shape::kWaves * kShare > Shape::kTiles * kPieces;
    const unsigned tile = may_overrun ? least<unsigned>(at.tile, Shape::kTiles - 1) : at.tile;
    reader_.fetch(held_[n % kInFlight], tile_at(tile), at.piece);
  }
  KVFUSE_DEVICE void fetch_inputs(unsigned first, int n) {
    reader_.fetch_inputs(held_[n % kInFlight], position(first, n).piece.number());
  }

  const Reader& reader_;
  const int wave_ = own_wave();
  typename Reader::Held held_[kInFlight];
};

// The same run of a few columns.
template <class Weights>
struct HeldRuns {
  // Past the end of a row, the last run is multiplied again, by zeros.
  template <int kPieceRuns, class RowOf>
  static KVFUSE_DEVICE HeldRuns at(const WeightParams& weights, PieceAt piece, int in_piece,
                                   RowOf row_of) {
    constexpr int kRuns = Weights::kChunks / Weights::kRunChunks;
    int run = piece.first * kPieceRuns + in_piece, later = piece.later * kPieceRuns;
    if (kRuns % kPieceRuns) run = least(run + later, kRuns - 1), later = 0;
    HeldRuns held;
#pragma unroll
    for (int j = 0; j < kHeldRows; ++j)
      held.of[j] =
          Weights::template fetch_run<kPieceRuns == kOneRowRuns>(weights, row_of(j), run, later);
    return held;
  }

  typename Weights::Run of[kHeldRows];
};

}  // namespace kvfuse

// A wave's tile of 16 columns, of which the later 8 are the second ones of the epilogue's pairs. A
// wave with kTiles of them deals its pairs among them in turn, so that a lane's are adjacent.
#pragma once

#include "hip/arch/tile.h"
#include "hip/matmul/epilogue.h"

namespace kvfuse {

constexpr int kWavePairs = kSide / 2;

template <class Epilogue, int kTiles = 1>
KVFUSE_DEVICE int column_in(unsigned tile, unsigned place) {
  const unsigned pair = (tile / kTiles * kWavePairs + place % kWavePairs) * kTiles + tile % kTiles;
  return Epilogue::column(least<unsigned>(pair, Epilogue::kPairs - 1), place / kWavePairs);
}

// A lane's whole pairs, in up to kRows rows. Where two lanes hold a pair, each takes half of its
// rows.
template <int kTiles, int kRows = kSide>
struct LanePairs {
  static constexpr int kOwn = kDepth * kHeldRows / 2 * kRows / kSide;

  static KVFUSE_DEVICE int side() { return kHeldRows == 2 ? 0 : row_lane() / kWavePairs; }
  static KVFUSE_DEVICE int first(int wave) {
    return (wave * kWavePairs + row_lane() % kWavePairs) * kTiles;
  }
  static constexpr int later(int n) { return column_of(0, kHeldRows == 2 ? n : 2 * n); }
  static KVFUSE_DEVICE int row(int n) { return column_of(lane_group(), side()) + later(n); }

  // Calls `use(n, sums)` for the n-th row. `of_tile(t)` are a tile's sums.
  template <class OfTile, class Use>
  static KVFUSE_DEVICE void each_row(OfTile of_tile, Use use) {
#pragma unroll
    for (int n = 0; n < kOwn; ++n) {
      PairSums<kTiles> pairs;
#pragma unroll
      for (int t = 0; t < kTiles; ++t) {
        const Sums<>& sums = of_tile(t);
        if constexpr (kHeldRows == 2) {
          pairs[t][0] = sums.at[0][n], pairs[t][1] = sums.at[kHeldRows - 1][n];
        } else {
          const float even = sums.at[0][2 * n], odd = sums.at[0][2 * n + 1];
          const float other = exchange(side() ? even : odd, lane_of(kWavePairs, 0));
          pairs[t][0] = side() ? other : even, pairs[t][1] = side() ? odd : other;
        }
      }
      use(n, pairs);
    }
  }
};

// Puts the sums of the `wave`-th kTiles tiles through the epilogue.
template <class Epilogue, int kTiles, int kRows = kSide>
class TileEnd {
  using Own = LanePairs<kTiles, kRows>;

 public:
  KVFUSE_DEVICE void prepare(const ProjectParams& p, int wave, int first_row, int end_row) {
#pragma unroll
    for (int n = 0; n < Own::kOwn; ++n)
      ends_[n].prepare(p, least(first_row + Own::row(n), end_row - 1), Own::first(wave));
  }

  template <class OfTile>
  KVFUSE_DEVICE void finish(const ProjectParams& p, int wave, int first_row, int end_row,
                            OfTile of_tile) {
    Own::each_row(of_tile, [&](int n, const PairSums<kTiles>& sums) {
      if (first_row + Own::row(n) < end_row)
        ends_[n].finish(p, first_row + Own::row(n), Own::first(wave), sums);
    });
  }

 private:
  PairsEnd<Epilogue, kTiles> ends_[Own::kOwn];
};

}  // namespace kvfuse

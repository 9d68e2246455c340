// Projections of more than a few rows. Blocks take whole tiles in turn. The tiles that would leave
// many blocks idle at the end are cut into equal stripes instead, which finish_stripes.h adds up.
#pragma once

#include "hip/matmul/arrange_lines.h"
#include "hip/matmul/staged_product.h"

namespace kvfuse {

// Tiles that share their weights are neighbours, so that they run together.
KVFUSE_DEVICE Stretch whole_tile(const ProjectParams& p, unsigned tile, int tile_rows) {
  const unsigned row_tiles = p.stripes.row_tiles;
  const int first_row = tile % row_tiles * tile_rows;
  return {int(tile / row_tiles), first_row, least(first_row + tile_rows, p.rows), 0,
          p.stripes.steps};
}

// All blocks end their tiles together, and a residual would then keep them waiting for memory.
template <class Bias, class Part>
KVFUSE_DEVICE void prefetch_operands(const StoreEpilogue<Cell<Bias, Part>>*, const ProjectParams& p,
                                     int row, int column, int count) {
  Part::prefetch(p.sinks[0], Index(row) * Part::kWidth + column,
                 least(count, Part::kWidth - column));
}
KVFUSE_DEVICE void prefetch_operands(const void*, const ProjectParams&, int, int, int) {}

template <class Form, class Shape>
struct StripedWork {
  static constexpr bool kIsKnownEarly = true;

  KVFUSE_DEVICE const WeightParams& weights() const { return p.weights; }
  KVFUSE_DEVICE const void* inputs() const { return p.arranged; }

  KVFUSE_DEVICE Stretch stretch(int taken) const {
    constexpr int kSteps = parts_of(Form::Weights::kChunks, Shape::kStepChunks);
    const Stripes& stripes = p.stripes;
    const int block = own_block().x, tile = block + taken * grid_size().x;
    if (tile < stripes.whole_tiles) return whole_tile(p, tile, Shape::kRows);
    const int first = block * stripes.stripe_steps;
    const int cut = first / kSteps + (taken - stripes.whole_rounds);
    if (cut >= stripes.cut_tiles || taken < stripes.whole_rounds) return {};
    Stretch stretch = whole_tile(p, stripes.whole_tiles + cut, Shape::kRows);
    stretch.step = most(first - cut * kSteps, 0);
    stretch.end_step = most(least(first + stripes.stripe_steps - cut * kSteps, kSteps), 0);
    stretch.partial = block + cut;
    return stretch;
  }

  // By the loaders, some steps before `take`.
  KVFUSE_DEVICE void get_ready(int taken) const {
    const Stretch own = stretch(taken);
    const int row = own.first_row + threadIdx.x % Shape::kLoaders;
    if (own.partial < 0 && row < own.end_row)
      prefetch_operands(static_cast<typename Form::Epilogue*>(nullptr), p, row,
                        own.column_tile * Shape::kColumns, Shape::kColumns);
  }

  // By one loader.
  KVFUSE_DEVICE void after_loads() const {
    for (const Prefetch& range : p.prefetches.working) prefetch_share(range);
  }

  KVFUSE_DEVICE void take(const Stretch& stretch, WaveSums<Shape>& sums) const {
    if (stretch.partial < 0)
      return finish_stretch<typename Form::Epilogue, Shape>(p, stretch, sums);
    using Own = LanePairs<Shape::kWaveTiles>;
    float* const first = static_cast<float*>(p.sums) +
                         ((stretch.partial * Shape::kRows + Own::row(0)) * Shape::kColumns +
                          2 * Own::first(threadIdx.x / kWave));
#pragma unroll
    for (int i = 0; i < Shape::kRows / kSide; ++i) {
      if (stretch.first_row + i * kSide >= stretch.end_row) break;
      Own::each_row([&](int t) { return sums[t][i]; },
                    [&](int n, const auto& pairs) {
                      float run[2 * Shape::kWaveTiles];
#pragma unroll
                      for (int c = 0; c < 2 * Shape::kWaveTiles; ++c) run[c] = pairs[c / 2][c % 2];
                      store_run<float>(first, (i * kSide + Own::later(n)) * Shape::kColumns, run);
                    });
    }
  }

  const ProjectParams& p;
};

template <class Form, class Shape>
KVFUSE_DEVICE void project_staged(const ProjectParams& p, char* shared) {
  multiply_stretches<Form, Shape>(StripedWork<Form, Shape>{p}, shared);
}

}  // namespace kvfuse

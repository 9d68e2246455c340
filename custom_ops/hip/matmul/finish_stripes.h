// Adds up the stripes of project_staged's cut tiles, always in the same order, and ends the
// product.
#pragma once

#include "hip/matmul/project_staged.h"

namespace kvfuse {

// One place of a cut tile, in each stripe that has steps of it.
class PartialSums {
 public:
  PartialSums() = default;

  KVFUSE_DEVICE PartialSums(const ProjectParams& p, unsigned cut, unsigned row, unsigned column) {
    const Stripes& stripes = p.stripes;
    const unsigned first = cut * stripes.steps / stripes.stripe_steps;
    count_ = ((cut + 1) * stripes.steps - 1) / stripes.stripe_steps + 1 - first;
    first_ = ((first + cut) * stripes.tile_rows + row) * stripes.tile_columns + column;
  }

  KVFUSE_DEVICE int count() const { return count_; }

  // Those of kAtOnce stripes, with their loads in flight together.
  template <int kAtOnce, int kCount>
  KVFUSE_DEVICE void add(const ProjectParams& p, int begin, float (&sums)[kCount]) const {
    const int stride = p.stripes.tile_rows * p.stripes.tile_columns;
    float loaded[kAtOnce][kCount];
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n)
      load_run<float>(p.sums, first_ + least(begin + n, count_ - 1) * stride, loaded[n]);
#pragma unroll
    for (int n = 0; n < kAtOnce * kCount; ++n)
      sums[n % kCount] += begin + n / kCount < count_ ? loaded[n / kCount][n % kCount] : 0;
  }

 private:
  int first_, count_;
};

// A row of the grid takes a cut tile, and a thread kFinishedPairs of one row.
template <class Epilogue>
KVFUSE_DEVICE void finish_stripes(const ProjectParams& p) {
  constexpr int kAtOnce = 5;
  const Stripes& stripes = p.stripes;
  const unsigned cut = own_block().y, place = unsigned(global_thread()) * 2 * kFinishedPairs;
  const unsigned in_tile = place / stripes.tile_columns, column = place % stripes.tile_columns;
  const Stretch tile = whole_tile(p, stripes.whole_tiles + cut, stripes.tile_rows);
  const int row = tile.first_row + in_tile,
            pair = (tile.column_tile * stripes.tile_columns + column) / 2;
  const PartialSums partials(p, cut, in_tile, column);
  start_next_kernel();
  await_inputs();
  if (row >= tile.end_row) return;
  PairsEnd<Epilogue, kFinishedPairs> end;
  end.prepare(p, row, pair);
  float sums[2 * kFinishedPairs] = {};
#pragma unroll 1
  for (int begin = 0; begin < partials.count(); begin += kAtOnce)
    partials.add<kAtOnce>(p, begin, sums);
  end.finish(p, row, pair, {{sums[0], sums[1]}, {sums[2], sums[3]}});
}

// The same for one float output with all its tiles cut, and then arrange_lines for its Reader's
// weights and Norm, which `p.in` and `p.arranged` describe. One block a row.
template <class Cell, class Reader, class Norm>
KVFUSE_DEVICE void finish_into_lines(const ProjectParams& p) {
  using Row = NormedRow<Norm, Reader::kChunks>;
  constexpr int kAtOnce = parts_of(8, Row::kOwn);
  const Stripes& stripes = p.stripes;
  const unsigned row = own_block().x;
  start_next_kernel();
  const Row normed(p.in);
  PartialSums partials[Row::kOwn];
  int most_stripes = 0;
  Row::each([&](int n, unsigned chunk) {
    const unsigned cut =
        chunk * kChunk / stripes.tile_columns * stripes.row_tiles + row / stripes.tile_rows;
    partials[n] = {p, cut, row % stripes.tile_rows, chunk * kChunk % stripes.tile_columns};
    most_stripes = most(most_stripes, partials[n].count());
  });
  await_inputs();
  typename Cell::template Run<kChunk> runs[Row::kOwn];
  Row::each([&](int n, int chunk) { runs[n].prepare(p, row, chunk * kChunk); });
  float x[Row::kOwn][kChunk] = {};
#pragma unroll 1
  for (int begin = 0; begin < most_stripes; begin += kAtOnce)
    Row::each([&](int n, int) { partials[n].template add<kAtOnce>(p, begin, x[n]); });
  Row::each([&](int n, int chunk) { runs[n].finish(p, row, chunk * kChunk, x[n]); });
  Lines<Reader>::write_row(p.arranged, row, normed, x);
}

}  // namespace kvfuse

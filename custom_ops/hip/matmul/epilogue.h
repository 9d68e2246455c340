// What ends a projection. An epilogue owns pairs of columns, because gating and rotary embedding
// both combine two. While the product still runs, `prepare` loads its operands, and then `aim` uses
// them to find where the result goes.
//
// `Adjacent<2>` is the same for an even pair and the next, if `kJoinsPairs`. It stores them
// together: memory takes twice as long over stores that fill only part of a sector.
#pragma once

#include "hip/cache/append.h"
#include "hip/core/pointwise.h"
#include "hip/matmul/params.h"

namespace kvfuse {

// One of a Project's outputs.
template <int kPartWidth, class Sink>
struct Part : Sink {
  static constexpr int kWidth = kPartWidth;
};

// A row's columns, which go through the bias and the sink of the part that they lie in.
template <class Bias, class... Parts>
struct Cell {
  static constexpr int kColumns = (Parts::kWidth + ...);
  static constexpr bool has_runs_of(int count) { return ((Parts::kWidth % count == 0) && ...); }

  // Adjacent ones of one part, from a multiple of kCount on.
  template <int kCount>
  struct Run {
    KVFUSE_DEVICE void prepare(const ProjectParams& p, int row, int column) {
      load_run<Bias>(p.bias, column, bias);
      in_part(p, row, column, [&](auto part, const SinkParams& sink, Index element, int channel) {
        part.fetch(fetched, sink, element, channel);
      });
    }

    KVFUSE_DEVICE float result(const ProjectParams& p, int column, float sum) const {
      in_part(p, 0, column, [&](auto part, const SinkParams&, Index, int) {
        sum = part.result(fetched, 0, sum + bias[0]);
      });
      return sum;
    }

    // `sums` become the results.
    KVFUSE_DEVICE void finish(const ProjectParams& p, int row, int column,
                              float (&sums)[kCount]) const {
      in_part(p, row, column, [&](auto part, const SinkParams& sink, Index element, int) {
#pragma unroll
        for (int n = 0; n < kCount; ++n) sums[n] = part.result(fetched, n, sums[n] + bias[n]);
        store_run<typename decltype(part)::Output>(sink.output, element, sums);
      });
    }

    float bias[kCount];
    Fetched<kCount> fetched;
  };

 private:
  template <class Visit>
  static KVFUSE_DEVICE void in_part(const ProjectParams& p, int row, int column, Visit visit) {
    from_part<0, Parts...>(p, row, column, visit);
  }

  // With an index that is not constant from the start, AMD's compiler copies `p`, and then takes
  // its pointers for flat ones.
  template <int kIndex, class First, class... Others, class Visit>
  static KVFUSE_DEVICE void from_part(const ProjectParams& p, int row, int column, Visit visit) {
    const SinkParams sink = p.sinks[kIndex];
    if (sizeof...(Parts) == 1 || unsigned(column) < First::kWidth)
      visit(First{}, sink, Index(row) * First::kWidth + column, column);
    if constexpr (sizeof...(Others) > 0)
      from_part<kIndex + 1, Others...>(p, row, column - First::kWidth, visit);
  }
};

// Of kCount adjacent pairs.
template <int kCount>
using PairSums = float[kCount][2];

template <class Cell, int kCount = 1>
struct StoreEpilogue {
  static constexpr int kPairs = parts_of(Cell::kColumns, 2);
  static constexpr bool kJoinsPairs = Cell::has_runs_of(4);
  template <int kOther>
  using Adjacent = StoreEpilogue<Cell, kOther>;

  // An odd last column is paired with itself.
  static KVFUSE_DEVICE int column(int pair, int side) {
    return least(2 * pair + side, Cell::kColumns - 1);
  }

  KVFUSE_DEVICE void prepare(const ProjectParams& p, int row, int pair) {
#pragma unroll
    for (int n = 0; n < kRuns; ++n) runs[n].prepare(p, row, column(pair, n));
  }
  KVFUSE_DEVICE void aim(const ProjectParams&, int, int) {}

  KVFUSE_DEVICE void finish(const ProjectParams& p, int row, int pair,
                            const PairSums<kCount>& sums) const {
#pragma unroll
    for (int n = 0; n < kRuns; ++n) {
      float run[kRun];
#pragma unroll
      for (int i = 0; i < kRun; ++i) run[i] = sums[i / 2][n + i % 2];
      runs[n].finish(p, row, column(pair, n), run);
    }
  }

  static constexpr int kRuns = Cell::has_runs_of(2) ? 1 : 2, kRun = 2 * kCount / kRuns;
  typename Cell::template Run<kRun> runs[kRuns];
};

// One formula of both halves of the result, as in a gated MLP.
template <class Bias, class Part, int kCount = 1>
struct GateEpilogue {
  static constexpr int kPairs = Part::kWidth;
  static constexpr bool kJoinsPairs = kPairs % 2 == 0;
  template <int kOther>
  using Adjacent = GateEpilogue<Bias, Part, kOther>;
  using Output = typename Part::Output;

  static KVFUSE_DEVICE int column(int pair, int side) { return pair + side * kPairs; }

  KVFUSE_DEVICE void prepare(const ProjectParams& p, int row, int pair) {
    for (int side = 0; side < 2; ++side) load_run<Bias>(p.bias, column(pair, side), bias[side]);
    Part::fetch(fetched, p.sinks[0], Index(row) * kPairs + pair, pair);
  }
  KVFUSE_DEVICE void aim(const ProjectParams&, int, int) {}

  KVFUSE_DEVICE float result(int n, const float (&sums)[2]) const {
    return Part::result(fetched, n, sums[0] + bias[0][n], sums[1] + bias[1][n]);
  }

  KVFUSE_DEVICE void finish(const ProjectParams& p, int row, int pair,
                            const PairSums<kCount>& sums) const {
    float results[kCount];
#pragma unroll
    for (int n = 0; n < kCount; ++n) results[n] = result(n, sums[n]);
    store_run<Output>(p.sinks[0].output, Index(row) * kPairs + pair, results);
  }

  float bias[2][kCount];
  Fetched<kCount> fetched;
};

// A gate that may store its result in the Order in which the next projection reads it. Its pairs
// are numbered in that order too, so that adjacent ones stay so.
template <class Gate, class Order, int kCount = 1>
struct Arranging {
  static constexpr int kPairs = Gate::kPairs;
  static constexpr bool kJoinsPairs = true;
  template <int kOther>
  using Adjacent = Arranging<Gate, Order, kOther>;

  static KVFUSE_DEVICE int column(int pair, int side) {
    return Gate::column(Order::declared(pair), side);
  }

  KVFUSE_DEVICE void prepare(const ProjectParams& p, int row, int pair) {
#pragma unroll
    for (int n = 0; n < kCount; ++n) gates[n].prepare(p, row, Order::declared(pair + n));
  }
  KVFUSE_DEVICE void aim(const ProjectParams&, int, int) {}

  KVFUSE_DEVICE void finish(const ProjectParams& p, int row, int pair,
                            const PairSums<kCount>& sums) const {
    using Output = typename Gate::Output;
    float results[kCount];
#pragma unroll
    for (int n = 0; n < kCount; ++n) results[n] = gates[n].result(0, sums[n]);
    if (p.arranges_output)
      return store_run<Output>(p.sinks[0].output, Order::element(p.rows, kPairs, row, pair),
                               results);
#pragma unroll
    for (int n = 0; n < kCount; ++n)
      store<Output>(p.sinks[0].output, Index(row) * kPairs + Order::declared(pair + n), results[n]);
  }

  Gate gates[kCount];
};

// Rotates Q and K, and puts K and V straight into their slot.
template <class Cell, class Layout, int kCount = 1>
struct CacheEpilogue {
  static constexpr int kHeadPairs = Layout::kSize / 2, kPairs = Layout::kHeads * kHeadPairs;
  static constexpr bool kJoinsPairs = Layout::kRotaryPairs % 2 == 0;
  template <int kOther>
  using Adjacent = CacheEpilogue<Cell, Layout, kOther>;

  static KVFUSE_DEVICE int column(int pair, int side) {
    return pair / kHeadPairs * Layout::kSize + Layout::channel(pair % kHeadPairs, side);
  }

  KVFUSE_DEVICE void prepare(const ProjectParams& p, int row, int pair) {
    const int head = pair / kHeadPairs;
    permit = Layout::permit(p.cache, row);
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      cells[i / 2][i % 2].prepare(p, row, column(pair + i / 2, i % 2));
      units[i / 2][i % 2] =
          Layout::units(p.cache, head, Layout::channel(pair % kHeadPairs + i / 2, i % 2));
    }
    if (Layout::rotates(head, pair % kHeadPairs)) {
      const Index angle = Index(row) * Layout::kRotaryPairs + pair % kHeadPairs;
      load_run<float>(p.cache.cos, angle, cos), load_run<float>(p.cache.sin, angle, sin);
    }
  }

  KVFUSE_DEVICE void aim(const ProjectParams& p, int row, int pair) {
    destination = Layout::destination(p.cache, permit, row, pair / kHeadPairs);
  }

  KVFUSE_DEVICE void finish(const ProjectParams& p, int, int pair,
                            const PairSums<kCount>& sums) const {
    const int head = pair / kHeadPairs, in_head = pair % kHeadPairs;
    const bool rotates = Layout::rotates(head, in_head);
    float apart[2][kCount], together[2 * kCount];
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const float a = cells[n][0].result(p, column(pair + n, 0), sums[n][0]);
      const float b = cells[n][1].result(p, column(pair + n, 1), sums[n][1]);
      together[2 * n] = apart[0][n] = units[n][0](rotates ? a * cos[n] - b * sin[n] : a);
      together[2 * n + 1] = apart[1][n] = units[n][1](rotates ? b * cos[n] + a * sin[n] : b);
    }
    Layout::store_head(destination, head, [&](auto type) {
      if (!Layout::is_split(in_head))
        return store_run<decltype(type)>(destination, 2 * in_head, together);
#pragma unroll
      for (int side = 0; side < 2; ++side)
        store_run<decltype(type)>(destination, Layout::channel(in_head, side), apart[side]);
    });
  }

  typename Layout::Permit permit;
  void* destination;
  typename Cell::template Run<1> cells[kCount][2];
  typename Layout::Units units[kCount][2];
  float cos[kCount] = {}, sin[kCount] = {};
};

// kCount adjacent pairs of a row, from a multiple of that on. Some may lie past the last.
template <class Epilogue, int kCount>
class PairsEnd {
  static constexpr int kJoined = Epilogue::kJoinsPairs ? kCount : 1;

 public:
  KVFUSE_DEVICE void prepare(const ProjectParams& p, int row, int pair) {
#pragma unroll
    for (int n = 0; n < kCount; n += kJoined)
      epilogues_[n / kJoined].prepare(p, row, least(pair + n, Epilogue::kPairs - kJoined));
  }

  KVFUSE_DEVICE void finish(const ProjectParams& p, int row, int pair,
                            const PairSums<kCount>& sums) {
#pragma unroll
    for (int n = 0; n < kCount; n += kJoined) {
      if (pair + n >= Epilogue::kPairs) return;
      PairSums<kJoined> joined;
#pragma unroll
      for (int i = 0; i < 2 * kJoined; ++i) joined[i / 2][i % 2] = sums[n + i / 2][i % 2];
      epilogues_[n / kJoined].aim(p, row, pair + n);
      epilogues_[n / kJoined].finish(p, row, pair + n, joined);
    }
  }

 private:
  typename Epilogue::template Adjacent<kJoined> epilogues_[kCount / kJoined];
};

}  // namespace kvfuse

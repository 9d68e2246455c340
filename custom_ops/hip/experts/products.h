// Experts' products are Project's kernels. A row of the grid finds its expert and its inputs, and
// then runs one of them as if it were the only projection.
#pragma once

#include "hip/experts/groups.h"
#include "hip/experts/route.h"
#include "hip/matmul/project_one.h"
#include "hip/matmul/project_streamed.h"
#include "hip/matmul/staged_product.h"

namespace kvfuse {

struct ExpertProjection : ProjectParams {
  const int* choices;  // of its rows, if it is a group's
};

// Stores each row's results as those of its choice.
template <class Epilogue, bool kGrouped>
struct ByChoice : Epilogue {
  template <int kCount>
  using Adjacent = ByChoice<typename Epilogue::template Adjacent<kCount>, kGrouped>;

  KVFUSE_DEVICE void prepare(const ProjectParams& p, int row, int pair) {
    choice = kGrouped ? static_cast<const ExpertProjection&>(p).choices[row] : own_block().y;
    Epilogue::prepare(p, choice, pair);
  }
  template <int kCount>
  KVFUSE_DEVICE void finish(const ProjectParams& p, int, int pair,
                            const PairSums<kCount>& sums) const {
    Epilogue::finish(p, choice, pair, sums);
  }

  int choice;
};

template <class Weights, class Bias>
KVFUSE_DEVICE ExpertProjection projection_by(const ExpertParams& p, int expert) {
  const Index first_row = Index(expert) * Weights::kOut;
  ExpertProjection own{};
  own.weights = Weights::from_row(p.weights, first_row);
  own.bias = static_cast<const Bias*>(p.bias) + first_row;
  own.sinks[0] = p.sinks[0], own.sinks[1] = p.sinks[1];
  return own;
}

// The block's. Router is None if the experts are given. Otherwise each block routes its token for
// itself, which is faster than waiting for a kernel that does, and one of the token's also stores
// Route's outputs.
template <class Router>
KVFUSE_DEVICE int chosen_expert(const ExpertParams& p) {
  const int choice = own_block().y;
  if constexpr (kPresent<Router>) {
    __shared__ int expert;
    if (own_wave() == 0) {
      const int place = choice % Router::kChoices;
      Router router(p.route, choice / Router::kChoices);
      const int chosen = router.choose(place + 1);
      if (own_lane() == place) expert = chosen;
      if (place + 1 == Router::kChoices && own_block().x == 0) router.publish(chosen);
    }
    __syncthreads();
    return uniform(expert);
  } else {
    return uniform(checked_expert(p.choices, choice, p.choices.id(choice)));
  }
}

// For a few tokens: a row of the grid takes one choice, as project_one would.
template <class Form, class Shape, class Bias, class Router>
KVFUSE_DEVICE void project_choices(const ExpertParams& p, char* memory = nullptr) {
  using Weights = typename Form::Weights;
  using Reader = OneRowReader<Form>;
  auto& shared = OneRowShared<Reader, Shape>::in(memory);
  const NormedRow<typename Form::Norm, Weights::kChunks, Shape::kThreads> row(p.in);
  await_inputs_then_start_next();
  // Loads come back in order, so the input's go before the weights'.
  const auto x = row.template load<typename Form::Input>(p.in.x, own_block().y / p.choices_of_row);
  const ExpertProjection own = projection_by<Weights, Bias>(p, chosen_expert<Router>(p));
  const Reader reader{{}, own.weights};
  WeightStream<Reader, Shape> stream(reader);
  typename Form::Epilogue epilogue;
  const auto prepare = [&](int tile) {
    if (Reader::finishes(tile)) epilogue.prepare(own, 0, Reader::own_pair(tile));
  };
  stream.start(), keep_order();
  Reader::template arrange<1>(shared.inputs, row, x);
  stream.prepare_first_tile(prepare);

  shared.multiply(stream);
  stream.each_tile(shared.shares, prepare,
                   [&](int tile, auto totals) { Reader::finish(epilogue, own, 0, tile, totals); });
}

// The same in float32, for given experts.
template <class Form, class Shape, class Bias>
KVFUSE_DEVICE void project_float_choices(const ExpertParams& p) {
  using Weights = typename Form::Weights;
  Form::Norm::template prefetch_constants<Weights::kIn>(p.in);
  await_inputs();
  ExpertProjection own = projection_by<Weights, Bias>(p, chosen_expert<None>(p));
  own.in = p.in;
  own.in.x = static_cast<const typename Form::Input*>(p.in.x) +
             Index(own_block().y / p.choices_of_row) * Weights::kIn;
  own.rows = 1;
  project_streamed<Form, Shape>(own);
}

// For more, on matrix units: blocks take the groups' tiles in turn.
template <class Form, class Shape, class Bias>
struct GroupedWork {
  static constexpr bool kIsKnownEarly = false;

  KVFUSE_DEVICE const WeightParams& weights() const { return p.weights; }
  KVFUSE_DEVICE const void* inputs() const { return p.arranged; }

  KVFUSE_DEVICE Stretch stretch(int taken) const {
    constexpr int kColumnTiles = parts_of(Form::Epilogue::kPairs, Shape::kTiles * kWavePairs);
    constexpr int kSteps = parts_of(Form::Weights::kChunks, Shape::kStepChunks);
    const int tile = own_block().x + taken * grid_size().x;
    if (tile / kColumnTiles >= p.grouping.most_groups) return {};
    const Group group = p.grouping.groups[tile / kColumnTiles];
    const int first = uniform(group.first), rows = uniform(group.rows);
    return {tile % kColumnTiles,  first, first + rows, 0, rows > 0 ? kSteps : 0,
            uniform(group.expert)};
  }

  KVFUSE_DEVICE void get_ready(int) const {}
  KVFUSE_DEVICE void after_loads() const {}

  KVFUSE_DEVICE void take(const Stretch& stretch, WaveSums<Shape>& sums) const {
    ExpertProjection own = projection_by<typename Form::Weights, Bias>(p, stretch.expert);
    own.choices = p.grouping.sorted;
    finish_stretch<typename Form::Epilogue, Shape>(own, stretch, sums);
  }

  const ExpertParams& p;
};

template <class Form, class Shape, class Bias>
KVFUSE_DEVICE void project_staged_groups(const ExpertParams& p, char* shared) {
  multiply_stretches<Form, Shape>(GroupedWork<Form, Shape, Bias>{p}, shared);
}

// In float32, a row of the grid takes one group.
template <class Form, class Shape, class Bias>
KVFUSE_DEVICE void project_groups(const ExpertParams& p) {
  using Weights = typename Form::Weights;
  await_inputs();
  const Group group = p.grouping.groups[p.first_group + own_block().y];
  if (group.rows == 0) return;
  ExpertProjection own = projection_by<Weights, Bias>(p, uniform(group.expert));
  own.in.x = static_cast<const float*>(p.arranged) + Index(group.first) * Weights::kIn;
  own.rows = uniform(group.rows);
  own.choices = p.grouping.sorted + group.first;
  project_streamed<Form, Shape>(own);
}

}  // namespace kvfuse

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

// Each block routes its token for itself, which is faster than waiting for a kernel that does.
// Rows of the grid after the choices' store Route's outputs, with a wave for each token.
template <class Router, int kWaves>
KVFUSE_DEVICE int routed_expert(const ExpertParams& p) {
  __shared__ int expert;
  const int choice = own_block().y, place = choice % Router::kChoices, wave = own_wave();
  const bool publishes = choice >= p.choices.count;
  const int spare_block = (choice - p.choices.count) * grid_size().x + own_block().x;
  const int token = publishes ? spare_block * kWaves + wave : choice / Router::kChoices;
  await_inputs();
  if (publishes ? token < p.route.tokens : wave == 0) {
    Router router(p.route, token);
    const int chosen = router.choose(publishes ? Router::kChoices : place + 1);
    if (own_lane() == place && !publishes) expert = chosen;
    if (publishes) router.publish(chosen);
  }
  __syncthreads();
  return expert;
}

// For a few tokens: a row of the grid takes one choice. Router is None if the experts are given.
template <class Form, class Shape, class Bias, class Router>
KVFUSE_DEVICE void project_choices(const ExpertParams& p, char* memory = nullptr) {
  using Weights = typename Form::Weights;
  const int choice = own_block().y;
  Form::Norm::template prefetch_constants<Weights::kIn>(p.in);
  int expert;
  if constexpr (kPresent<Router>) {
    expert = routed_expert<Router, Shape::kWaves>(p);
    if (choice >= p.choices.count) return;
  } else {
    await_inputs();
    expert = checked_expert(p.choices, choice, p.choices.id(choice));
  }
  expert = uniform(expert);
  ExpertProjection own = projection_by<Weights, Bias>(p, expert);
  own.in = p.in;
  own.in.x = static_cast<const typename Form::Input*>(p.in.x) +
             Index(choice / p.choices_of_row) * Weights::kIn;
  own.rows = 1;
  if constexpr (kOnMatrixUnits<Weights>) {
    project_one<Form, Shape>(own, memory);
  } else {
    project_streamed<Form, Shape>(own);
  }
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

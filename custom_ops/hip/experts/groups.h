// Sorts many tokens' choices into groups, each of one expert, and gathers their inputs.
#pragma once

#include "hip/experts/params.h"
#include "hip/matmul/arrange_lines.h"

namespace kvfuse {

KVFUSE_DEVICE bool is_expert(const Choices& choices, int id) {
  return unsigned(id) < unsigned(choices.layer_experts);
}

// A bad id fails the step, which goes on with the first expert.
KVFUSE_DEVICE int checked_expert(const Choices& choices, int choice, int id) {
  if (is_expert(choices, id)) return id;
  report(choices.verdict,
         {FaultKind::kExpertOutside, choice / choices.k, id, choices.layer_experts, 0});
  return 0;
}

// One block. The order of an expert's choices varies, but no row's product depends on its place.
template <int kExperts>
KVFUSE_DEVICE void group_choices(const ExpertParams& p) {
  __shared__ int counts[kExperts];  // and then each one's next place
  const Grouping& to = p.grouping;
  const auto each_choice = [&](auto visit) {
    constexpr int kInFlight = 8;
#pragma unroll 1
    for (int first = threadIdx.x; first < p.choices.count; first += kInFlight * kThreads) {
      int ids[kInFlight];
#pragma unroll
      for (int n = 0; n < kInFlight; ++n)
        ids[n] = p.choices.id(least(first + n * kThreads, p.choices.count - 1));
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        if (first + n * kThreads >= p.choices.count) break;
        visit(first + n * kThreads, ids[n]);
      }
    }
  };
  start_next_kernel();
  for (int expert = threadIdx.x; expert < kExperts; expert += kThreads) counts[expert] = 0;
  await_inputs();
  __syncthreads();
  each_choice(
      [&](int choice, int id) { atomicAdd(counts + checked_expert(p.choices, choice, id), 1); });
  __syncthreads();

  int placed = 0, groups = 0;
  for (int expert = threadIdx.x; expert < parts_of(kExperts, kThreads) * kThreads;
       expert += kThreads) {
    const int count = expert < kExperts ? counts[expert] : 0;
    const Scan rows = scan_block(count), own = scan_block(parts_of(count, to.most_rows));
    const int first = placed + rows.before, first_group = groups + own.before;
    placed += rows.total, groups += own.total;
    if (expert >= kExperts) continue;
    counts[expert] = first;
    for (int row = 0, group = first_group; row < count; row += to.most_rows)
      to.groups[group++] = {expert, first + row, least(count - row, to.most_rows)};
  }
  for (int spare = groups + threadIdx.x; spare < to.most_groups; spare += kThreads)
    to.groups[spare] = {};
  __syncthreads();

  each_choice([&](int choice, int id) {
    to.places[choice] = atomicAdd(counts + (is_expert(p.choices, id) ? id : 0), 1);
  });
}

template <class Weights>
constexpr bool kOnMatrixUnits = sizeof(typename Weights::Element) == 2;

// One block a choice. A group's rows are normalised, and laid out as its product reads them.
template <class Weights, class Input, class Norm>
KVFUSE_DEVICE void arrange_groups(const ExpertParams& p) {
  start_next_kernel();
  const NormedRow<Norm, Weights::kChunks> row(p.in);
  await_inputs();
  const int choice = own_block().x, place = p.grouping.places[choice];
  const auto given = row.template load<Input>(p.in.x, choice / p.choices_of_row);
  if (unsigned(place) >= unsigned(p.choices.count)) return;  // only if the GPU lost a kernel
  if (threadIdx.x == 0) p.grouping.sorted[place] = choice;
  if constexpr (kOnMatrixUnits<Weights>) {
    Lines<Weights>::write_row(p.arranged, place, row, given);
  } else {
    row.each_chunk(given, [&](int chunk, const float (&x)[kChunk]) {
      store_run<float>(p.arranged, Index(place) * Weights::kIn + chunk * kChunk, x);
    });
  }
}

}  // namespace kvfuse

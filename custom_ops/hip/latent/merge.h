// Merges the splits of latent attention: in a kernel of its own, or on the way into the product
// for each head that follows.
#pragma once

#include "hip/attention/attention.h"
#include "hip/latent/job.h"
#include "hip/latent/project_heads.h"

namespace kvfuse {

// The splits `first`, `first + kStride` and so on, for a chunk of a row.
template <class Mean, int kLatent, int kStride, int kInFlight>
KVFUSE_DEVICE Softmax<kChunk> merged_splits(const LatentSplits& splits, Index row, int channel,
                                            int first) {
  Softmax<kChunk> merged;
#pragma unroll 1
  for (; first < splits.count; first += kInFlight * kStride) {
    LatentSplits::Summary summaries[kInFlight];
    Chunk<Mean> means[kInFlight];
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      summaries[n] = {kLowest, LatentSplits::kUnused};
      if (first + n * kStride >= splits.count) continue;
      const Index share = row * splits.count + first + n * kStride;
      summaries[n] = splits.summaries[share];
      means[n] = Chunk<Mean>::at(splits.means, (share * kLatent + channel) / kChunk);
    }
    Softmax<kChunk> some;
#pragma unroll
    for (const auto& summary : summaries) some.maximum = fmaxf(some.maximum, summary.maximum);
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      if (summaries[n].total <= 0) continue;
      const float weight = summaries[n].total * power_of_two(summaries[n].maximum - some.maximum);
      some.total += weight;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) some.sums[i] += weight * means[n][i];
    }
    merged.merge(some);
    if (summaries[kInFlight - 1].total == LatentSplits::kUnused) break;
  }
  return merged;
}

// Teams of a block's threads take turns with the splits, for kChannels of a row.
template <class Mean, int kLatent, int kChannels, int kInFlight>
struct MergingTeams {
  static constexpr int kTeam = kChannels / kChunk, kTeams = kThreads / kTeam;

  alignas(16) float sums[kTeams][kChannels];
  LatentSplits::Summary summaries[kTeams];

  KVFUSE_DEVICE void gather(const LatentSplits& splits, Index row, int first_channel) {
    const int team = threadIdx.x / kTeam, channel = threadIdx.x % kTeam * kChunk;
    const Softmax<kChunk> own = merged_splits<Mean, kLatent, kTeams, kInFlight>(
        splits, row, least(first_channel + channel, kLatent - kChunk), team);
    const int first = splits.is_transposed ? channel / 32 * 32 + channel % 32 / 4 : channel;
#pragma unroll
    for (int pair = 0; pair < kChunk / 2; ++pair) {
      const float both[] = {own.sums[2 * pair], own.sums[2 * pair + 1]};
      store_run<float>(sums[team], first + pair * (splits.is_transposed ? kChunk : 2), both);
    }
    if (channel == 0) summaries[team] = {own.maximum, own.total};
    __syncthreads();
  }

  // Each team's factor in the result.
  KVFUSE_DEVICE void weigh(float (&weights)[kTeams]) const {
    float maximum = kLowest, total = 0;
#pragma unroll
    for (const auto& summary : summaries) maximum = fmaxf(maximum, summary.maximum);
#pragma unroll
    for (int team = 0; team < kTeams; ++team)
      total +=
          summaries[team].total * (weights[team] = power_of_two(summaries[team].maximum - maximum));
#pragma unroll
    for (float& weight : weights) weight = total == 0 ? 0 : weight * reciprocal(total);
  }

  KVFUSE_DEVICE float result(const float (&weights)[kTeams], int channel) const {
    float sum = 0;
#pragma unroll
    for (int team = 0; team < kTeams; ++team) sum += weights[team] * sums[team][channel];
    return sum;
  }
};

// One block for each row and kMergedChannels.
template <class Mean, class Output, int kHeads, int kLatent>
KVFUSE_DEVICE void merge_latent(const LatentParams& p) {
  using Teams = MergingTeams<Mean, kLatent, kMergedChannels, 4>;
  __shared__ Teams teams;
  start_next_kernel();
  const int first = own_block().y * kMergedChannels, own = own_block().x / kHeads;
  const Index token = p.rows == LatentRowSet::kSingles ? single_token_of(p.slots, own) : own;
  await_inputs();
  if (token < 0) return;
  teams.gather(p.splits, own_block().x, first);
  if (threadIdx.x >= kMergedChannels || first + threadIdx.x >= kLatent) return;
  float weights[Teams::kTeams];
  teams.weigh(weights);
  store<Output>(p.output, (token * kHeads + own_block().x % kHeads) * kLatent + first + threadIdx.x,
                teams.result(weights, threadIdx.x));
}

// A block for each of project_heads' and each token. Each merges all of its head.
template <class Mean, class Weights, class Output, int kHeads>
KVFUSE_DEVICE void merge_and_project_heads(const MergedHeadsParams& p) {
  using Teams = MergingTeams<Mean, Weights::kIn, 2 * kThreads, 10>;
  static_assert(Weights::kIn <= 2 * kThreads, "a team has all of a latent");
  using Element = typename Weights::Element;
  __shared__ Teams teams;
  __shared__ Chunk<Element> merged[2 * kThreads / kChunk];
  HeadProduct<Weights, Output, kHeads> product(p.heads, own_block().x);
  const int token = own_block().y, channel = 2 * threadIdx.x;
  unsigned asker = 0;  // A wave that asks for several waits.
#pragma unroll
  for (const Prefetch& range : p.ahead) {
    if (kKernelsOverlap && threadIdx.x == asker && token == 0 && range.bytes)
      prefetch_range(range.first + Index(own_block().x) * range.stride, range.bytes);
    asker += kWave;
  }
  await_inputs_then_start_next();
  teams.gather(p.splits, token * kHeads + product.head, 0);
  float weights[Teams::kTeams];
  teams.weigh(weights);
  const float pair[] = {teams.result(weights, channel), teams.result(weights, channel + 1)};
  store_run<Element>(merged, channel, pair);
  __syncthreads();
  product.multiply_tokens(token, token + 1,
                          [&](int, int chunk) { return Chunk<Element>::at(merged, chunk); });
}

}  // namespace kvfuse

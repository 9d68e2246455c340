// Route. One wave takes a token, with no barrier, so another kernel can do it on its way.
#pragma once

#include "hip/core/common.h"
#include "hip/experts/params.h"
#include "shared/selection.h"

namespace kvfuse {

// kCount candidates, dealt out to a wave's lanes in turn.
template <int kCount>
struct Candidates {
  static constexpr int kOwn = parts_of(kCount, kWave);
  unsigned ranks[kOwn] = {};  // zero for those that are taken or absent

  static KVFUSE_DEVICE int number(int own) { return own * kWave + own_lane(); }

  template <class Visit>
  static KVFUSE_DEVICE void each(Visit visit) {
#pragma unroll
    for (int own = 0; own < kOwn; ++own)
      if (kCount % kWave == 0 || number(own) < kCount) visit(own, number(own));
  }

  KVFUSE_DEVICE void enter(int own, float merit) {
    ranks[own] = rank_of_bits(__float_as_uint(merit));
  }

  // Of equals, the first.
  KVFUSE_DEVICE int take_best() {
    unsigned rank = ranks[0];
    int candidate = number(0);
#pragma unroll
    for (int own = 1; own < kOwn; ++own)
      if (ranks[own] > rank) rank = ranks[own], candidate = number(own);
    const int best = ~most_in_wave(rank == most_in_wave(rank) ? ~unsigned(candidate) : 0);
#pragma unroll
    for (int own = 0; own < kOwn; ++own)
      if (number(own) == best) ranks[own] = 0;
    return best;
  }
};

template <int kCount, int kKeptCount, int kBestCount>
struct ExpertGroups {
  static constexpr bool kExist = kCount > 1;

  // Leaves the experts of all but the best groups at -inf.
  template <int kExperts>
  static KVFUSE_DEVICE void keep_best(Candidates<kExperts>& experts) {
    constexpr int kSize = kExperts / kCount;
    Candidates<kCount> groups;
#pragma unroll 1
    for (int group = 0; group < kCount; ++group) {
      Candidates<kExperts> members;
      members.each([&](int own, int expert) {
        if (expert / kSize == group) members.ranks[own] = experts.ranks[own];
      });
      float merit = best_of(members);
      if (kBestCount == 2) members.take_best(), merit += best_of(members);
      groups.each([&](int own, int number) {
        if (number == group) groups.enter(own, merit);
      });
    }
    Candidates<kExperts> kept;
    kept.each([&](int own, int) { kept.ranks[own] = kLowestRank; });
#pragma unroll 1
    for (int place = 0; place < kKeptCount; ++place) {
      const int group = groups.take_best();
      kept.each([&](int own, int expert) {
        if (expert / kSize == group) kept.ranks[own] = experts.ranks[own];
      });
    }
    experts = kept;
  }

 private:
  template <int kExperts>
  static KVFUSE_DEVICE float best_of(const Candidates<kExperts>& members) {
    constexpr unsigned kSign = 0x80000000;  // as in rank_of_bits
    unsigned rank = 0;
    members.each([&](int own, int) { rank = most(rank, members.ranks[own]); });
    rank = most_in_wave(rank);
    return __uint_as_float(rank >= kSign ? rank - kSign : kSign | (kSign - rank));
  }
};

template <bool kIsSigmoid, bool kIsSoftplus, bool kIsRenormalised, int kSharedCount,
          bool kHasSharedGate, bool kHasTable>
struct Scoring {
  static constexpr bool kSigmoid = kIsSigmoid, kRenormalised = kIsRenormalised;
  static constexpr bool kSoftplus = kIsSoftplus, kSharedGate = kHasSharedGate, kTable = kHasTable;
  static constexpr int kShared = kSharedCount;
};

// All lanes of a wave use it together.
template <class Logit, class Bias, class ExpertScale, int kExperts, int kRouted, class Scoring,
          class Groups>
class Router {
 public:
  static constexpr int kChoices = kRouted + Scoring::kShared;
  static_assert(kChoices <= kWave, "a lane holds one choice");

  KVFUSE_DEVICE Router(const RouteParams& params, Index token)
      : p(params), first_(token * (kExperts + Scoring::kSharedGate)), token_(token) {
    Experts::each([&](int own, int expert) { logits_[own] = logit(expert); });
    if constexpr (Scoring::kSharedGate) gate_ = logit(kExperts);
    if (!kRanksLogits) find_softmax();
  }

  // The first `count` lanes get the token's experts, in order.
  KVFUSE_DEVICE int choose(int count) const {
    if constexpr (Scoring::kTable) return look_up();
    Experts experts;
    experts.each([&](int own, int expert) {
      const float x = logits_[own];
      experts.enter(own, kRanksLogits ? x : score(x) + load<Bias>(p.bias, expert));
    });
    if constexpr (Groups::kExist) Groups::keep_best(experts);
    int chosen = kExperts + own_lane() - kRouted;
#pragma unroll 1
    for (int place = 0; place < least(count, int(kRouted)); ++place) {
      const int best = experts.take_best();
      if (own_lane() == place) chosen = best;
    }
    return chosen;
  }

  // Stores all that `choose` gave, and their shares.
  KVFUSE_DEVICE void publish(int chosen) {
    const int lane = own_lane();
    if (lane < kChoices) p.experts[token_ * kChoices + lane] = chosen;
    if (kRanksLogits) find_softmax();
    float x = 0;  // A load would wait for the weights that the kernel has asked for by now.
#pragma unroll
    for (int own = 0; own < Experts::kOwn; ++own) {
      const int bits = read_lane(__float_as_uint(logits_[own]), chosen % kWave);
      if (chosen / kWave == own) x = __uint_as_float(bits);
    }
    float share = lane < kRouted ? score(x) : 0;
    if constexpr (Scoring::kRenormalised) share /= sum_lanes(share) + 1e-20f;
    share *= p.scale;
    if (kPresent<ExpertScale> && lane < kRouted)
      share *= load<ExpertScale>(p.expert_scales, chosen);
    if (lane >= kRouted) share = Scoring::kSharedGate ? sigmoid(gate_) : 1;
    if (lane < kChoices) p.shares[token_ * kChoices + lane] = share;
  }

 private:
  using Experts = Candidates<kExperts>;
  static constexpr bool kRanksLogits = !kPresent<Bias> && !Groups::kExist;

  static KVFUSE_DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

  // Expert 0 stands in after a fault.
  KVFUSE_DEVICE int look_up() const {
    if (own_lane() >= kRouted) return kExperts + own_lane() - kRouted;
    const Index id = static_cast<const Index*>(resolve(p.token_ids).data)[token_];
    if (report(p.verdict, check_token_id(int(token_), id, p.vocabulary))) return 0;
    const int expert = p.table[id * kRouted + own_lane()];
    return report(p.verdict, check_listed_expert(int(token_), expert, kExperts)) ? 0 : expert;
  }

  KVFUSE_DEVICE float logit(int expert) const { return load<Logit>(p.logits, first_ + expert); }
  KVFUSE_DEVICE float score(float x) const {
    if (Scoring::kSoftplus) return sqrtf(most(x, 0.f) + log1pf(expf(-fabsf(x))));
    return Scoring::kSigmoid ? sigmoid(x) : expf(x - largest_) / total_;
  }

  KVFUSE_DEVICE void find_softmax() {
    if (Scoring::kSigmoid || Scoring::kSoftplus) return;
    Experts::each([&](int own, int) { largest_ = most(largest_, logits_[own]); });
    largest_ = most_in_lanes<kWave>(largest_);
    Experts::each([&](int own, int) { total_ += expf(logits_[own] - largest_); });
    total_ = sum_lanes(total_);
  }

  const RouteParams& p;
  Index first_, token_;
  float logits_[Experts::kOwn] = {}, gate_ = 0, largest_ = minus_infinity(), total_ = 0;
};

template <class Router>
KVFUSE_DEVICE void route(const RouteParams& p) {
  start_next_kernel();
  await_inputs();
  const Index token = Index(own_block().x) * kWaves + own_wave();
  if (token >= p.tokens) return;
  Router router(p, token);
  router.publish(router.choose(Router::kChoices));
}

}  // namespace kvfuse

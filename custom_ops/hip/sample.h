// Chooses each row's next token, and makes it the input of the step that follows.
//
// A draw is a race: the token whose scaled logit plus Gumbel noise is highest wins. A winner
// outside top-k or top-p is beaten by the next race, among only the likelier tokens. So nothing is
// sorted, and each race is one pass over the logits.
#pragma once

#include "hip/common.h"

namespace kvfuse {

KVFUSE_DEVICE float gumbel_noise(unsigned seed, int token) {
  constexpr unsigned kPrime = 0x7fffffff;
  const auto reduced = [](unsigned x) { return least(x, x - kPrime); };
  unsigned x = reduced(seed + token);
#pragma unroll
  for (int round = 0; round < 3; ++round) {
    const unsigned long long square = static_cast<unsigned long long>(x) * x + seed;
    x = reduced(unsigned(square & kPrime) + unsigned(square >> 31));
  }
  return -logf(-logf((float(x >> 8) + 0.5f) * 0x1p-23f));
}

struct Winner {
  float score = minus_infinity();
  int token = 0;

  KVFUSE_DEVICE void enter(float entrant, int index) {
    if (entrant > score) score = entrant, token = index;
  }

  // Of equal scores the first wins. A vocabulary's indices are exact as floats.
  KVFUSE_DEVICE Winner of_block() const {
    const float highest = most_in_block(score);
    return {highest, int(-most_in_block(score == highest ? -float(token) : minus_infinity()))};
  }
};

// The tokens whose scaled logit is above some floor. Of equal ones, the earlier is the likelier.
struct Likelier {
  float count = 0, mass = 0;
  Winner winner;
};

template <class Logit>
struct LogitRow {
  const Logit* logits;
  int size;
  float highest = 0, temperature = 1;

  KVFUSE_DEVICE float scaled(float logit) const { return (logit - highest) * (1 / temperature); }

  template <int kInFlight, class Visit>
  KVFUSE_DEVICE void each(Visit visit) const {
    const int chunks = size % kChunk ? 0 : size / kChunk;  // or the rows are not aligned
    for (int first = threadIdx.x; first < chunks; first += kInFlight * kThreads) {
      Chunk<Logit> held[kInFlight];
#pragma unroll
      for (int n = 0; n < kInFlight; ++n)
        held[n] = Chunk<Logit>::at(logits, least(first + n * kThreads, chunks - 1));
#pragma unroll
      for (int i = 0; i < kInFlight * kChunk; ++i) {
        const int chunk = first + i / kChunk * kThreads;
        if (chunk < chunks) visit(held[i / kChunk][i % kChunk], chunk * kChunk + i % kChunk);
      }
    }
#pragma unroll 4
    for (int token = chunks * kChunk + threadIdx.x; token < size; token += kThreads)
      visit(widen(logits[token]), token);
  }

  template <bool kRaces>
  KVFUSE_DEVICE Likelier above(float floor, unsigned seed = 0, int floor_token = 0) const {
    constexpr float kMostNoise = 17;
    Likelier found;
    each<kRaces ? 2 : 4>([&](float logit, int token) {
      const float x = scaled(logit);
      if (!(token < floor_token ? x >= floor : x > floor)) return;
      found.count += 1, found.mass += power_of_two(x * kLog2E);
      if (kRaces && x > -2 * kMostNoise) found.winner.enter(x + gumbel_noise(seed, token), token);
    });
    return {sum_block(found.count), sum_block(found.mass), found.winner.of_block()};
  }

  // By bisection. Weights below the range are too small to count.
  KVFUSE_DEVICE float mass_of_likeliest(float count) const {
    float low = -32, high = 0;
    Likelier within;
    for (int step = 0; step < 24 && within.count < count; ++step) {
      const float middle = (low + high) / 2;
      const Likelier found = above<false>(middle);
      if (found.count > count) {
        low = middle;
      } else {
        high = middle, within = found;
      }
    }
    return within.mass + (count - within.count) * power_of_two(high * kLog2E);
  }

  // -1 if the logits hold a NaN, or their highest is not finite.
  KVFUSE_DEVICE int choose(const Sampling& settings, unsigned seed) {
    Winner greedy;
    each<8>([&](float logit, int token) {
      greedy.enter(logit == logit ? logit : -minus_infinity(), token);
    });
    greedy = greedy.of_block();
    if (!(fabsf(greedy.score) < -minus_infinity())) return -1;
    if (!(settings.temperature > 0) || settings.top_k == 1) return greedy.token;

    highest = greedy.score, temperature = settings.temperature;
    const bool has_k = settings.top_k >= 1 && settings.top_k < size, has_p = settings.top_p < 1;
    const Likelier all = above<true>(minus_infinity(), seed);
    int token = all.winner.token;
    float mass = all.mass;  // of top-k, or more until it is worked out
    for (bool is_exact = !has_k; (has_k || has_p) && token != greedy.token;) {
      const float own = scaled(widen(logits[token]));
      const Likelier rivals = above<true>(own, seed, token);
      const auto is_kept_of = [&](float whole) {
        return (!has_k || rivals.count < settings.top_k) &&
               (!has_p || rivals.mass < settings.top_p * whole);
      };
      if (!is_exact && is_kept_of(mass) && !is_kept_of(rivals.mass + power_of_two(own * kLog2E)))
        mass = mass_of_likeliest(settings.top_k), is_exact = true;
      if (is_kept_of(mass) || rivals.count == 0) break;
      token = rivals.winner.token;
    }
    return token;
  }
};

// The next step's inputs are the given ones, moved on by the steps that have run.
KVFUSE_DEVICE void prepare_next_step(const SampleParams& p, int row, Index done, int token) {
  const FeedSlot mask = p.mask.given ? *p.mask.given : FeedSlot{};
  const auto* given = static_cast<const long long*>(mask.data) + row * mask.width;
  long long* const longer = p.mask.next + row * (mask.width + done);
#pragma unroll 8
  for (Index slot = threadIdx.x; mask.data && slot < mask.width + done; slot += kThreads)
    longer[slot] = slot < done ? 1 : given[slot - done];
  if (threadIdx.x) return;
  p.ids.next[row] = token;
  if (p.positions.given)
    p.positions.next[row] =
        count_up(static_cast<const long long*>(p.positions.given->data)[row], done);
  // Every block has read `steps_done` once it gets here.
  if (atomicAdd(p.arrivals, 1u) != grid_size().x - 1) return;
  *p.arrivals = 0, *p.steps_done = done;
  *p.ids.slot = {p.ids.next, 1};
  if (p.mask.given) *p.mask.slot = {p.mask.next, mask.width + done};
  if (p.positions.given) *p.positions.slot = {p.positions.next, 1};
}

// One block a row.
template <class Logit>
KVFUSE_DEVICE void sample(const SampleParams& p) {
  start_next_kernel();
  const int row = own_block().x;
  const FeedSlot seeds = resolve(p.seeds), tokens = resolve(p.tokens);
  const Index step = *p.steps_done, at = row * seeds.width + step;
  const auto settings = *static_cast<const Sampling*>(resolve(p.settings).data);
  const long long seed = static_cast<const long long*>(seeds.data)[at];
  await_inputs();
  LogitRow<Logit> logits{static_cast<const Logit*>(p.logits) + Index(row) * p.vocabulary,
                         p.vocabulary};
  const int token = logits.choose(settings, unsigned(seed) & 0x7fffffff);
  if (threadIdx.x == 0) static_cast<long long*>(const_cast<void*>(tokens.data))[at] = token;
  if (step + 1 < seeds.width) prepare_next_step(p, row, step + 1, token);
}

// One block a row.
template <class Input, class Output>
KVFUSE_DEVICE void last_token(const LastTokenParams& p) {
  start_next_kernel();
  await_inputs();
  const Index row = own_block().x;
  for (Index i = threadIdx.x; i < p.width; i += kThreads)
    store<Output>(p.output, row * p.width + i,
                  load<Input>(p.x, ((row + 1) * p.tokens - 1) * p.width + i));
}

}  // namespace kvfuse

// Chooses each row's next token, and makes it the input of the step that follows: the given inputs,
// moved on by the steps that have run.
#pragma once

#include "hip/sampling/logits.h"

namespace kvfuse {

// What both kernels know of a row before its logits are there.
template <class Logit>
struct SampledRow {
  int row = own_block().x;
  Index done, at;
  bool has_next;
  Sampling settings;
  LogitRow<Logit> logits;
  FeedSlot mask{};

  KVFUSE_DEVICE explicit SampledRow(const SampleParams& p) {
    const FeedSlot seeds = resolve(p.seeds);
    done = *p.steps_done + 1, at = row * seeds.width + done - 1, has_next = done < seeds.width;
    settings = in_range(*static_cast<const Sampling*>(resolve(p.settings).data));
    logits = {static_cast<const Logit*>(p.logits) + Index(row) * p.vocabulary, p.vocabulary,
              unsigned(static_cast<const long long*>(seeds.data)[at]) & 0x7fffffff,
              settings.temperature};
    if (has_next && p.mask.given) mask = *p.mask.given;
  }
};

// One block a row and share of its groups. It also writes the next step's mask.
template <class Logit>
KVFUSE_DEVICE void summarise_logits(const SampleParams& p) {
  start_next_kernel();
  const SampledRow<Logit> own(p);
  await_inputs();
  const int thread = own_block().y * kThreads + threadIdx.x;
  summarise(own.logits, thread / kGroupLanes, !is_greedy(own.settings), {p.summaries, own.row});
  if (!own.mask.data) return;
  const Index width = own.mask.width + own.done;
  const auto* given = static_cast<const long long*>(own.mask.data) + own.row * own.mask.width;
  for (Index slot = thread; slot < width; slot += grid_size().y * kThreads)
    p.mask.next[own.row * width + slot] =
        slot && slot <= own.done ? 1 : given[most(slot - own.done, Index(0))];
}

// One block a row.
template <class Logit>
KVFUSE_DEVICE void sample(const SampleParams& p) {
  start_next_kernel();
  const SampledRow<Logit> own(p);
  auto* const tokens = static_cast<long long*>(const_cast<void*>(resolve(p.tokens).data));
  const bool moves_position = own.has_next && p.positions.given;
  const auto given = [&] { return static_cast<const long long*>(p.positions.given->data); };
  const long long position = moves_position ? given()[own.row] : 0;
  await_inputs();
  const int token = Draw<Logit>(own.logits, {p.summaries, own.row}, own.settings).token();
  if (threadIdx.x) return;
  tokens[own.at] = token;
  if (!own.has_next) return;
  p.ids.next[own.row] = token;
  if (moves_position) p.positions.next[own.row] = count_up(position, own.done);
  for (int axis = 1; moves_position && axis < p.position_axes; ++axis) {
    const Index at = Index(axis) * grid_size().x + own.row;
    p.positions.next[at] = count_up(given()[at], own.done);
  }
  // Every block has read `steps_done` once it gets here.
  const unsigned last = grid_size().x - 1;
  if (last && atomicInc(p.arrivals, last) != last) return;
  *p.steps_done = own.done;
  *p.ids.slot = {p.ids.next, 1};
  if (p.mask.given) *p.mask.slot = {p.mask.next, own.mask.width + own.done};
  if (moves_position) *p.positions.slot = {p.positions.next, 1};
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

// How a decode wave gets its keys and values: which slots are its own, and when each is loaded.
//
// While the kernel before still runs, a row's span may be the last step's, or anything. The stream
// guesses that it holds and that the mask has no gaps, and starts again if that was wrong.
#pragma once

#include "hip/attention/attention.h"

namespace kvfuse {

// A block's job and split, by its place in the grid or by the work list. That is settled, so it
// leaves nothing to guess.
template <class Job>
class Assignment {
 public:
  KVFUSE_DEVICE explicit Assignment(const AttentionParams& p) : p_(p) {
    const BlockPlace block = own_block();
    if (is_listed()) {
      item_ = load_settled(p.items + block.x / Job::kJobsOfRun);
      const int job = block.x % Job::kJobsOfRun;
      place = {item_.split, item_.splits, item_.first_item * Job::kJobsOfRun + job * item_.splits};
      return;
    }
    place = {int(block.y), int(grid_size().y), int(block.x * grid_size().y)};
    if (p.last_splits > 1 && block.x >= p.whole_jobs) {
      const unsigned late = block.x - p.whole_jobs, job = late / p.last_splits;
      place = {int(late - job * p.last_splits), int(p.last_splits), int(job * p.last_splits)};
      index_ = p.whole_jobs + job;
    }
    guessed_row_ = Job::likely_row(p, index_);
    item_.span = __builtin_bit_cast(
        Span,
        load_guess(reinterpret_cast<const unsigned long long*>(p.slots.spans + guessed_row_)));
    item_.run = Job::Where::template run<Job::kTokens>(p.slots, index_ / Job::kJobsOfRun);
  }

  KVFUSE_DEVICE Job job() const { return {p_, index_, item_.run}; }

  // Such a block need not wait, as long as one of the launch does.
  KVFUSE_DEVICE bool is_spare() const { return is_listed() && !item_.run.count && index_; }

  KVFUSE_DEVICE Span guess() const { return item_.span; }

  // After `await_inputs`.
  KVFUSE_DEVICE Span actual() const {
    const bool is_known = is_listed() || (!kOverlaps && item_.run.row == guessed_row_);
    return is_known ? item_.span : p_.slots.spans[item_.run.row];
  }

  SplitPlace place;

 private:
  KVFUSE_DEVICE bool is_listed() const { return Job::Where::kPaged && p_.items; }

  const AttentionParams& p_;
  unsigned index_ = own_block().x;  // as a Job takes it
  WorkItem item_;
  int guessed_row_ = 0;
};

// A block's slots. Splits are whole tiles, at least one for each wave, so a short context uses
// few of the blocks. A span that is out of bounds has none.
struct Split : SlotRange {
  int count;

  template <class Job>
  KVFUSE_DEVICE Split(const Job& job, SplitPlace place, Span span) {
    const bool is_valid = job.run.count && job.check(span).kind == FaultKind::kNone;
    const SlotRange all = is_valid ? job.seen_by_any(span) : SlotRange{};
    const unsigned length = most(all.end - all.begin, 1), tiles = (length + kSide - 1) / kSide;
    const int each = most<int>((tiles + place.count - 1) / place.count, kWaves) * kSide;
    // With no branch, the loads need not wait for this.
    count = (length + each - 1) / each * is_valid;
    begin = all.begin + place.own * each, end = least(begin + each, all.end);
  }
};

// A wave takes a tile of slots in each round, and loads the next as it uses this one up.
template <class Form, int kRows>
class SlotStream {
  using Job = kvfuse::Job<Form, kRows>;
  using Stored = typename Form::Stored;
  using Lookup = typename Job::Lookup;
  using Keys = typename Form::Tiles::template Keys<>;
  using Values = typename Form::Tiles::template Values<>;
  static constexpr int kRound = kWaves * kSide;
  static constexpr bool kGuessesMask = Form::kMasked && kOverlaps;

 public:
  // It loads into `keys` and `values`.
  KVFUSE_DEVICE SlotStream(const Job& job, SplitPlace place, int wave, Span guess, Keys& keys,
                           Values& values)
      : span(guess),
        split(job, place, guess),
        slot(split.begin + wave * kSide),
        place_(place),
        wave_(wave),
        job_(job),
        keys_(keys),
        values_(values) {}

  // A small model's attention gives way to the projection before it.
  template <bool kGivesWay>
  KVFUSE_DEVICE void start() {
    constexpr int kPause = kTuning.attention_pause;
    look_up_first_tiles<!kGuessesMask>();
    if (kGivesWay) prefetch_first_tile(), give_way(kPause);
  }

  // If so, and the past is settled, the tile may be loaded before `await_inputs`.
  KVFUSE_DEVICE bool is_first_tile_past() const {
    return kOverlaps && !Form::Where::kPaged && least(slot + kSide, split.end) <= span.start;
  }

  KVFUSE_DEVICE void load_guessed_tile() {
    kGuessesMask ? load(job_.places_without_mask(first_)) : load_first_tile();
  }

  KVFUSE_DEVICE void prefetch_first_tile() const { prefetch_tile(first_, job_.keys, job_.values); }
  KVFUSE_DEVICE void prefetch_second_tile() const {
    constexpr int kLongest = kTuning.twice_prefetched_key_bytes;
    if (Form::kSize * Form::Tiles::kBytes <= kLongest) prefetch_tile(next_, job_.keys, job_.values);
  }

  // That layer's blocks start only as its query is ready, and would then wait for memory. A longer
  // split would drive the tile out of L2 again.
  KVFUSE_DEVICE void prefetch_next_layer() const {
    const AttentionParams& p = job_.p;
    if (!p.next_keys || split.end - split.begin > kRound) return;
    const auto moved = [](const Stored* own, const void* cache, const void* next) {
      return static_cast<const Stored*>(next) + (own - static_cast<const Stored*>(cache));
    };
    prefetch_tile(first_, moved(job_.keys, p.keys, p.next_keys),
                  moved(job_.values, p.values, p.next_values));
  }

  // After `await_inputs`, as the stage before may have written it.
  KVFUSE_DEVICE void read_mask() {
    if (kGuessesMask) look_up_first_tiles();
  }

  KVFUSE_DEVICE bool guessed_wrong(Span actual) const {
    return actual.start != span.start || actual.total != span.total;
  }

  // If the span was right. A slot that the mask hides may hold anything, so none may stay loaded.
  KVFUSE_DEVICE void follow_mask() {
    if (!kGuessesMask) return;
    places_ = job_.places(first_);
    if (!in_all_lanes(first_.is_occupied)) load(places_);
  }

  KVFUSE_DEVICE void restart(Span actual) {
    span = actual, split = Split(job_, place_, span), slot = split.begin + wave_ * kSide;
    look_up_first_tiles();
    load_first_tile();
  }

  KVFUSE_DEVICE bool has_tile() const { return slot < split.end; }
  KVFUSE_DEVICE bool has_next_tile() const { return slot + kRound < split.end; }
  KVFUSE_DEVICE void advance() { slot += kRound; }

  // Until `load_next_keys`.
  KVFUSE_DEVICE void hide_unoccupied(Sums<kRows>& scores) const {
#pragma unroll
    for (int i = 0; Form::kMasked && i < kDepth; ++i) {
      if (places_[column_of(lane_group(), i)] != kNowhere) continue;
#pragma unroll
      for (int j = 0; j < kRows / kRowLanes; ++j) scores.at[j][i] = minus_infinity();
    }
  }

  KVFUSE_DEVICE void load_next_keys() {
    places_ = job_.places(next_);
    if (!has_next_tile()) return;
    next_ = job_.look_up(slot + 2 * kRound, split.end), keys_.load(job_.keys, places_);
  }

  KVFUSE_DEVICE void load_next_values() {
    if (has_next_tile()) values_.load(job_.values, places_, job_.channels);
  }

  Span span;
  Split split;
  int slot;  // the first of the tile

 private:
  template <bool kReadsMask = true>
  KVFUSE_DEVICE void look_up_first_tiles() {
    first_ = job_.template look_up<kReadsMask>(slot, split.end);
    next_ = job_.template look_up<kReadsMask>(slot + kRound, split.end);
  }

  template <class Places>
  KVFUSE_DEVICE void load(Places places) {
    if (has_tile()) keys_.load(job_.keys, places), values_.load(job_.values, places, job_.channels);
  }
  KVFUSE_DEVICE void load_first_tile() { load(places_ = job_.places(first_)); }

  // Into L2: half of the lanes its keys, and half its values.
  KVFUSE_DEVICE void prefetch_tile(const Lookup& tile, const Stored* keys,
                                   const Stored* values) const {
    constexpr int kLine = 128 / sizeof(Stored);
    if (!kOverlaps || tile.first >= tile.end) return;
    const bool is_key = own_lane() < kSide;
    const auto* start = (is_key ? keys : values) +
                        Index(job_.own_place(tile)) *
                            (Form::Where::kStride * (is_key ? Form::kSize : Form::kValueSize));
#pragma unroll
    for (int channel = 0; channel < Form::kSize; channel += kLine)
      if (is_key || channel < job_.channels) prefetch(start + channel);
  }

  const SplitPlace place_;
  const int wave_;
  const Job& job_;
  Keys& keys_;
  Values& values_;
  Lookup first_, next_;
  decltype(job_.places(first_)) places_;
};

}  // namespace kvfuse

// A latent attention job's keys, on their way through shared memory. All threads use it together.
#pragma once

#include "hip/arch/copies.h"
#include "hip/latent/job.h"

namespace kvfuse {

struct AnyEntry {
  KVFUSE_DEVICE bool operator()(int) const { return true; }
};

template <class Form>
class KeyStream {
  using Found = typename LatentJob<Form>::Found;
  static constexpr int kSlots = Form::kSlots, kStages = Form::block().stages, kAhead = kStages - 1;
  static constexpr int kKeyBytes = Form::block().key_bytes, kTileBytes = Form::block().tile_bytes();
  // The places of this many tiles are looked up together, a slot a thread. Two such lists are kept.
  static constexpr int kListed = Form::block().threads() / kSlots;
  static_assert(kAhead < kListed, "a list would be overwritten while it is read");
  // While the kernel before still runs, the span and the mask may be the last step's, or anything.
  static constexpr bool kGuesses = kOverlaps && !Form::kSelective;
  // The next list's pages are loaded a list early. Wider blocks have no registers for that.
  static constexpr bool kLooksAhead = Form::block().row_tiles == 1;

 public:
  KVFUSE_DEVICE KeyStream(LatentJob<Form>& job, char* memory)
      : job_(job),
        memory_(memory),
        places_(
            reinterpret_cast<int*>(memory + kStages * kTileBytes + Form::block().score_bytes())),
        is_wrong_(places_[2 * kListed * kSlots]) {}

  // Before `await_inputs`: finds the first keys by that guess, and fetches those of earlier steps.
  KVFUSE_DEVICE void guess() {
    if (!kGuesses || job_.run.count == 0) return;
    const auto bits =
        load_guess(reinterpret_cast<const unsigned long long*>(job_.p.slots.spans + job_.run.row));
    // Waves that differ are all held to the real span.
    job_.see({int(bits), int(bits >> 32)});
    tiles_ = job_.tiles();
    list(0, look_up(0));
    is_wrong_ = false;
    __syncthreads();
    fetch_first([&](int entry) { return !is_fresh(entry); });
  }

  // Returns how many tiles there are. `load_queries` is called if there may be any, so that all the
  // first loads are in flight together.
  template <class Load>
  KVFUSE_DEVICE int start(Load load_queries) {
    const Span span = job_.p.slots.spans[job_.run.row];
    bool has_queries = false;
    if constexpr (kGuesses) {
      const Found own = look_up(0);
      const int last = least(kAhead, tiles_) * kSlots - 1;
      if (last >= 0 && is_fresh(least(job_.entry(last), job_.entries - 1)))
        fetch_first([&](int entry) { return is_fresh(entry); });
      if ((has_queries = tiles_ > 0)) load_queries();
      if (span.start != job_.span.start || span.total != job_.span.total ||
          job_.place(own) != place(0, threadIdx.x))
        is_wrong_ = true;
      __syncthreads();
    }
    if (!kGuesses || is_wrong_) {
      await_copies<0>();
      job_.see(span), tiles_ = job_.tiles();
      list(0, look_up(0));
      __syncthreads();
      fetch_first(AnyEntry{});
      if (!has_queries && tiles_ > 0) load_queries();
    }
    if (kLooksAhead) upcoming_ = look_up(kListed);
    return tiles_;
  }

  // For each tile in turn, with a barrier before `fetch_after`.
  KVFUSE_DEVICE auto arrive(int tile) {
    if (const int first = tile + kAhead; first > 0 && first % kListed == 0) {
      list(first, kLooksAhead ? upcoming_ : look_up(first));
      if (kLooksAhead) upcoming_ = look_up(first + kListed);
    }
    if constexpr (kAhead == 0) __syncthreads(), fetch(tile, AnyEntry{});
    await_copies<most(kAhead - 1, 0)>();
    if constexpr (Form::block().row_tiles == 4) publish_tiles();
    __syncthreads();
    return stage_of(tile);
  }
  KVFUSE_DEVICE void fetch_after(int tile) const {
    if constexpr (kAhead > 0) fetch(tile + kAhead, AnyEntry{});
  }

  KVFUSE_DEVICE bool holds(int tile, int slot) const { return place(tile, slot) != kNowhere; }

 private:
  KVFUSE_DEVICE auto stage_of(unsigned tile) const {
    return Form::tile_at(memory_ + tile % kStages * kTileBytes);
  }
  KVFUSE_DEVICE int& place(unsigned tile, int slot) const {
    return places_[tile % (2 * kListed) * kSlots + slot];
  }

  KVFUSE_DEVICE Found look_up(int tile) const {
    return job_.look_up(job_.entry(tile * kSlots + threadIdx.x));
  }
  KVFUSE_DEVICE void list(int tile, const Found& own) const {
    place(tile, threadIdx.x) = job_.place(own);
  }

  // Whether this step may write it.
  KVFUSE_DEVICE bool is_fresh(int entry) const {
    return entry < job_.entries && (!job_.p.holds_past || entry >= job_.span.start);
  }

  template <class Wanted>
  KVFUSE_DEVICE void fetch_first(Wanted is_wanted) const {
#pragma unroll 1
    for (int tile = 0; tile < kAhead; ++tile) fetch(tile, is_wanted);
  }

  // Teams of threads take the slots. A hole gets zeros.
  template <class Wanted>
  KVFUSE_DEVICE void fetch(int tile, Wanted is_wanted) const {
    constexpr int kWords = kKeyBytes % 16 ? 2 : 4, kTeam = 8, kRound = kTeam * 4 * kWords;
    constexpr int kRounds = parts_of(kKeyBytes, kRound), kTeams = kListed * kSlots / kTeam;
    const int first = threadIdx.x % kTeam * 4 * kWords;
#pragma unroll
    for (int n = 0; n < parts_of(kSlots, kTeams); ++n) {
      const int slot = n * kTeams + threadIdx.x / kTeam;
      if (tile >= tiles_ || (kTeams > kSlots && slot >= kSlots)) break;
      if (!is_wanted(job_.entry(tile * kSlots + slot))) continue;
      const int own = place(tile, slot);
      const char* from =
          own == kNowhere ? reinterpret_cast<const char*>(kEmptySlot) : job_.key(own);
      Copy<kWords> copies[kRounds];
      const auto each_copy = [&](auto visit) {
#pragma unroll
        for (int round = 0; round < kRounds; ++round) {
          const int byte = round * kRound + first;
          if ((round + 1) * kRound <= kKeyBytes || byte < kKeyBytes)
            visit(copies[round], *reinterpret_cast<Packed<kWords>*>(stage_of(tile).at(slot, byte)),
                  from + byte);
        }
      };
      each_copy([&](auto& copy, auto& to, const char* source) {
        if constexpr (kCopiesAlone && kWords == 4) {
          start_copy_unless(own == kNowhere, to, source);
        } else {
          copy.start(to, source);
        }
      });
      each_copy([](auto& copy, auto& to, const char*) { copy.land(to); });
    }
    group_copies();
  }

  LatentJob<Form>& job_;
  char* memory_;
  int *places_, &is_wrong_;
  int tiles_ = 0;
  Found upcoming_;  // this thread's slot of the next list
};

}  // namespace kvfuse

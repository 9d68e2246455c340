// Each wave runs alone up to the next barrier, so a missing barrier gives a wrong result. Waves and
// lanes take their turns in a new order each time.
#include "fibres.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "api.h"

namespace simulator {
namespace {

// The odd part keeps the stacks' tops out of each other's cache sets.
constexpr size_t kStackBytes = 128 * 1024 + 320;

enum class Wait { kExit, kShuffle, kBarrier };

struct Stop {
  Wait wait;
  int detail;  // tells shuffles, and barriers, apart
  bool operator==(const Stop& other) const { return wait == other.wait && detail == other.detail; }
};

struct Fibre {
  jmp_buf context, start;
  Stop stop;
  bool running;
};

Fibre fibres[kMostThreads];
jmp_buf scheduler;
const Entry* kernel;
const void* kernel_argument;
unsigned wave_begin, wave_end;
unsigned scramble;  // a lane's turn is its number xor this

// Two sets, as a lane offers its next value before later lanes have read its last.
Offer offered[2][kMostThreads];
unsigned parity;

[[noreturn]] void resume(unsigned thread) {
  machine.thread.x = thread;
  Fibre& fibre = fibres[thread];
  if (fibre.running) _longjmp(fibre.context, 1);
  fibre.running = true;
  _longjmp(fibre.start, 1);
}

[[noreturn]] void pass_on(Stop stop) {
  fibres[machine.thread.x].stop = stop;
  const unsigned turn = (machine.thread.x ^ scramble) + 1;
  if (turn < wave_end) resume(turn ^ scramble);
  _longjmp(scheduler, 1);
}

void barrier(int line) {
  if (!_setjmp(fibres[machine.thread.x].context)) pass_on({Wait::kBarrier, line});
}

const Offer* share(const void* bytes, unsigned size, int line) {
  std::memcpy(&offered[parity][machine.thread.x], bytes, size);
  if (!_setjmp(fibres[machine.thread.x].context)) pass_on({Wait::kShuffle, line});
  return offered[parity ^ 1] + wave_begin;
}

void fibre_main() {
  if (!_setjmp(fibres[machine.thread.x].start)) _longjmp(scheduler, 1);
  kernel->run(kernel_argument);
  pass_on({Wait::kExit, 0});
}

void create_fibre(char* stack) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stack, 0, kStackBytes};
  makecontext(&context, fibre_main, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

void create_fibres() {
  static char* stacks;
  if (stacks) return;
  stacks = new char[kMostThreads * kStackBytes];
  for (machine.thread.x = 0; machine.thread.x < kMostThreads; ++machine.thread.x)
    create_fibre(stacks + machine.thread.x * kStackBytes);
}

void run_lanes(unsigned first) {
  if (!_setjmp(scheduler)) resume(first);
}

Stop run_wave(unsigned first, unsigned wave_size, Random& random) {
  wave_begin = first, wave_end = first + wave_size;
  for (;; parity ^= 1) {
    scramble = random() % wave_size;
    machine.first_lane = scramble;
    run_lanes(first ^ scramble);
    const Stop stop = fibres[first].stop;
    for (unsigned lane = first; lane < wave_end; ++lane) {
      const Stop other = fibres[lane].stop;
      const bool shuffles = stop.wait == Wait::kShuffle || other.wait == Wait::kShuffle;
      require(other == stop, shuffles ? "a shuffle that some lanes miss" : "a divergent barrier");
    }
    if (stop.wait != Wait::kShuffle) return stop;
  }
}

}  // namespace

Machine machine{{}, {}, {}, {}, 0, barrier, share};

void run_block(const Entry& entry, const void* argument, unsigned wave_size, Random& random) {
  create_fibres();
  kernel = &entry, kernel_argument = argument;
  for (unsigned thread = 0; thread < machine.threads.x; ++thread) fibres[thread].running = false;
  const unsigned waves = machine.threads.x / wave_size;
  unsigned order[kMostThreads];
  std::iota(order, order + waves, 0);
  Stop stop{};
  do {
    std::shuffle(order, order + waves, random);
    for (unsigned i = 0; i < waves; ++i) {
      const Stop reached = run_wave(order[i] * wave_size, wave_size, random);
      require(i == 0 || reached == stop, "a divergent barrier");
      stop = reached;
    }
  } while (stop.wait != Wait::kExit);
}

}  // namespace simulator

// Each kernel has one argument, declared in its folder's params.h. The host compiles those files
// too, so they include no other library. This one has what all share.
#pragma once

#include "shared/bounds.h"

namespace kvfuse {

constexpr int kThreads = 256;
constexpr int kChunk = 8;  // elements that a thread loads at once: 16 bytes of a 16-bit type

constexpr int kSide = 16;  // of a matrix unit's tile

constexpr int kLineChunks = 8;         // of a 16-bit type, in a line of 128 bytes
constexpr int kLinesAlignment = 1024;  // of SharedLines

constexpr int kMostOperands = 8;  // of a Pointwise

constexpr int kMostLargeSharedBytes = 42 << 10;  // of a stage, so that any GPU has room

constexpr int parts_of(int whole, int part) { return (whole + part - 1) / part; }

// An input whose address or width changes from token to token, though the step is replayed.
// The host writes those into `slot`.
struct FeedSlot {
  const void* data;
  long long width;
};
struct Feed {
  const FeedSlot* slot;  // if null, `fixed` holds
  FeedSlot fixed;
};

// The first failed check sets `failed`, which gates every store to a cache, and leaves its
// details in mapped memory, where the host finds them after the step's one synchronisation.
struct Verdict {
  int* failed;
  Fault* fault;
};

// In which a projection's kernel reads its input.
enum class InputOrder { kAsDeclared, kOfBatch, kOfLines };

// The same, with what it depends on: the step, and the projection's weights.
struct Arrangement {
  InputOrder order;
  int rows, bits, run_chunks;
};

struct SinkParams {
  void* output;
  const void* operands[kMostOperands];
};

struct PointwiseParams {
  SinkParams sink;
  long long elements, width;
};

struct PermuteParams {
  const float* x;
  const int* order;
  float* y;
  long long elements;
};

struct NormInputs {
  const void *x, *weight, *bias;
  float epsilon;
};

struct NormParams {
  NormInputs in;
  SinkParams sink;
};

struct ChainParams {
  const unsigned *before, *fed;
  unsigned* after;
  unsigned link;
};

// What a link of the chain makes of a number.
constexpr unsigned chained(unsigned number, unsigned fed, unsigned link) {
  return number * 31 + (fed ^ link);
}

struct BlockPlace {
  unsigned x, y;
};

// A kernel's launch, as the monokernel reads it.
struct alignas(16) Launch {
  int kernel;
  unsigned first_ticket;
  BlockPlace grid;
  char argument[576];
};

// Zero between launches. The counts of tickets lie in cache lines of their own.
struct Progress {
  alignas(128) unsigned long long taken;
  alignas(128) unsigned long long ended;
  unsigned long long left;  // blocks
};

struct MonokernelParams {
  const Launch* launches;
  const int* launch_of_ticket;
  unsigned tickets;
  Progress* progress;
  Verdict verdict;
};

}  // namespace kvfuse

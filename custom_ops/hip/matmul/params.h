// The arguments of the kernels that read weights. The host compiles this file too.
#pragma once

#include "hip/attention/params.h"

namespace kvfuse {

constexpr int kTileSide = 64;     // of the output of one block of project_tiles
constexpr int kMostParts = 3;     // the outputs of a Project
constexpr int kFinishedRows = 4;  // by one thread of project_finish

// The chunks of quantised weights that a lane loads at once: up to 16 bytes, within one block.
constexpr int run_chunks(int in_features, int bits, int block) {
  int chunks = 16 / bits;
  while (block % (chunks * kChunk) || in_features % (chunks * kChunk)) chunks /= 2;
  return chunks;
}

struct WeightParams {
  const void* data;
  const void* scales;
  const void* zero_points;
};

struct EmbedParams {
  Feed ids;  // counted from `first_row`; if empty, they are 0, 1, 2, ...
  WeightParams weights;
  long long first_row, rows;
  SinkParams sink;
  Verdict verdict;
  bool ids_are_input = false;  // of the step, so that no stage makes them
};

// Weights that a projection brings into L2 for a later one: `bytes` of each piece.
constexpr int kPrefetchPieces = 256;
struct Prefetch {
  const char* first;
  int stride, bytes;
};
struct Prefetches {
  Prefetch waiting, working[2];  // before it has its input, and after
};

struct ProjectParams {
  NormInputs in;
  WeightParams weights;
  const void* bias;
  int rows;
  void* arranged;  // the input, as project_batch reads it
  void* sums;      // [rows][out_features], between a matrix product and its epilogue
  SinkParams sinks[kMostParts];
  CacheParams cache;
  Prefetches prefetches;
  Unmerged unmerged;
};

}  // namespace kvfuse

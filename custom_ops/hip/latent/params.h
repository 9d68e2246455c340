// The arguments of the kernels for latent attention. The host compiles this file too.
#pragma once

#include "hip/matmul/params.h"

namespace kvfuse {

struct AppendLatentParams {
  const void* x;
  const float *gain, *shift;  // the last may be null
  float epsilon;
  long long tokens;
  CacheParams cache;
};

// How a block of latent attention divides its work, and its shared memory.
struct LatentBlock {
  int row_tiles;  // of 16 queries
  int parts;      // of the channels: a wave has one part of one tile of rows
  int slots;      // of a tile of keys
  int stages;     // such tiles in shared memory
  bool is_lined;  // whether they are SharedLines
  int key_bytes, wave;

  constexpr int rows() const { return 16 * row_tiles; }
  constexpr int threads() const { return row_tiles * parts * wave; }
  // So that four keys start in different banks.
  constexpr int key_stride() const {
    return is_lined ? key_bytes : parts_of(key_bytes, 128) * 128 + 32;
  }
  constexpr int tile_bytes() const { return slots * key_stride(); }
  constexpr int score_bytes() const { return parts * rows() * slots * sizeof(float); }
  constexpr int shared_bytes() const {
    return stages * tile_bytes() + score_bytes() + (2 * threads() + 1) * sizeof(int) +
           (is_lined ? kLinesAlignment : 0);
  }
};

// Each split's share of the results. A row is one head of one token.
struct LatentSplits {
  static constexpr int kTurn = 32;    // the adjacent slots that each takes in turn
  static constexpr int kLong = 2048;  // a row may have one for so many of its slots
  static constexpr float kUnused = -1;

  struct alignas(8) Summary {
    float maximum, total;  // with a total of zero or kUnused, the means may hold anything
  };

  void* means;         // [rows][count][latent size], of the type in which the keys are multiplied
  Summary* summaries;  // [rows][count], the unused ones last
  int count;
  int usual;  // as many as fill the GPU if all rows are equally long
  // Each 32 channels of a mean are 4 by 4 pairs. A lane of LinedKeys has a column of them, and
  // stores it at once, as a row.
  bool is_transposed;
};

// Of packed rows, those with a single token can have a launch and splits of their own.
enum class LatentRowSet { kAll, kSingles, kOthers };

struct LatentParams {
  const void *query, *rotary_query, *keys;
  const float *cos, *sin;
  Slots slots;
  bool holds_past;  // whether the slots before the spans were there before the step
  const bool* occupied;
  const long long* selected;
  int selected_count;
  const float* key_scale;  // of each channel
  float scale;
  LatentRowSet rows;
  LatentSplits splits;
  void* output;
  Verdict verdict;
};

constexpr int kMergedChannels = 128;  // of a block of merge_latent

// How the waves of a block of project_heads divide a head's matrix.
struct HeadTiling {
  static constexpr int kSegment = 128;  // the inputs that a wave multiplies at once

  int parts = 1;  // of the inputs
  int columns;    // of the output, in a block

  constexpr HeadTiling(int in_features, int waves) : columns(16 * waves) {
    while (parts < waves && parts * kSegment < in_features) parts *= 2, columns /= 2;
  }
};

struct HeadsParams {
  const void* x;
  WeightParams weights;
  int tokens;
  void* output;
};

// For kernels that do other work beside a product for each head, or before it.
struct HeadsAndAppendParams {
  HeadsParams heads;
  AppendLatentParams append;
};
struct MergedHeadsParams {
  HeadsParams heads;
  LatentSplits splits;
  // Weights of later kernels. Each block of the first token has one piece of each.
  Prefetch ahead[6];
};

}  // namespace kvfuse

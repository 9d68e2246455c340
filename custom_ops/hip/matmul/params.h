// The arguments of the kernels that read weights. The host compiles this file too.
#pragma once

#include "hip/attention/params.h"

namespace kvfuse {

constexpr int kTileSide = 64;      // of the output of one block of project_tiles
constexpr int kMostParts = 3;      // the outputs of a Project
constexpr int kFinishedPairs = 2;  // by one thread of finish_stripes
constexpr int kFinishedRows = 4;   // by one thread of project_finish

// The chunks of quantised weights that a lane loads at once: up to 16 bytes, within one block.
constexpr int run_chunks(int in_features, int bits, int block) {
  int chunks = 16 / bits;
  while (block % (chunks * kChunk) || in_features % (chunks * kChunk)) chunks /= 2;
  return chunks;
}

constexpr int kOneRowRuns = 8;  // of a column, in a piece of project_one

// Of a WeightStream: the places in which its waves leave their sums.
constexpr int stream_shares(int waves, int wave_pieces, int tile_pieces) {
  return waves + (waves * wave_pieces - 1) / tile_pieces;
}

// Of project_staged: the chunks of the depth in a step, and in a row of its input.
constexpr int kMostStepChunks = 32;
constexpr int staged_row_chunks(int in_features) {
  return parts_of(in_features, kMostStepChunks * kChunk) * kMostStepChunks;
}

// The steps whose scales and zero points are copied together, as a short copy costs what a full one
// does.
constexpr int side_steps(int block, int step_chunks, int scale_bits) {
  int steps = 1;
  while (steps < 8 && scale_bits && 2 * steps * step_chunks * kChunk * scale_bits <= 128LL * block)
    steps *= 2;
  return steps;
}

// How a column's scales or zero points for those steps are copied: as `pieces` aligned pieces.
struct SideStrip {
  int piece_bytes, pieces;
  bool starts_aligned;

  constexpr int bytes() const { return piece_bytes * pieces; }
};

// `bits` are those of a block's entry, and zero if there is no such array.
constexpr SideStrip side_strip(int in_features, int block, int step_chunks, int scale_bits,
                               int bits) {
  if (!bits) return {4, 0, true};
  const int step = side_steps(block, step_chunks, scale_bits) * step_chunks * kChunk,
            row_bytes = parts_of(parts_of(in_features, block) * bits, 8);
  const int entries = parts_of(step, block) + (step % block && block % step);
  for (int piece = 16; piece >= 4 && step % block == 0; piece /= 2) {
    if (entries * bits % (8 * piece) == 0 && row_bytes % piece == 0)
      return {piece, entries * bits / 8 / piece, true};
  }
  return {4, parts_of(32 - bits + entries * bits, 32), false};
}

// Who multiplies what. Blocks take the whole tiles in turn. The steps of the other tiles make one
// line, of which each block takes a stripe.
struct Stripes {
  int row_tiles, tile_rows, tile_columns, steps;
  int whole_tiles, whole_rounds;
  int cut_tiles, stripe_steps;
};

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
  bool arranges_output;  // see OrderOffer
  void* arranged;        // the input, as project_batch or project_staged reads it
  void* sums;  // between a product and its epilogue: [rows][out_features], or the stripes' own
  SinkParams sinks[kMostParts];
  CacheParams cache;
  Prefetches prefetches;
  Unmerged unmerged;
  Stripes stripes;
};

}  // namespace kvfuse

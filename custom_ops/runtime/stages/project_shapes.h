// How the kernels for a few rows divide a projection among blocks, waves and registers.
#pragma once

#include "runtime/stages/weights.h"

namespace kvfuse::gpu {

// Of project_rows, which explains the names.
struct RowsShape {
  static constexpr int kSmallResidentBlocks = 2;
  static constexpr int kMergingLoads = 4;  // attention's splits take the other registers

  // Memory is fastest with short blocks that have all of a few adjacent columns in flight at once.
  RowsShape(const Weights& weights, int rows, const Properties& gpu, int most_loads = 8) {
    const int64_t chunks = weights.in_features / kChunk;
    while (split * gpu.wave_size < std::min<int64_t>(chunks, kThreads)) split *= 2;
    const int steps = static_cast<int>(ceil_div(chunks, split * gpu.wave_size));
    const int loads = weights.bits == 32 ? 4 : most_loads;
    pairs = std::min(loads / 2, gpu.wave_size / rows);
    while (pairs > 2 && 2 * pairs * steps > loads) pairs /= 2;
    depth = std::clamp(loads / (2 * pairs), 1, steps);
    blocks = ceil_div(weights.out_features, 2 * pairs * kThreads / (split * gpu.wave_size));
    is_small = rows == 1 && steps == 1 && blocks <= kSmallResidentBlocks * gpu.multiprocessors;
    resident = rows > 1 ? 1 : is_small ? kSmallResidentBlocks : 4;
  }

  bool is_small;  // all of its weights fit in registers, as floats
  int resident;
  int split = 1, pairs, depth;
  int64_t blocks;
};

// Of project_batch.
struct BatchShape {
  static constexpr int kResidentBlocks = 2;

  BatchShape(const Weights& weights, int rows, const Properties& gpu) {
    constexpr int kTileColumns = 16;
    const int lanes_of_row = gpu.wave_size / (gpu.vendor == Vendor::kNvidia ? 8 : kTileColumns);
    const int64_t segment = int64_t{weights.run_chunks} * kChunk * lanes_of_row;
    const int64_t segments = ceil_div(weights.in_features, segment);
    const int64_t steps = ceil_div(segments, kThreads / gpu.wave_size);
    const int64_t tiles = ceil_div(weights.out_features, kTileColumns);
    // A block takes several tiles if they are quantised, and so little work, or only a few.
    const int64_t resident = kResidentBlocks * gpu.multiprocessors;
    const bool stays = weights.is_quantised() || rows > 16 || tiles <= 4 * resident;
    const int64_t most_blocks = stays ? resident : tiles;
    // Registers allow the deeper stream only if they hold little else.
    const bool is_deep = weights.is_quantised() ? rows == 1 && tiles <= resident : rows <= 16;
    const int most_in_flight = !is_deep ? 4 : weights.is_quantised() ? 7 : 8;
    in_flight = static_cast<int>(ceil_div(steps, ceil_div(steps, most_in_flight)));
    // Rounds that are all full, and of whole lines, are faster than a deeper stream.
    for (int even = 4; even <= most_in_flight && !weights.is_quantised(); even += 2) {
      if (steps % even == 0) in_flight = even;
    }
    blocks = ceil_div(tiles, ceil_div(tiles, most_blocks));
    in_lines = weights.is_quantised() || rows <= 16;  // more dense rows are 2% slower so
    arranged_row_bytes = segments * segment * 2;
  }

  bool in_lines;
  int in_flight;
  int64_t blocks, arranged_row_bytes;
};

}  // namespace kvfuse::gpu

// How the kernels for a few rows divide a projection among blocks, waves and registers.
#pragma once

#include "runtime/device/tuning.h"
#include "runtime/stages/weights.h"

namespace kvfuse::gpu {

// Of one row, which each block of project_batch holds.
constexpr int64_t kMostSharedInputBytes = kMostLargeSharedBytes - (2 << 10);

// The size of each of the fewest equal shares, none above `most`.
inline int64_t even_share(int64_t whole, int64_t most) {
  return ceil_div(whole, ceil_div(whole, most));
}

// Of project_rows; hip/matmul/team.h explains the names. Memory is fastest with short blocks that
// have all of a few adjacent columns in flight at once.
class RowsShape {
 public:
  RowsShape(const Weights& weights, int rows, const Properties& gpu, int bytes_in_flight)
      : rows_(rows) {
    const Tuning tuning = tuning_of(gpu);
    const int64_t chunks = weights.in_features / kChunk;
    while (team_waves_ * gpu.wave_size < std::min<int64_t>(chunks, kThreads)) team_waves_ *= 2;
    const int team_lanes = team_waves_ * gpu.wave_size;
    const int steps = static_cast<int>(ceil_div(chunks, team_lanes));
    const int load_bytes = kChunk * std::max(weights.bits, 16) / 8;  // codes come with a scale
    const int loads = std::max(bytes_in_flight / load_bytes, kFewestLoads);
    pairs_ = std::min(loads / 2, gpu.wave_size / rows);
    while (2 * pairs_ > kFewestLoads && 2 * pairs_ * steps > loads) pairs_ /= 2;
    depth_ = std::clamp(loads / (2 * pairs_), 1, steps);
    is_light_ = tuning.is_light(weights.bytes(), gpu.multiprocessors);
    blocks = ceil_div(weights.out_features, 2 * pairs_ * kThreads / team_lanes);
    is_small = rows == 1 && steps == 1 && blocks <= tuning.small_blocks_each * gpu.multiprocessors;
    if (rows == 1) resident = is_small ? tuning.small_blocks_each : tuning.streaming_blocks_each;
  }

  // The kernels' RowsShape.
  std::string form() const {
    return Builder::instance("RowsShape", is_light_, is_small, rows_, pairs_, team_waves_, depth_);
  }

  bool is_small;
  int resident = 1;
  int64_t blocks;

 private:
  static constexpr int kFewestLoads = 4;  // a chunk of each column of two pairs

  bool is_light_;
  int rows_, team_waves_ = 1, pairs_, depth_;
};

// Of project_batch.
class BatchShape {
 public:
  BatchShape(const Weights& weights, int rows, const Properties& gpu)
      : tuning_(tuning_of(gpu)),
        is_quantised_(weights.is_quantised()),
        is_light_(tuning_.is_light(weights.bytes(), gpu.multiprocessors)),
        rows_(rows),
        tiles_(ceil_div(weights.out_features, kSide)) {
    const int lanes_of_row = gpu.wave_size / tuning_.row_lanes;
    const int64_t segment = int64_t{weights.run_chunks} * kChunk * lanes_of_row;
    const int64_t segments = ceil_div(weights.in_features, segment);
    wave_segments_ = ceil_div(segments, kThreads / gpu.wave_size);
    all_resident_ = resident() * gpu.multiprocessors;
    arranged_row_bytes_ = segments * segment * size_of(weights.type());
  }

  // The kernels' BatchShape.
  std::string form() const {
    return Builder::instance("BatchShape", is_light_, reads_whole_lines(), rows_, in_flight());
  }
  // A shallow stream has few registers, and too few loads in flight for the usual blocks.
  int resident() const {
    const bool is_shallow = rows_ == 1 && wave_segments_ <= tuning_.shallow_batch_segments;
    return is_shallow ? tuning_.shallow_batch_blocks_each : tuning_.batch_blocks_each;
  }
  int64_t tiles() const { return tiles_; }
  int64_t blocks() const {
    return blocks_take_turns() ? even_share(tiles_, all_resident_) : tiles_;
  }
  int64_t arranged_row_bytes() const { return arranged_row_bytes_; }

 private:
  static constexpr int kSide = 16;  // in rows of the input, and in columns

  bool has_one_tile_of_rows() const { return rows_ <= kSide; }

  // With more dense rows, that is 2% slower.
  bool reads_whole_lines() const { return is_quantised_ || has_one_tile_of_rows(); }

  // A block takes several tiles, unless they are dense, of few rows, and many.
  bool blocks_take_turns() const {
    return is_quantised_ || !has_one_tile_of_rows() ||
           tiles_ <= tuning_.batch_tiles_in_turn * all_resident_;
  }

  // Registers allow the deeper stream only if they hold little else.
  int most_in_flight() const {
    const bool has_room =
        is_quantised_ ? rows_ == 1 && tiles_ <= all_resident_ : has_one_tile_of_rows();
    if (!has_room) return tuning_.batch_segments;
    return tuning_.deep_batch_segments - (is_quantised_ ? tuning_.segments_for_scales : 0);
  }

  // Dense rounds that are all full, and of whole lines, are faster than a deeper stream.
  int in_flight() const {
    for (int count = most_in_flight(); !is_quantised_ && count >= tuning_.batch_segments; --count) {
      if (count % 2 == 0 && wave_segments_ % count == 0) return count;
    }
    return static_cast<int>(even_share(wave_segments_, most_in_flight()));
  }

  Tuning tuning_;
  bool is_quantised_, is_light_;
  int rows_;
  int64_t tiles_, all_resident_, wave_segments_, arranged_row_bytes_;
};

// Of mix_choices, whose depth is known only with the number of a token's experts.
class MixShape {
 public:
  MixShape(const Weights& weights, const Properties& gpu)
      : resident(tuning_of(gpu).batch_blocks_each),
        in_flight_(weights.is_quantised() ? tuning_of(gpu).mix_segments
                                          : tuning_of(gpu).deep_batch_segments),
        tiles_(BatchShape(weights, 1, gpu).tiles()),
        all_resident_(resident * gpu.multiprocessors) {}

  // The kernels' BatchShape.
  std::string form() const { return Builder::instance("BatchShape", false, true, 1, in_flight_); }
  // For each of the tokens.
  int64_t blocks(int64_t tokens) const {
    return even_share(tiles_, std::max<int64_t>(all_resident_ / tokens, 1));
  }

  int resident;

 private:
  int in_flight_;
  int64_t tiles_, all_resident_;
};

}  // namespace kvfuse::gpu

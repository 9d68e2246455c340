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
  // With `may_widen`, a block may have more threads than usual.
  BatchShape(const Weights& weights, int rows, const Properties& gpu, bool may_widen = false)
      : tuning_(tuning_of(gpu)),
        is_quantised_(weights.is_quantised()),
        is_light_(tuning_.is_light(weights.bytes(), gpu.multiprocessors)),
        never_skips_(weights.experts && is_quantised_ && rows == 1),
        rows_(rows),
        multiprocessors_(gpu.multiprocessors),
        wave_size_(gpu.wave_size),
        resident_(tuning_.batch_blocks_each),
        tiles_(ceil_div(weights.out_features, kSide)) {
    const int lanes_of_row = gpu.wave_size / tuning_.row_lanes;
    const int64_t segment = int64_t{weights.run_chunks} * kChunk * lanes_of_row;
    segments_ = ceil_div(weights.in_features, segment);
    arranged_row_bytes_ = segments_ * segment * size_of(weights.type());
    if (may_widen && rows == 1) threads_ = threads_for(segments_);
    wave_segments_ = ceil_div(segments_, threads_ / gpu.wave_size);
    if (!weights.experts && gains_from_more_blocks()) resident_ = tuning_.shallow_batch_blocks_each;
    if (threads_ > kThreads) resident_ = 1;
    all_resident_ = resident_ * gpu.multiprocessors;
  }

  // The kernels' BatchShape.
  std::string form() const {
    return Builder::instance("BatchShape", is_light_, reads_whole_lines(), never_skips_, rows_,
                             threads_, in_flight());
  }
  int threads() const { return threads_; }
  int resident() const { return resident_; }
  int64_t tiles() const { return tiles_; }
  int64_t segments() const { return segments_; }  // of a column
  int64_t blocks() const {
    return blocks_take_turns() ? even_share(tiles_, all_resident_) : tiles_;
  }
  int64_t arranged_row_bytes() const { return arranged_row_bytes_; }

  // For columns of that many segments. Usual blocks that start as another kernel ends would share
  // the first multiprocessors that come free, and leave others idle.
  int threads_for(int64_t segments) const {
    const bool is_deep = segments * wave_size_ > tuning_.shallow_batch_segments * kThreads;
    return is_quantised_ && is_deep && tiles_ <= multiprocessors_ ? tuning_.lone_block_threads
                                                                  : kThreads;
  }

 private:
  static constexpr int kSide = 16;  // in rows of the input, and in columns

  // A shallow stream needs few registers, and then no tile has to wait for a turn.
  bool gains_from_more_blocks() const {
    const int64_t each = ceil_div(tiles_, multiprocessors_);
    return is_quantised_ && rows_ == 1 && wave_segments_ <= tuning_.shallow_batch_segments &&
           each > tuning_.batch_blocks_each && each <= tuning_.shallow_batch_blocks_each;
  }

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
  bool is_quantised_, is_light_, never_skips_;
  int rows_, multiprocessors_, wave_size_, resident_, threads_ = kThreads;
  int64_t tiles_, all_resident_, segments_, wave_segments_, arranged_row_bytes_;
};

// Of mix_choices. It takes any number of experts for a token, but is fastest with `k`.
class MixShape {
 public:
  MixShape(const Weights& weights, int k, const Properties& gpu) {
    const Tuning tuning = tuning_of(gpu);
    const BatchShape of_one(weights, 1, gpu);
    const int64_t segments = k * of_one.segments();
    threads_ = of_one.threads_for(segments);
    const int most = weights.is_quantised() ? tuning.mix_segments : tuning.deep_batch_segments;
    in_flight_ = static_cast<int>(even_share(ceil_div(segments, threads_ / gpu.wave_size), most));
    if (!weights.is_quantised()) in_flight_ += in_flight_ % 2;  // two segments are a line
    resident_ = threads_ > kThreads ? 1 : tuning.batch_blocks_each;
    tiles_ = of_one.tiles();
    all_resident_ = resident_ * gpu.multiprocessors;
  }

  // The kernels' BatchShape.
  std::string form() const {
    return Builder::instance("BatchShape", false, true, true, 1, threads_, in_flight_);
  }
  int threads() const { return threads_; }
  int resident() const { return resident_; }
  // For each of the tokens.
  int64_t blocks(int64_t tokens) const {
    return even_share(tiles_, std::max<int64_t>(all_resident_ / tokens, 1));
  }

 private:
  int threads_, resident_, in_flight_;
  int64_t tiles_, all_resident_;
};

}  // namespace kvfuse::gpu

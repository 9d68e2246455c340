// How the kernels for a few rows divide a projection among blocks, waves and registers.
#pragma once

#include <numeric>

#include "runtime/device/tuning.h"
#include "runtime/stages/weights.h"

namespace kvfuse::gpu {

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

// Of a WeightStream; hip/matmul/weight_stream.h explains the names.
class StreamShape {
 public:
  // Of project_one, if the GPU is shared by that many at once, each of that many matrices in turn.
  static StreamShape of_one_row(const Weights& weights, const Properties& gpu, int together = 1,
                                int in_turn = 1) {
    const Tuning tuning = tuning_of(gpu);
    const int groups = gpu.wave_size / tuning.row_lanes;
    const int piece = kOneRowRuns * weights.run_chunks * kChunk;
    const int runs = weights.bits == 4   ? tuning.one_row_runs
                     : weights.bits == 8 ? tuning.one_row_byte_runs
                                         : tuning.dense_runs;
    StreamShape shape(weights, gpu, kSide * groups / kOneRowRuns,
                      in_turn * parts_of(weights.in_features, piece), runs,
                      kSide / tuning.row_lanes, together);
    shape.input_bytes_ = (shape.pieces_ + 1) * piece * size_of(weights.type());
    return shape;
  }

  static StreamShape of_batch(const Weights& weights, int rows, const Properties& gpu) {
    const Tuning tuning = tuning_of(gpu);
    const int piece = gpu.wave_size / tuning.row_lanes * weights.run_chunks * kChunk;
    const int runs =
        weights.is_quantised() || rows > tuning.row_lanes ? tuning.batch_runs : tuning.dense_runs;
    StreamShape shape(weights, gpu, kSide, parts_of(weights.in_features, piece), runs,
                      kSide * rows / gpu.wave_size, 1);
    // Two rounds are quicker if they are equal.
    if (weights.is_quantised() && shape.share_ < 2 * shape.in_flight_)
      shape.hold(static_cast<int>(even_share(shape.share_, shape.in_flight_)));
    shape.arranged_row_bytes = shape.pieces_ * piece * size_of(weights.type());
    return shape;
  }

  // The kernels' StreamShape.
  std::string form() const {
    return Builder::instance("StreamShape", is_light_, threads, block_tiles_, share_, together_,
                             in_flight_);
  }

  bool fits(const Properties& gpu) const {
    return shared_bytes() + kOtherSharedBytes <= gpu.shared_bytes;
  }

  const Kernel* sized(Kernel* kernel) const {
    kernel->threads = threads, kernel->resident = resident_;
    if (shared_bytes() > kMostLargeSharedBytes)
      kernel->shared_bytes = static_cast<int>(shared_bytes());
    return kernel;
  }

  int threads;
  int64_t blocks, arranged_row_bytes = 0;

 private:
  static constexpr int kOtherSharedBytes = 1 << 10;

  StreamShape(const Weights& weights, const Properties& gpu, int tile_columns, int tile_pieces,
              int runs, int lane_sums, int together)
      : pieces_(tile_pieces), share_bytes_(gpu.wave_size * lane_sums * sizeof(float)) {
    const Tuning tuning = tuning_of(gpu);
    const int most_in_flight = runs * tuning.row_lanes / kSide;
    const int64_t tiles = ceil_div(weights.out_features, tile_columns);
    is_light_ = tuning.is_light(weights.bytes(), gpu.multiprocessors);
    const auto tiles_of_block = [&](int blocks_each) {
      return ceil_div(tiles, std::max(blocks_each * gpu.multiprocessors / together, 1));
    };
    const int most_shares =
        (lane_sums > 4 ? kMostLargeSharedBytes : tuning.stream_shares_bytes) / share_bytes_;
    // A lone block divides few tiles more evenly, and light ones pile up less on a multiprocessor.
    const int each = tuning.stream_blocks_each;
    const int64_t lone_runs = tiles_of_block(1) * pieces_ * gpu.wave_size;
    const bool is_uneven =
        tiles_of_block(each) * each * 100 > tiles_of_block(1) * tuning.uneven_percent;
    const bool is_lone =
        tuning.lone_block_threads > kThreads &&
        tiles_of_block(1) + tuning.lone_block_threads / gpu.wave_size <= most_shares &&
        ((is_uneven && lone_runs > kThreads * most_in_flight) ||
         (is_light_ && tiles_of_block(1) > 1 && lone_runs >= tuning.lone_block_threads));
    resident_ = is_lone ? 1 : each;
    threads = is_lone ? tuning.lone_block_threads : kThreads;
    const int most_tiles = most_shares - threads / gpu.wave_size;
    block_tiles_ = static_cast<int>(even_share(tiles_of_block(resident_), most_tiles));
    blocks = ceil_div(tiles, block_tiles_);

    waves_ = threads / gpu.wave_size;
    share_ = parts_of(block_tiles_ * pieces_, waves_);
    // Two pieces of 16-bit weights are a line, which one wave should read.
    if (!weights.is_quantised() && pieces_ % 2 == 0) share_ += share_ % 2;
    hold(std::min(share_, most_in_flight));
  }

  void hold(int pieces) {
    in_flight_ = pieces;
    together_ = std::gcd(std::gcd(share_, pieces_), in_flight_);
  }

  int64_t shared_bytes() const {
    return input_bytes_ + stream_shares(waves_, share_, pieces_) * share_bytes_;
  }

  bool is_light_;
  int pieces_, share_bytes_, resident_, waves_, block_tiles_, share_, in_flight_, together_;
  int64_t input_bytes_ = 0;
};

}  // namespace kvfuse::gpu

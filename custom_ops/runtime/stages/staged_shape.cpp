#include "runtime/stages/staged_shape.h"

#include "runtime/device/compiler.h"

namespace kvfuse::gpu {
namespace {

constexpr int kChunkBytes = 16;
constexpr int kMostStepRuns = 16;  // of a column, for the loaders' sake

}  // namespace

StagedShape::StagedShape(const Weights& weights, int tile_rows, const Properties& gpu)
    : weights_(&weights),
      tuning_(tuning_of(gpu)),
      rows_(tile_rows),
      multiprocessors_(gpu.multiprocessors),
      wave_size_(gpu.wave_size) {
  const bool is_tall = rows_ >= tuning_.tall_tile_rows;
  wave_tiles_ = is_tall ? tuning_.tall_wave_tiles : 1;
  loaders_ = gpu.multiplies_asynchronously ? tuning_.loader_threads : 0;
  const int column_bytes = is_tall ? tuning_.tall_step_bytes : tuning_.short_step_bytes;
  const int fewest_chunks =
      std::max(kLineChunks, weights.run_chunks * wave_size_ / tuning_.row_lanes);
  step_chunks_ = std::clamp(column_bytes / weights.bits, fewest_chunks,
                            std::min(kMostStepChunks, kMostStepRuns * weights.run_chunks));

  const int room = gpu.shared_bytes - kLinesAlignment;
  const auto fits = [&] { return room / slot_bytes() >= tuning_.fewest_staged_slots; };
  while (!fits() && step_chunks_ > fewest_chunks) step_chunks_ /= 2;
  while (!fits() && wave_tiles_ > 1) wave_tiles_ /= 2;
  const bool copies_alone = gpu.vendor == Vendor::kNvidia && capability_of(gpu.architecture) >= 80;
  const int wanted = copies_alone ? tuning_.staged_weight_bytes / weight_bytes() : 0;
  if (fits()) slots_ = std::clamp(wanted, tuning_.fewest_staged_slots, room / slot_bytes());
}

std::vector<StagedKernel> StagedShape::declare_all(Builder& builder, const Weights& weights,
                                                   const char* function, const char* parameter,
                                                   const std::string& form,
                                                   const std::vector<std::string>& more) {
  const Properties& gpu = builder.properties();
  const Tuning tuning = tuning_of(gpu);
  std::vector<StagedKernel> declared;
  for (int rows = tuning.most_tile_rows; rows >= kSide; rows -= kSide) {
    const StagedShape shape(weights, rows, gpu);
    if (!shape.slots_) continue;
    if (!declared.empty() && rows * tuning.tile_rows_percent > 100 * declared.back().shape.rows_)
      continue;
    std::vector<std::string> arguments{form, shape.form()};
    arguments.insert(arguments.end(), more.begin(), more.end());
    Kernel* kernel = builder.bulk_kernel(function, parameter, arguments);
    kernel->is_on_demand = true;
    kernel->threads = kThreads + shape.loaders_;
    kernel->shared_bytes = shape.slots_ * shape.slot_bytes() + kLinesAlignment;
    // Blocks that start as another kernel ends would share the first multiprocessors that come
    // free.
    if (gpu.overlaps_kernels)
      kernel->shared_bytes = std::max(kernel->shared_bytes, gpu.shared_bytes / 2 + kLinesAlignment);
    declared.push_back({shape, kernel});
  }
  require(!declared.empty(), "the GPU has too little shared memory");
  return declared;
}

std::string StagedShape::form() const {
  const int lane_chunks = step_chunks_ * tuning_.row_lanes / wave_size_;
  return Builder::instance("StagedShape", rows_, loaders_, wave_tiles_, step_chunks_, slots_,
                           std::min(tuning_.unpacked_chunks, lane_chunks / 2));
}

int StagedShape::columns() const { return kThreads / wave_size_ * wave_tiles_ * kSide; }
int StagedShape::steps() const { return parts_of(weights_->in_features, step_chunks_ * kChunk); }

int64_t StagedShape::input_row_bytes() const {
  return int64_t{staged_row_chunks(weights_->in_features)} * kChunkBytes;
}

int StagedShape::weight_bytes() const {
  int column_bytes = step_chunks_ * weights_->bits;
  for (int bits : {weights_->scale_bits(), weights_->zero_point_bits()})
    column_bytes += side_strip(weights_->in_features, weights_->block, step_chunks_,
                               weights_->scale_bits(), bits)
                        .bytes();
  return columns() * column_bytes;
}

int StagedShape::slot_bytes() const { return rows_ * step_chunks_ * kChunkBytes + weight_bytes(); }

// Unpacking and multiplying add up; only reading overlaps them.
int64_t StagedShape::step_cost() const {
  const int64_t weights = int64_t{columns()} * step_chunks_ * kChunk;
  const int64_t unpacking = weights * tuning_.unpacking_percent / 100;
  return std::max(weights * weights_->bits / 8,
                  unpacking + weights * rows_ / tuning_.products_for_each_byte);
}

StagedShape::Division StagedShape::divide(int64_t rows) const {
  const int64_t row_tiles = ceil_div(rows, rows_), tiles = row_tiles * column_tiles();
  require(tiles + 2 * most_blocks() <= INT32_MAX,
          "the step is too large; send fewer tokens at once");
  const int64_t rounds = tiles / most_blocks(), rest = tiles % most_blocks();
  const int64_t all_rounds = ceil_div(tiles, most_blocks());
  Division whole{};
  whole.stripes = {.row_tiles = static_cast<int>(row_tiles),
                   .tile_rows = rows_,
                   .tile_columns = columns(),
                   .steps = steps(),
                   .whole_tiles = static_cast<int>(tiles),
                   .whole_rounds = static_cast<int>(all_rounds),
                   .cut_tiles = 0,
                   .stripe_steps = 0};
  whole.blocks = ceil_div(tiles, all_rounds);
  whole.cost = all_rounds * tile_cost();

  const int64_t stripe_steps =
      std::max(ceil_div(rest * steps(), most_blocks()), ceil_div(steps(), tuning_.most_stripes));
  const int64_t stripes = ceil_div(rest * steps(), stripe_steps);
  const int64_t sums_bytes = int64_t{rows_} * columns() * sizeof(float);
  Division cut = whole;
  cut.stripes.whole_tiles = static_cast<int>(tiles - rest);
  cut.stripes.whole_rounds = static_cast<int>(rounds);
  cut.stripes.cut_tiles = static_cast<int>(rest);
  cut.stripes.stripe_steps = static_cast<int>(stripe_steps);
  cut.blocks = rounds ? most_blocks() : stripes;
  cut.partial_bytes = (stripes + rest) * sums_bytes;
  cut.finishing = {
      ceil_div(std::min<int64_t>(rows, rows_) * columns(), 2 * kFinishedPairs * kThreads), rest};
  cut.cost = rounds * tile_cost() + stripe_steps * step_cost() + tuning_.stripes_cost_bytes +
             cut.partial_bytes / multiprocessors_;
  return rest && cut.cost < whole.cost ? cut : whole;
}

}  // namespace kvfuse::gpu

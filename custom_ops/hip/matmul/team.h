// How project_rows divides its work. A team of waves shares a few pairs of columns: each lane
// multiplies its own chunks of them, and a few lanes then finish a pair of one row each.
#pragma once

#include "hip/matmul/projection.h"

namespace kvfuse {

template <bool kLight, bool kSmall, int kMostRows, int kTeamPairs, int kWavesEach, int kInFlight>
struct RowsShape {
  static constexpr bool kIsLight = kLight;  // see Tuning::is_light
  static constexpr bool kIsSmall = kSmall;  // one row, and all weights fit in registers, as floats
  static constexpr int kRows = kMostRows, kPairs = kTeamPairs, kColumns = 2 * kPairs;
  static constexpr int kWaves = kvfuse::kWaves, kTeamWaves = kWavesEach;
  static constexpr int kDepth = kInFlight;  // a lane's chunks in flight, of each column
  static_assert(kRows * kPairs <= kWave, "each lane finishes at most one row of one pair");
};

// The pair of a row that a lane finishes, if it does.
struct Finisher {
  int row, pair;
  bool exists;
};

template <class Form, class Shape>
struct Team {
  using Weights = typename Form::Weights;
  using Epilogue = typename Form::Epilogue;
  static constexpr int kRows = Shape::kRows, kColumns = Shape::kColumns;
  static constexpr int kTeamWaves = Shape::kTeamWaves, kStride = kTeamWaves * kWave;
  static constexpr int kSteps = parts_of(Weights::kChunks, kStride);
  static constexpr int kBusyWaves = least(kTeamWaves, parts_of(Weights::kChunks, kWave));
  using Held = typename Weights::Held[kColumns];  // a lane's weights of one step

  int lane = own_lane(), wave = own_wave(), member = wave % kTeamWaves;
  int first_pair = (own_block().x * (kWaves / kTeamWaves) + wave / kTeamWaves) * Shape::kPairs;

  KVFUSE_DEVICE int chunk_at(int step) const { return step * kStride + member * kWave + lane; }
  KVFUSE_DEVICE bool has_chunk(int step) const {
    return step < kSteps && (Weights::kChunks % kStride == 0 || chunk_at(step) < Weights::kChunks);
  }

  KVFUSE_DEVICE void fetch(const ProjectParams& p, int step, Held& to) const {
    if (!has_chunk(step)) return;
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      const int column = Epilogue::column(least(first_pair + c / 2, Epilogue::kPairs - 1), c % 2);
      to[c] = Weights::fetch(p.weights, column, chunk_at(step));
    }
  }

  // The loads that need no input.
  KVFUSE_DEVICE void start(const ProjectParams& p, Held (&held)[Shape::kDepth]) const {
    constexpr int kPause = kTuning.pause_of_projection(kBusyWaves, kWaves);
    if (Shape::kIsSmall && Shape::kIsLight) give_way(kPause);
#pragma unroll
    for (int step = 0; step < Shape::kDepth; ++step) fetch(p, step, held[step]);
    Form::Norm::template prefetch_constants<Weights::kIn>(p.in);
  }

  // In the last wave, which has the fewest chunks, and often none.
  KVFUSE_DEVICE Finisher finisher(const ProjectParams& p) const {
    const int row = lane % kRows, pair = first_pair + lane / kRows;
    return {row, pair,
            member == kTeamWaves - 1 && lane < kRows * Shape::kPairs &&
                (kRows == 1 || row < p.rows) && pair < Epilogue::kPairs};
  }

  // Adds up the lanes of each wave. `squares` are those of the input.
  KVFUSE_DEVICE void share(const float (&sums)[kRows][kColumns],
                           const float (&squares)[kRows]) const {
#pragma unroll
    for (int r = 0; r < kRows && member < kBusyWaves; ++r) {
      shares()[wave][r][lane / (kWave / kColumns)] = scatter_sums(sums[r]);
      if constexpr (Form::kDividesLast) shares()[wave][r][kColumns] = sum_lanes(squares[r]);
    }
  }

  // Adds up the waves, and runs the epilogue. All threads call it.
  KVFUSE_DEVICE void finish(const ProjectParams& p, const Finisher& own, Epilogue& epilogue) const {
    if (own.exists) epilogue.aim(p, own.row, own.pair);
    __syncthreads();
    if (!own.exists) return;
    float a = 0, b = 0, square = 0;
#pragma unroll
    for (int other = 0; other < kBusyWaves; ++other) {
      const float* share = shares()[wave - member + other][own.row];
      a += share[lane / kRows * 2], b += share[lane / kRows * 2 + 1];
      if constexpr (Form::kDividesLast) square += share[kColumns];
    }
    const float factor =
        Form::kDividesLast ? rsqrtf(square * (1.0f / Weights::kIn) + p.in.epsilon) : 1;
    epilogue.finish(p, own.row, own.pair, {{a * factor, b * factor}});
  }

 private:
  using Shares = float[kWaves][kRows][kColumns + 1];  // the last is the sum of squares

  static KVFUSE_DEVICE Shares& shares() {
    __shared__ Shares memory;
    return memory;
  }
};

}  // namespace kvfuse

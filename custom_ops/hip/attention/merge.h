// How a decode job's softmax states become its result: those of a block's waves meet in shared
// memory, and those of the blocks in messages to the block that started last; or see unmerged.h.
#pragma once

#include "hip/attention/attention.h"

namespace kvfuse {

// Two floats on their way to another block. An empty box is zero and a full one has its lowest
// bit set, so a message needs no flag and no fence. Its reader empties the box again.
struct Message {
  unsigned long long bits;

  static KVFUSE_DEVICE Message of(float a, float b) {
    return {static_cast<unsigned long long>(__float_as_uint(b)) << 32 | __float_as_uint(a) | 1};
  }
  KVFUSE_DEVICE float operator[](int i) const { return __uint_as_float(unsigned(bits >> 32 * i)); }
};

// A wave's boxes: for each split, one for each lane's pair of channels, then their summary.
struct Boxes {
  static constexpr int kStride = kWave + 1, kInFlight = 16;
  unsigned long long* first;

  KVFUSE_DEVICE void send(int split, const Softmax<2>& state) const {
    unsigned long long* own = first + split * kStride;
    store_coherent(own + own_lane(), Message::of(state.sums[0], state.sums[1]).bits);
    if (own_lane() == 0) store_coherent(own + kWave, Message::of(state.total, state.maximum).bits);
  }

  // Up to kInFlight splits, from `begin` on. Lane i weighs the i-th for the whole wave.
  KVFUSE_DEVICE Softmax<2> receive(int begin, int count, const Verdict& verdict) const {
    const int weighed = own_lane() % kInFlight;
    unsigned long long* const of_lane = first + begin * kStride + own_lane();
    unsigned long long* const of_summary = first + (begin + weighed) * kStride + kWave;
    Message sums[kInFlight], summary = Message::of(0, kLowest);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) sums[i] = Message::of(0, 0);
    for (unsigned full = 0, polls = 0; !in_all_lanes(full & 1); ++polls) {
      if (polls == kMostPolls && report(verdict, {FaultKind::kStalled, 0, 0, 0, 0})) break;
      if (weighed < count) summary.bits = load_coherent(of_summary);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        if (i < count) sums[i].bits = load_coherent(of_lane + i * kStride);
      full = unsigned(summary.bits);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) full &= unsigned(sums[i].bits);
    }
    if (own_lane() < least(count, kInFlight)) store_coherent(of_summary, 0);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      if (i < count) store_coherent(of_lane + i * kStride, 0);

    Softmax<2> merged{summary[1]};
#pragma unroll
    for (int distance = kInFlight / 2; distance > 0; distance /= 2)
      merged.maximum = fmaxf(merged.maximum, exchange(merged.maximum, distance));
    const float own_weight = power_of_two(summary[1] - merged.maximum);
    // Without its mark: the total of a query that sees nothing must be exactly zero.
    merged.total = sum_lanes<kInFlight>(own_weight * Message{summary.bits & ~1ull}[0]);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float weight = __uint_as_float(read_lane(__float_as_uint(own_weight), i));
      merged.sums[0] += weight * sums[i][0], merged.sums[1] += weight * sums[i][1];
    }
    return merged;
  }
};

// A decode block's shared memory.
template <class Form, int kRows>
union DecodeShared {
  using Tiles = typename Form::Tiles;
  using Query = Operand<typename Form::Element, kRows>;
  static constexpr int kColumns = Tiles::kValueTiles * kSide;
  static constexpr int kBatch = kWaves * kColumns > 1024 ? 4 : 8;  // rows whose records fit at once
  static constexpr bool kHoldsQueries =
      (kHasFewRegisters && Tiles::kSteps * sizeof(Query) > kTuning.held_query_bytes) ||
      (Form::kSlice > kWidestSlice && !Form::kScaled);

  Query queries[kHoldsQueries ? Tiles::kSteps : 1][kWave];  // until the merge
  float records[kWaves][kBatch][kColumns + 8];  // each holds the sums, the maximum and the total
};

// The split that starts last merges them all. It waits only for blocks that already run.
template <bool kMergesSplits>
struct Arrival {
  SplitPlace place;
  unsigned started_before = 0;

  KVFUSE_DEVICE Arrival(const AttentionParams& p, SplitPlace its_place, int splits)
      : place(its_place) {
    if (kMergesSplits && threadIdx.x == kThreads - 1 && splits > 1)
      started_before = atomicInc(p.starts + place.first_block, splits - 1);
    if (!kMergesSplits && threadIdx.x == kThreads - 1 && place.own == 0)
      store_coherent(p.unmerged.splits, splits);
  }

  // The block can read the answer after its next barrier.
  KVFUSE_DEVICE void tell(bool& is_last, int splits) const {
    if (kMergesSplits && threadIdx.x == kThreads - 1)
      is_last = started_before == unsigned(splits - 1);
  }
};

template <bool kMergesSplits, class Form, int kRows>
KVFUSE_DEVICE void merge(const Job<Form, kRows>& job, const Queries<Form, kRows>& queries, int wave,
                         int splits, Arrival<kMergesSplits> arrival, float tensor_scale) {
  using Tiles = typename Form::Tiles;
  using Shared = DecodeShared<Form, kRows>;
  constexpr int kColumns = Shared::kColumns, kBatch = Shared::kBatch;
  constexpr int kWavesEach = parts_of(Form::kSlice / 2, kWave);  // row: a lane takes two channels
  auto& records = large_shared<Shared>().records;
  __shared__ bool last;
  arrival.tell(last, splits);

  for (int first_row = 0; first_row < kRows && first_row < job.rows(); first_row += kBatch) {
    if (first_row || Shared::kHoldsQueries) __syncthreads();
#pragma unroll
    for (int j = 0; j < kRows / kRowLanes; ++j) {
      const auto summary = queries.template summary<1>(j);
      const int row = row_lane() + j * kRowLanes - first_row;
      if (row < 0 || row >= kBatch) continue;
      float* record = records[wave][row];
#pragma unroll
      for (int i = 0; i < Tiles::kValueTiles * kDepth; ++i)
        record[i / kDepth * kSide + column_of(lane_group(), i % kDepth)] =
            queries.mixed[i / kDepth].at[j][i % kDepth];
      if (lane_group() == 0)
        record[kColumns] = summary.maximum, record[kColumns + 1] = summary.total;
    }
    __syncthreads();

    const auto each_own_run = [&](auto work) {
#pragma unroll 1
      for (unsigned at = wave; at < kBatch * kWavesEach; at += kWaves) {
        const int row = first_row + at / kWavesEach;
        if (!job.has(row)) continue;
        const SplitPlace& place = arrival.place;
        const int index =
            place.first_block * kRows * kWavesEach + (first_row * kWavesEach + at) * place.count;
        work(row, 2 * (at % kWavesEach * kWave + own_lane()),
             Boxes{job.p.boxes + index * Boxes::kStride});
      }
    };
    each_own_run([&](int row, int channel, Boxes boxes) {
      const int in_batch = row - first_row;
      const int column = Tiles::column_with(least(channel, Form::kSlice - 2));
      Softmax<2> merged;
#pragma unroll
      for (int other = 0; other < kWaves; ++other)
        merged.maximum = fmaxf(merged.maximum, records[other][in_batch][kColumns]);
#pragma unroll
      for (int other = 0; other < kWaves; ++other) {
        const float* record = records[other][in_batch];
        const float weight = power_of_two(record[kColumns] - merged.maximum);
        merged.total += weight * record[kColumns + 1];
        for (int i = 0; i < 2; ++i) merged.sums[i] += weight * record[column + i * kRowLanes];
      }
      if (kMergesSplits && splits > 1) return boxes.send(arrival.place.own, merged);
      if (channel >= job.channels) return;
      kMergesSplits ? job.template finish<2, 2, true>(row, channel, merged, tensor_scale)
                    : job.leave(arrival.place.own, row, channel, merged, tensor_scale);
    });
    // Only after all that it sends, as each of these waits for a round trip.
    if (!kMergesSplits || splits == 1 || !last) continue;
    each_own_run([&](int row, int channel, Boxes boxes) {
      Softmax<2> merged;
#pragma unroll 1
      for (int begin = 0; begin < splits; begin += Boxes::kInFlight)
        merged.merge(boxes.receive(begin, splits - begin, job.p.verdict));
      if (channel < job.channels)
        job.template finish<2, 2, true>(row, channel, merged, tensor_scale);
    });
  }
}

}  // namespace kvfuse

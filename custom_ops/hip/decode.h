// Attention for a few tokens a row. The slots are split over blocks and then over waves, and each
// wave reads its own straight into registers. The launch is the same for every length.
#pragma once

#include "hip/attention.h"

namespace kvfuse {

// Splits are whole steps of a wave and not too short, so a short context uses few of the blocks.
struct Split : SlotRange {
  int count;

  KVFUSE_DEVICE Split(SlotRange all, int step, int shortest) {
    const int length = most(all.end - all.begin, 1);
    const int each = most(parts_of(length, int(gridDim.y) * step) * step, shortest);
    count = parts_of(length, each);
    begin = all.begin + int(blockIdx.y) * each, end = least(begin + each, all.end);
  }
};

// Two floats on their way to another block. An empty box is zero, so a message needs no flag and
// no fence; its reader empties the box again.
struct Message {
  unsigned long long bits;

  static KVFUSE_DEVICE void send(unsigned long long* box, float a, float b) {
    const auto bits =
        ~(static_cast<unsigned long long>(__float_as_uint(b)) << 32 | __float_as_uint(a));
    store_coherent(box, bits ? bits : 1);  // that changes only which NaN it is
  }
  KVFUSE_DEVICE float operator[](int i) const { return __uint_as_float(unsigned(~bits >> 32 * i)); }
};

// Adds the other splits' states for one pair of channels. `boxes` are split 0's for the row.
template <int kPairs>
KVFUSE_DEVICE void merge_splits(Softmax<2>& merged, unsigned long long* boxes, int stride, int pair,
                                int splits) {
  constexpr int kInFlight = 16;
  for (int first = 0; first < splits; first += kInFlight) {
    Message sums[kInFlight], summaries[kInFlight];
    const auto is_other = [&](int i) { return first + i < splits && first + i != int(blockIdx.y); };
    for (bool complete = false; !complete;) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        sums[i] = summaries[i] = {~0ull};
        if (!is_other(i)) continue;
        sums[i] = {load_coherent(boxes + (first + i) * stride + pair)};
        summaries[i] = {load_coherent(boxes + (first + i) * stride + kPairs)};
      }
      complete = true;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) complete &= sums[i].bits && summaries[i].bits;
    }
    Softmax<2> batch;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      if (is_other(i)) batch.maximum = most(batch.maximum, summaries[i][0]);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float weight = is_other(i) ? power_of_two(summaries[i][0] - batch.maximum) : 0;
      batch.total += weight * summaries[i][1];
      batch.sums[0] += weight * sums[i][0], batch.sums[1] += weight * sums[i][1];
    }
    merged.merge(batch);
  }
}

// Merges the waves through shared memory. Then each split sends its state to the one that is
// `last`, which stores the result.
template <int kOwnWaves, class Form, int kRows>
KVFUSE_DEVICE void merge(const Job<Form, kRows>& job, const Queries<Form, kRows>& queries, int wave,
                         int splits, const bool& last, float tensor_scale) {
  using Tiles = typename Form::Tiles;
  constexpr int kColumns = Tiles::kValueTiles * kSide, kPairs = Form::kSlice / 2;
  constexpr int kBatch = least(kRows, 8), kStride = kRows * (kPairs + 1);
  __shared__ float records[kOwnWaves][kBatch][kColumns + 8];  // the sums, the maximum and the total
  unsigned long long* const boxes = job.p.boxes + Index(blockIdx.x) * gridDim.y * kStride;

  for (int first_row = 0; first_row < kRows && first_row < job.rows(); first_row += kBatch) {
    if (first_row) __syncthreads();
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

    for (int at = threadIdx.x; at < least(kBatch, job.rows()) * kPairs; at += kOwnWaves * kWave) {
      const int row = first_row + at / kPairs, pair = at % kPairs;
      if (!job.has(row) || 2 * pair >= job.channels) continue;
      Softmax<2> merged;
#pragma unroll
      for (int other = 0; other < kOwnWaves; ++other)
        merged.maximum = most(merged.maximum, records[other][at / kPairs][kColumns]);
#pragma unroll
      for (int other = 0; other < kOwnWaves; ++other) {
        const float* record = records[other][at / kPairs];
        const float weight = power_of_two(record[kColumns] - merged.maximum);
        merged.total += weight * record[kColumns + 1];
        for (int i = 0; i < 2; ++i)
          merged.sums[i] += weight * record[Tiles::column_with(2 * pair + i)];
      }
      unsigned long long* const of_row = boxes + row * (kPairs + 1);
      if (last) {
        if (splits > 1) merge_splits<kPairs>(merged, of_row, kStride, pair, splits);
        job.finish(row, 2 * pair, merged, tensor_scale);
      } else {
        Message::send(of_row + blockIdx.y * kStride + pair, merged.sums[0], merged.sums[1]);
        if (pair == 0)
          Message::send(of_row + blockIdx.y * kStride + kPairs, merged.maximum, merged.total);
      }
    }
  }
  if (!last || splits == 1) return;
  __syncthreads();
  for (int at = threadIdx.x; at < job.rows() * (kPairs + 1); at += kOwnWaves * kWave)
    for (int split = 0; split < splits; ++split) store_coherent(boxes + split * kStride + at, 0);
}

// While the kernel before still runs, the span may be the last step's, or anything. As a guess at
// which slots to bring into L2, that does no harm.
template <int kOwnWaves, class Form, int kRows>
KVFUSE_DEVICE void prefetch_slots(const Job<Form, kRows>& job, int wave, int step) {
  constexpr int kBytes = sizeof(typename Form::Stored);
  if constexpr (kOverlaps && Form::kSize * kBytes % 16 == 0) {
    const AttentionParams& p = job.p;
    const auto* spans = reinterpret_cast<const unsigned long long*>(p.slots.spans);
    const unsigned long long bits = load_coherent(spans + job.run.row);
    const Span span{int(bits), int(bits >> 32)};
    if (job.check(span).kind != FaultKind::kNone) return;
    const Split split(job.seen_by_any(span), step, p.shortest_split);
    const int end = least(split.end, split.begin + p.prefetched_slots);
    // A page holds all heads of a slot together, so the heads' blocks take turns.
    using Where = typename Form::Where;
    constexpr int kSlotElements = Where::kStride * Form::kSize;
    const int head = Where::kPaged ? job.kv_head : 0,
              run = Where::kPaged ? kSide : parts_of(end - split.begin, kOwnWaves);
    if (own_lane() || job.first_channel || run <= 0) return;
    for (int slot = split.begin + (wave * Where::kStride + head) * run; slot < end;
         slot += kOwnWaves * Where::kStride * run) {
      const int place = Where::place(p.slots, job.run.row, slot),
                page_size = int(p.slots.sizes.page_size);
      if (place == kNowhere) continue;
      const int count = least(run, Where::kPaged ? page_size - slot % page_size : end - slot);
      const Index offset = Index(place) * kSlotElements - head * Form::kSize;
      prefetch(job.keys + offset, count * kSlotElements * kBytes);
      prefetch(job.values + offset, count * kSlotElements * kBytes);
    }
  }
}

// A wave takes kCount tiles of slots at a step, and loads the next step's as it uses them up.
template <class Form, int kRows, int kOwnWaves, int kCount>
KVFUSE_DEVICE void decode(const AttentionParams& p) {
  using Tiles = typename Form::Tiles;
  constexpr int kStep = kCount * kSide, kRound = kOwnWaves * kStep;
  start_next_kernel();
  const Job<Form, kRows> job(p, blockIdx.x);
  const int wave = own_wave();
  prefetch_slots<kOwnWaves>(job, wave, kStep);
  await_inputs();
  if (job.run.count == 0) return;

  const Span span = p.slots.spans[job.run.row];
  const float tensor_scale = job.of_tensor(p.value_scale);
  if (report(p.verdict, job.check(span))) return;
  const Split split(job.seen_by_any(span), kStep, p.shortest_split);
  if (int(blockIdx.y) >= split.count) return;

  typename Tiles::template Keys<> keys[kCount];
  typename Tiles::template Values<> values[kCount];
  int slot = split.begin + wave * kStep;
  decltype(job.places(0, 0)) places[kCount];
  if (slot < split.end) {
#pragma unroll
    for (int t = 0; t < kCount; ++t) places[t] = job.places(slot + t * kSide, split.end);
#pragma unroll
    for (int t = 0; t < kCount; ++t) keys[t].load(job.keys, places[t]);
#pragma unroll
    for (int t = 0; t < kCount; ++t) values[t].load(job.values, places[t], job.channels);
  }

  // The split that starts last merges them all. It waits only for blocks that already run.
  unsigned started_before = 0;
  if (threadIdx.x == kOwnWaves * kWave - 1 && split.count > 1)
    started_before = atomicAdd(p.starts + blockIdx.x, 1u);

  Queries<Form, kRows> queries(job, span, 0);
  const SlotRange common = job.seen_by_all(span);
  for (; slot < split.end; slot += kRound) {
    const bool has_next = slot + kRound < split.end;
    Sums<kRows> scores[kCount];
#pragma unroll
    for (int t = 0; t < kCount; ++t) {
      const auto earlier = places[t];
      places[t] = job.places(slot + kRound + t * kSide, split.end);
      Sums<kRows> halves[2] = {};  // two chains of dependent instructions
#pragma unroll
      for (int step = 0; step < Tiles::kSteps; ++step)
        multiply(halves[step % 2], queries.operands[step],
                 keys[t].operand(step / Tiles::kStepsEach, step % Tiles::kStepsEach));
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const bool is_hidden = Form::kMasked && earlier[column_of(lane_group(), i)] == kNowhere;
#pragma unroll
        for (int j = 0; j < kRows / kRowLanes; ++j)
          scores[t].at[j][i] =
              is_hidden ? minus_infinity() : halves[0].at[j][i] + halves[1].at[j][i];
      }
      if (has_next) keys[t].load(job.keys, places[t]);
    }

    Operand<typename Form::Element, kRows> weights[kCount];
    queries.weigh(job, scores, slot, slot < common.begin || slot + kStep > common.end, weights);
#pragma unroll
    for (int t = 0; t < kCount; ++t) {
#pragma unroll
      for (int tile = 0; tile < Tiles::kValueTiles; ++tile)
        multiply(queries.mixed[tile], weights[t],
                 values[t].operand(tile / Tiles::kTilesEach, tile % Tiles::kTilesEach));
      if (has_next) values[t].load(job.values, places[t], job.channels);
    }
  }

  __shared__ bool last;
  if (threadIdx.x == kOwnWaves * kWave - 1) {
    last = started_before == unsigned(split.count - 1);
    if (last && split.count > 1) p.starts[blockIdx.x] = 0;
  }
  merge<kOwnWaves>(job, queries, wave, split.count, last, tensor_scale);
}

}  // namespace kvfuse

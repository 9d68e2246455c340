// What the decode and the prefill kernel share: a block's job, and a wave's running softmax.
// A row of a tile is one query head of one token; all rows of a job read the same KV head.
#pragma once

#include "hip/attention/cache_tiles.h"
#include "hip/attention/params.h"
#include "hip/matmul/input_orders.h"

namespace kvfuse {

constexpr float kLowest = -3.0e38f;  // finite, so that the difference of two empty maxima is 0

template <class QueryType, class StoredType, class OutputType, class BiasType, class SinkType,
          class GateType, int kQueryHeads, int kKeyHeads, int kHeadSize, bool kIsPaged,
          bool kIsMasked, bool kIsCapped, bool kIsShifted, int kSliceLimit,
          int kValueHeadSize = kHeadSize>
struct AttentionForm {
  using Query = QueryType;
  using Stored = StoredType;
  using Output = OutputType;
  using Bias = BiasType;
  using Sinks = SinkType;
  using Gate = GateType;
  static constexpr int kHeads = kQueryHeads, kKvHeads = kKeyHeads, kSize = kHeadSize;
  static constexpr int kValueSize = kValueHeadSize, kSlice = least(kValueSize, kSliceLimit);
  static constexpr bool kMasked = kIsMasked, kCapped = kIsCapped, kScaled = sizeof(Stored) == 1;
  static constexpr bool kShifted = kIsShifted;  // the keys have an offset
  using Where = Addressing<kIsPaged, kKvHeads>;
  using Tiles = CacheTiles<Stored, kSize, kSlice, Where::kStride, kValueSize>;
  using Element = typename Tiles::Element;
  // Softmax weights and scaled queries are multiplied by this, so that their small parts count.
  static constexpr float kLift = kReadsSubnormalsAsZero && kSame<Element, Half> ? 0x1p14f : 1;
};

struct SlotRange {
  int begin, end;
};

// Which of its job's splits a block has.
struct SplitPlace {
  int own, count;
  int first_block;  // of the job, if each job's blocks were numbered together
};

// Softmax so far, for a few channels of one row. A weight is 2^(score - maximum).
template <int kCount>
struct Softmax {
  float maximum = kLowest, total = 0, sums[kCount] = {};

  KVFUSE_DEVICE void merge(const Softmax& other) {
    const float highest = most(maximum, other.maximum);
    const float own = power_of_two(maximum - highest),
                theirs = power_of_two(other.maximum - highest);
    maximum = highest;
    total = own * total + theirs * other.total;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] = own * sums[i] + theirs * other.sums[i];
  }
};

// Up to kRows rows, and one slice of their output's channels.
template <class Form, int kRows>
struct Job {
  using Stored = typename Form::Stored;
  using Where = typename Form::Where;
  static constexpr int kSize = Form::kSize, kGroup = Form::kHeads / Form::kKvHeads;
  static constexpr int kHeadTiles = QueryTile(kGroup, kRows).head_tiles;
  static constexpr int kHeadsEach = QueryTile(kGroup, kRows).heads;
  static constexpr int kTokens = QueryTile(kGroup, kRows).tokens;
  static constexpr int kValueSize = Form::kValueSize, kSlices = parts_of(kValueSize, Form::kSlice);
  static constexpr int kJobsOfRun = kSlices * kHeadTiles * Form::kKvHeads;

  const AttentionParams& p;
  TokenRun run;
  int kv_head, first_in_group, first_channel, channels;
  const Stored *keys, *values;
  FeedSlot bias{};

  // Reads nothing that a kernel writes.
  KVFUSE_DEVICE Job(const AttentionParams& params, unsigned index)
      : Job(params, index, Where::template run<kTokens>(params.slots, index / kJobsOfRun)) {
    if (Where::kPaged && run.row_tokens <= p.listed_tokens) run.count = 0;
  }

  KVFUSE_DEVICE Job(const AttentionParams& params, unsigned index, TokenRun its_run)
      : p(params), run(its_run) {
    first_channel = index % kSlices * Form::kSlice, index /= kSlices;
    first_in_group = index % kHeadTiles * kHeadsEach, index /= kHeadTiles;
    kv_head = index % Form::kKvHeads;
    channels = least(Form::kSlice, kValueSize - first_channel);
    const Index origin = Where::origin(p.slots, run.row, kv_head);
    keys = static_cast<const Stored*>(p.keys) + origin * kSize;
    values = static_cast<const Stored*>(p.values) + origin * kValueSize + first_channel;
    if constexpr (kPresent<typename Form::Bias>) bias = resolve(p.bias);
  }

  // The job's row without a load: in a paged cache, right if all rows decode.
  static KVFUSE_DEVICE int likely_row(const AttentionParams& p, unsigned index) {
    return Where::template likely_row<kTokens>(p.slots, index / kJobsOfRun);
  }

  KVFUSE_DEVICE int rows() const { return run.count * kHeadsEach; }
  KVFUSE_DEVICE bool has(int row) const {
    return row < rows() && (kGroup % kHeadsEach == 0 || first_in_group + row % kHeadsEach < kGroup);
  }
  KVFUSE_DEVICE int token(int row) const { return run.first + row / kHeadsEach; }
  KVFUSE_DEVICE int head(int row) const {
    return kv_head * kGroup + first_in_group + row % kHeadsEach;
  }
  KVFUSE_DEVICE Index first_element(int row, int size = kSize) const {
    return (Index(run.row_start + token(row)) * Form::kHeads + head(row)) * size;
  }

  KVFUSE_DEVICE Fault check(Span span) const {
    const Fault fault = Where::check(p.slots, run, span);
    const bool has_bias = kPresent<typename Form::Bias>;
    return has_bias && fault.kind == FaultKind::kNone ? check_bias(run.row, span.total, bias.width)
                                                      : fault;
  }

  // From the first slot that token `early` sees to the last that token `late` sees.
  KVFUSE_DEVICE SlotRange seen_by(Span span, int early, int late) const {
    return {p.window ? most(span.start + early + 1 - p.window, 0) : 0,
            p.causal ? least(span.start + late + 1, span.total) : span.total};
  }
  KVFUSE_DEVICE SlotRange seen_by_any(Span span) const {
    return seen_by(span, run.first, run.first + run.count - 1);
  }
  KVFUSE_DEVICE SlotRange seen_by_all(Span span) const {
    return seen_by(span, run.first + run.count - 1, run.first);
  }

  // What says where the lane's slot of a tile lies. It is loaded a round before it is used: loads
  // return in order, so waiting for it sooner would mean waiting for the tile in flight.
  struct Lookup {
    int first, end, page;
    unsigned is_occupied;

    KVFUSE_DEVICE int slot() const { return least(first + own_lane() % kSide, most(end - 1, 0)); }
  };

  template <bool kReadsMask = true>
  KVFUSE_DEVICE Lookup look_up(int first, int end) const {
    Lookup found{first, end, 0, 0};
    if (end <= 0) return found;
    found.page = Where::page(p.slots, run.row, found.slot());
    if constexpr (Form::kMasked && kReadsMask)
      found.is_occupied = reinterpret_cast<const unsigned char*>(
          p.occupied)[run.row * p.slots.sizes.page_size + found.slot()];
    return found;
  }

  // A wrong page has been reported, so any place will do for it.
  KVFUSE_DEVICE int own_place(const Lookup& found) const {
    return most(Where::place_in(p.slots, found.page, found.slot()), 0);
  }

  KVFUSE_DEVICE auto places(const Lookup& found) const {
    if constexpr (Form::kMasked) {
      const bool is_held = found.is_occupied && found.first + own_lane() % kSide < found.end;
      return ScatteredPlaces<true>{is_held ? own_place(found) : kNowhere};
    } else {
      return places_without_mask(found);
    }
  }

  KVFUSE_DEVICE auto places_without_mask(const Lookup& found) const {
    if constexpr (Where::kPaged) {
      return ScatteredPlaces<false>{own_place(found)};
    } else {
      return AdjacentPlaces{found.first, most(found.end - 1, 0)};
    }
  }

  // `channel` counts from the slice's first. The sums are runs of kRun channels, a tile apart.
  template <int kCount, int kRun = kCount, bool kMayArrange = false>
  KVFUSE_DEVICE void finish(int row, int channel, Softmax<kCount> state, float tensor_scale) const {
    add_sink(row, state);
    channel += first_channel;
    const float factor =
        state.total == 0 ? 0 : tensor_scale * reciprocal(state.total * Form::kLift);
    const Index first = first_element(row, kValueSize) + channel;
    float runs[kCount / kRun][kRun];
#pragma unroll
    for (int n = 0; n < kCount / kRun; ++n) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) runs[n][i] = state.sums[n * kRun + i];
      scale(runs[n], channel + n * kSide, factor);
      if constexpr (kPresent<typename Form::Gate>) {
        float gates[kRun];
        load_run<typename Form::Gate>(p.gate, first + n * kSide, gates);
#pragma unroll
        for (int i = 0; i < kRun; ++i) runs[n][i] *= sigmoid(gates[i]);
      }
    }
    if constexpr (kMayArrange && sizeof(typename Form::Output) == 2) {
      if (p.arrangement.order != InputOrder::kAsDeclared)
        return store_arranged<typename Form::Output, Form::kHeads * kValueSize>(
            p.output, p.arrangement, run.row_start + token(row), head(row) * kValueSize + channel,
            runs[0]);
    }
#pragma unroll
    for (int n = 0; n < kCount / kRun; ++n)  // last, as no load could pass a store
      store_run<typename Form::Output>(p.output, first + n * kSide, runs[n]);
  }

  // As `finish`, for one split's share.
  KVFUSE_DEVICE void leave(int split, int row, int channel, Softmax<2> state,
                           float tensor_scale) const {
    if (split == 0) add_sink(row, state);
    channel += first_channel;
    scale(state.sums, channel, tensor_scale / Form::kLift);
    float* own =
        static_cast<float*>(p.output) + split * Unmerged::floats_of_split(Form::kHeads, kSize);
    store_run<float>(own, head(row) * kSize + channel, state.sums);
    if (channel == 0)
      store_run<float>(own, Form::kHeads * kSize + 2 * head(row), {state.maximum, state.total});
  }

  // They have left L2 since the last step.
  KVFUSE_DEVICE void prefetch_scales() const {
    const int channel = threadIdx.x * (128 / sizeof(float));
    if (!Form::kScaled || channel >= kSize) return;
    if (p.key_scale.per_channel) prefetch(p.key_scale.data + kv_head * kSize + channel);
    if (p.value_scale.per_channel && channel < kValueSize)
      prefetch(p.value_scale.data + kv_head * kValueSize + channel);
  }

  static KVFUSE_DEVICE float of_tensor(Scale scale) {
    return Form::kScaled && !scale.per_channel ? *scale.data : 1;
  }

 private:
  template <int kCount>
  KVFUSE_DEVICE void add_sink(int row, Softmax<kCount>& state) const {
    if constexpr (kPresent<typename Form::Sinks>)
      state.merge({most(load<typename Form::Sinks>(p.sinks, head(row)) * kLog2E, kLowest), 1});
  }

  template <int kCount>
  KVFUSE_DEVICE void scale(float (&sums)[kCount], int channel, float factor) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sums[i] *= factor;
      if (Form::kScaled && p.value_scale.per_channel)
        sums[i] *= p.value_scale.data[kv_head * kValueSize + channel + i];
    }
  }
};

// The softmax of kRows rows of a job, in one wave. A lane keeps that of the rows that it holds.
template <class Form, int kRows>
struct RunningSoftmax {
  static constexpr int kOwn = kRows / kRowLanes;
  static constexpr bool kLinear =
      !Form::kCapped && !Form::kShifted && !kPresent<typename Form::Bias>;

  float factor[kOwn];                     // positive: from a product to a score
  float shift[kOwn];                      // what the keys' offset adds to a score
  float maximum[kOwn], total[kOwn] = {};  // the total is over this lane's columns
  SlotRange seen[kOwn];
  Index bias_row[kOwn];

  // Works out what the rows see.
  template <class Job>
  KVFUSE_DEVICE void see(const Job& job, Span span, int first_row) {
#pragma unroll
    for (int j = 0; j < kOwn; ++j) {
      const int row = own_row(job, first_row, j);
      const AttentionParams& p = job.p;
      seen[j] = job.seen_by(span, job.token(row), job.token(row));
      bias_row[j] = job.bias.width * (job.run.row * p.bias_row_stride +
                                      job.head(row) * p.bias_head_stride + job.token(row));
    }
  }

  // Readies the products with kCount tiles of keys for `exponentiate`. Unless `is_partial`, every
  // row sees every one of the slots.
  template <class Job, int kCount>
  KVFUSE_DEVICE void adjust(const Job& job, Sums<kRows> (&scores)[kCount], int first_slot,
                            bool is_partial) const {
    if (kLinear && !is_partial) return;
#pragma unroll
    for (int j = 0; j < kOwn; ++j)
#pragma unroll
      for (int i = 0; i < kCount * kDepth; ++i) {
        const int slot = first_slot + i / kDepth * kSide + column_of(lane_group(), i % kDepth);
        float& score = scores[i / kDepth].at[j][i % kDepth];
        const bool is_seen =
            slot >= seen[j].begin && slot < seen[j].end && (kLinear || score != minus_infinity());
        score = is_seen ? adjusted(job, score, j, slot) : minus_infinity();
      }
  }

  // Takes row j's scores into its maximum. Returns what its earlier weights must be multiplied by.
  template <int kCount>
  KVFUSE_DEVICE float raise_maximum(const Sums<kRows> (&scores)[kCount], int j) {
    float highest = maximum[j];
#pragma unroll
    for (int i = 0; i < kCount * kDepth; ++i)
      highest = fmaxf(highest, scores[i / kDepth].at[j][i % kDepth]);
    highest = reduce_row(highest, [](float a, float b) { return fmaxf(a, b); });
    const float decay = power_of_two((maximum[j] - highest) * exponent_unit(j));
    maximum[j] = highest;
    total[j] *= decay;
    return decay;
  }

  // Turns some of row j's scores into weights.
  KVFUSE_DEVICE void exponentiate(float (&run)[kDepth], int j) {
#pragma unroll
    for (float& x : run) total[j] += x = power_of_two((x - maximum[j]) * exponent_unit(j));
    if constexpr (Form::kLift != 1)
#pragma unroll
      for (float& weight : run) weight *= Form::kLift;
  }

  // Row j's maximum and total, with no sums yet.
  template <int kCount>
  KVFUSE_DEVICE Softmax<kCount> summary(int j) const {
    return {most(maximum[j] * exponent_unit(j), kLowest),
            reduce_row(total[j], [](float a, float b) { return a + b; })};
  }

 protected:
  template <class Job>
  static KVFUSE_DEVICE int own_row(const Job& job, int first_row, int j) {
    const int row = first_row + row_lane() + j * kRowLanes;
    return job.has(row) ? row : 0;
  }

 private:
  KVFUSE_DEVICE float exponent_unit(int j) const { return kLinear ? factor[j] * kLog2E : 1; }

  template <class Job>
  KVFUSE_DEVICE float adjusted(const Job& job, float product, int j, int slot) const {
    if constexpr (kLinear) return product;
    float score = product * factor[j];
    if constexpr (Form::kShifted) score += shift[j];
    if constexpr (Form::kCapped) score = job.p.softcap * tanhf(score / job.p.softcap);
    if constexpr (kPresent<typename Form::Bias>) {
      score += load<typename Form::Bias>(job.bias.data, bias_row[j] + slot);
      // A bias of the lowest float must not overflow into one that hides the slot outright.
      if (score < kLowest / 2 && score != minus_infinity()) return kLowest;
    }
    return score * kLog2E;
  }
};

// The same rows' queries and sums.
template <class Form, int kRows>
struct Queries : RunningSoftmax<Form, kRows> {
  using Tiles = typename Form::Tiles;
  using Element = typename Form::Element;
  using Base = RunningSoftmax<Form, kRows>;
  using Base::factor, Base::shift, Base::maximum, Base::kOwn;

  // A lane's chunks of a row, which its operands hold in turn, and the channel where each starts.
  static constexpr int kChunksEach = Tiles::kKeyRun / kChunk,
                       kChunks = Tiles::kKeyLoads * kChunksEach;
  static KVFUSE_DEVICE int channel_of(int n) {
    return Tiles::key_channel(n / kChunksEach) + n % kChunksEach * kChunk;
  }

  Operand<Element, kRows> operands[Tiles::kSteps];
  Sums<kRows> mixed[Tiles::kValueTiles] = {};

  // Of the lane's first channel in each of its rows.
  struct Addresses {
    const typename Form::Query* of_row[kOwn];

    template <class Job>
    KVFUSE_DEVICE Addresses(const Job& job, int first_row) {
#pragma unroll
      for (int j = 0; j < kOwn; ++j)
        of_row[j] = static_cast<const typename Form::Query*>(job.p.query) +
                    job.first_element(Base::own_row(job, first_row, j)) + Tiles::key_channel(0);
    }
  };

  template <class Job>
  KVFUSE_DEVICE Queries(const Job& job, const Addresses& addresses) {
#pragma unroll
    for (int j = 0; j < kOwn; ++j) load_row(job, addresses.of_row[j], j), maximum[j] = kLowest;
  }

  // Turns the products with kCount tiles of keys into weights, and brings `mixed` to their scale.
  template <class Job, int kCount>
  KVFUSE_DEVICE void weigh(const Job& job, Sums<kRows> (&scores)[kCount], int first_slot,
                           bool is_partial, Operand<Element, kRows> (&weights)[kCount]) {
    this->adjust(job, scores, first_slot, is_partial);
#pragma unroll
    for (int j = 0; j < kOwn; ++j) {
      const float decay = this->raise_maximum(scores, j);
#pragma unroll
      for (int i = 0; i < Tiles::kValueTiles * kDepth; ++i)
        mixed[i / kDepth].at[j][i % kDepth] *= decay;
#pragma unroll
      for (int tile = 0; tile < kCount; ++tile) {
        this->exponentiate(scores[tile].at[j], j);
        weights[tile].rows[j] = pack<Element>(scores[tile].at[j]);
      }
    }
  }

 private:
  // K's scale goes into the query, which a power of two then brings into the range of a half.
  template <class Job>
  KVFUSE_DEVICE void load_row(const Job& job, const typename Form::Query* query, int j) {
    using Query = typename Form::Query;
    const AttentionParams& p = job.p;
    const auto exists = [&](int n) {
      return Form::kSize % (Tiles::kKeyRun * kGroups) == 0 || channel_of(n) < Form::kSize;
    };
    Chunk<Query> chunks[kChunks] = {};
#pragma unroll
    for (int n = 0; n < kChunks; ++n)
      if (exists(n)) chunks[n] = Chunk<Query>::at(query + (channel_of(n) - channel_of(0)), 0);
    const auto of_channels = [&](const float* numbers, int n) {
      return Chunk<float>::at(numbers, (job.kv_head * Form::kSize + channel_of(n)) / kChunk);
    };
    if constexpr (Form::kShifted) {
      float sum = 0;
#pragma unroll
      for (int n = 0; n < kChunks; ++n) {
        if (!exists(n)) continue;
        const auto offsets = of_channels(p.key_offset, n);
#pragma unroll
        for (int i = 0; i < kChunk; ++i) sum += chunks[n][i] * offsets[i];
      }
      shift[j] = p.scale * reduce_row(sum, [](float a, float b) { return a + b; });
    }
    const float scale = p.scale * job.of_tensor(p.key_scale);
    if constexpr (kSame<Query, Element> && sizeof(Query) == 2) {
      if (scale > 0 && !(Form::kScaled && p.key_scale.per_channel)) {
        factor[j] = scale;
#pragma unroll
        for (int i = 0; i < 4 * kChunks; ++i)
          operands[i / (kDepth / 2)].rows[j].words[i % (kDepth / 2)] =
              chunks[i / 4].words[0].at[i % 4];
        return;
      }
    }
    float x[kChunks * kChunk], peak = 0;
    constexpr bool kIsWide = kChunks > 8;  // there are no registers for all of its scales
#pragma unroll
    for (int i = 0; i < kChunks * kChunk; ++i) x[i] = chunks[i / kChunk][i % kChunk];
    if (Form::kScaled && p.key_scale.per_channel) {
#pragma unroll
      for (int n = 0; n < kChunks; ++n) {
        if (!exists(n)) continue;
        const auto chunk = of_channels(p.key_scale.data, n);
#pragma unroll
        for (int i = 0; i < kChunk; ++i) x[n * kChunk + i] *= chunk[i];
        if (kIsWide && n % 4 == 3) finish_here<4 * kChunk>(x + (n - 3) * kChunk);
      }
    }
    float unit = 1, inverse = 1;
    if constexpr (kSame<Element, Half>) {
#pragma unroll
      for (int i = 0; i < kChunks * kChunk; ++i) peak = fmaxf(peak, fabsf(x[i]));
      peak = reduce_row(peak, [](float a, float b) { return fmaxf(a, b); });
      const unsigned bits = __float_as_uint(least(most(peak, 0x1p-60f), 0x1p100f)) & 0x7f800000;
      unit = __uint_as_float(bits), inverse = __uint_as_float(0x7f000000 - bits);
      if constexpr (Form::kLift != 1) unit /= Form::kLift, inverse *= Form::kLift;
    }
    inverse = scale > 0 ? inverse : scale < 0 ? -inverse : scale;
    factor[j] = scale == 0 ? 1 : fabsf(scale) * unit;
#pragma unroll
    for (int step = 0; step < Tiles::kSteps; ++step) {
      float run[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth; ++i) run[i] = x[step * kDepth + i] * inverse;
      operands[step].rows[j] = pack<Element>(run);
    }
  }
};

}  // namespace kvfuse

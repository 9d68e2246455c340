// A tile of a latent cache in shared memory. Each wave reads a part of it twice: as keys, where the
// parts take turns with the steps, and as values, of which they have adjacent slices.
#pragma once

#include "hip/arch/shared_lines.h"
#include "hip/attention/cache_tiles.h"

namespace kvfuse {

// For any type, size and chip: the keys lie one after the other.
template <class Stored, int kLatent, int kSize, int kParts, int kSlots, int kStride>
struct PaddedKeys {
  using Tiles = CacheTiles<Stored, kLatent, parts_of(kLatent, kParts), 1>;
  using Element = typename Tiles::Element;
  static constexpr int kSteps = parts_of(kSize, kSide* kParts), kValueTiles = Tiles::kValueTiles;
  static constexpr int kQueryRun = kDepth;  // the adjacent channels that a lane has of a step

  char* memory;

  static KVFUSE_DEVICE int in_step(int i) { return lane_group() * kDepth + i; }

  // Neither adjacent slots nor every other one share a bank.
  KVFUSE_DEVICE char* at(int slot, int byte) const {
    return memory + slot / 8 * 8 * kStride + (slot % 8 ^ slot % 8 / 4) * kStride + byte;
  }

  KVFUSE_DEVICE void multiply_keys(Sums<> (&scores)[kSlots / kSide],
                                   const Operand<Element> (&queries)[kSteps], int part) const {
#pragma unroll
    for (int tile = 0; tile < kSlots / kSide; ++tile)
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        multiply_now(scores[tile], queries[step],
                     keys(tile * kSide, (step * kParts + part) * kSide + in_step(0)));
  }

  template <class Work>
  KVFUSE_DEVICE void add_values(Sums<> (&mixed)[kValueTiles],
                                const Operand<Element> (&weights)[kSlots / kSide], int part,
                                Work meanwhile) const {
    meanwhile();
#pragma unroll
    for (int tile = 0; tile < kSlots / kSide; ++tile) {
      typename Tiles::template Values<> values;
#pragma unroll
      for (int n = 0; n < Tiles::kValueLoads * kDepth; ++n) {
        const int channel = part * kSlice + Tiles::value_channel(n / kDepth, row_lane());
        const bool exists = kSlice * kParts == kLatent || channel < kLatent;
        values.runs[n / kDepth][n % kDepth] = read<Tiles::kValueRun>(
            tile * kSide, column_of(lane_group(), n % kDepth), exists ? channel : 0);
      }
#pragma unroll
      for (int n = 0; n < kValueTiles; ++n)
        multiply_now(mixed[n], weights[tile],
                     values.operand(n / Tiles::kTilesEach, n % Tiles::kTilesEach));
    }
  }

  // Calls `visit(channel, run)` with the adjacent sums that the lane has of its j-th row.
  template <class Visit>
  static KVFUSE_DEVICE void each_run(const Sums<> (&mixed)[kValueTiles], int j, int part,
                                     Visit visit) {
    constexpr int kEach = kDepth / kHeldRows, kRun = least(Tiles::kValueRun, kChunk);
#pragma unroll
    for (int first = 0; first < kValueTiles * kDepth; first += kRun) {
      const int load = first / Tiles::kValueRun / kEach, i = first / Tiles::kValueRun % kEach;
      const int channel = part * kSlice + Tiles::value_channel(load, column_of(lane_group(), i)) +
                          first % Tiles::kValueRun;
      float run[kRun];
#pragma unroll
      for (int n = 0; n < kRun; ++n) {
        const int element = first % Tiles::kValueRun + n;
        run[n] = mixed[load * Tiles::kTilesEach + element / kHeldRows]
                     .at[j][i + element % kHeldRows * kEach];
      }
      if (kSlice * kParts == kLatent || channel < kLatent) visit(channel, run);
    }
  }
  // The same for LatentSplits::means.
  template <class Visit>
  static KVFUSE_DEVICE void each_mean(const Sums<> (&mixed)[kValueTiles], int j, int part,
                                      Visit visit) {
    each_run(mixed, j, part, visit);
  }

 private:
  static constexpr int kSlice = kValueTiles * kSide;

  // `first` is a multiple of 8.
  template <int kCount>
  KVFUSE_DEVICE auto read(int first, unsigned slot, int channel) const {
    return *reinterpret_cast<const Packed<kCount * sizeof(Stored) / 4>*>(
        at(slot % kSide, channel * sizeof(Stored)) + first * kStride);
  }

  // One step of the 16 keys from `first` on.
  KVFUSE_DEVICE Operand<Element> keys(int first, int channel) const {
    const bool exists = kSize % (kSide * kParts) == 0 || channel < kSize;
    Operand<Element> operand;
#pragma unroll
    for (int j = 0; j < kHeldRows; ++j) {
      const auto run = read<kDepth>(first + j * kRowLanes, row_lane(), exists ? channel : 0);
#pragma unroll
      for (int i = 0; i < kDepth * int(sizeof(Element)) / 4; ++i) {
        if constexpr (sizeof(Stored) == 1) {
          operand.rows[j].words[i] =
              to_halves(Stored{}, static_cast<unsigned short>(run.words[i / 2] >> i % 2 * 16));
        } else {
          operand.rows[j].words[i] = run.words[i];
        }
      }
    }
    return exists ? operand : Operand<Element>{};
  }
};

// For NVIDIA, 16-bit types and parts of whole lines. With `kTogether`, four waves that have one
// part leave their products to Hopper's matrix units.
template <class Stored, int kLatent, int kSize, int kParts, int kSlots, bool kTogether>
struct LinedKeys;

#ifdef KVFUSE_NVIDIA
template <class Stored, int kLatent, int kSize, int kParts, int kSlots, bool kTogether>
struct LinedKeys {
  using Element = Stored;
  using Lines = SharedLines<Stored, kSlots>;
  static constexpr int kSteps = kSize / kSide / kParts, kValueTiles = kLatent / kSide / kParts;
  static constexpr int kQueryRun = 2, kSlotTiles = kSlots / kSide;
  static_assert(kLineSteps % kParts == 0 && kValueTiles % kLineSteps == 0,
                "parts have whole lines");

  char* memory;

  static KVFUSE_DEVICE int in_step(int i) { return column_of(lane_group(), i); }

  KVFUSE_DEVICE char* at(unsigned slot, unsigned byte) const {
    return reinterpret_cast<char*>(&lines()[byte / 128].at(slot, byte % 128 / 16));
  }

  KVFUSE_DEVICE void multiply_keys(Sums<> (&scores)[kSlotTiles], Operand<Stored> (&queries)[kSteps],
                                   int part) const {
    if constexpr (kTogether) {
#ifdef KVFUSE_ASYNCHRONOUS
      const auto first = describe_tiles(memory + part * kStepBytes, 16, kLinesAlignment, true);
      pin(queries);
      start_together(scores, [&] {
#pragma unroll
        for (int step = 0; step < kSteps * kParts; step += kParts) {
          const int bytes = step / kLineSteps * sizeof(Lines) + step % kLineSteps * kStepBytes;
          start_products<kSlotTiles>(scores, queries[step / kParts], first + bytes / 16);
        }
      });
      await_products<0>(scores), pin(queries);
#endif
    } else {
      Sums<> others[kSlotTiles] = {};  // a second chain of dependent instructions
#pragma unroll
      for (int n = 0; n < kSteps * kSlotTiles; ++n) {
        const int step = n / kSlotTiles, tile = n % kSlotTiles, first = step * kParts;
        multiply((step % 2 ? others : scores)[tile], queries[step],
                 read<false>(first / kLineSteps, tile, first % kLineSteps + part));
      }
#pragma unroll
      for (int n = 0; n < kSlotTiles * kHeldRows; ++n)
#pragma unroll
        for (int i = 0; i < kDepth; ++i)
          scores[n / kHeldRows].at[n % kHeldRows][i] += others[n / kHeldRows].at[n % kHeldRows][i];
    }
  }

  template <class Work>
  KVFUSE_DEVICE void add_values(Sums<> (&mixed)[kValueTiles],
                                Operand<Stored> (&weights)[kSlotTiles], int part,
                                Work meanwhile) const {
    const int first = part * (kValueTiles / kLineSteps);
    if constexpr (kTogether) {
#ifdef KVFUSE_ASYNCHRONOUS
      pin(weights);
      start_weighted_sums(mixed, weights, lines() + first);
      meanwhile();
      await_products<0>(mixed), pin(weights);
#endif
    } else {
      meanwhile();
#pragma unroll
      for (int tile = 0; tile < kSlotTiles; ++tile)
#pragma unroll
        for (int n = 0; n < kValueTiles; ++n)
          multiply(mixed[n], weights[tile],
                   read<true>(first + n / kLineSteps, tile, n % kLineSteps));
    }
  }

  template <class Visit>
  static KVFUSE_DEVICE void each_run(const Sums<> (&mixed)[kValueTiles], int j, int part,
                                     Visit visit) {
#pragma unroll
    for (int n = 0; n < kValueTiles * kDepth; n += 2) {
      const float* sums = mixed[n / kDepth].at[j];
      float run[] = {sums[n % kDepth], sums[n % kDepth + 1]};
      visit((part * kValueTiles + n / kDepth) * kSide + in_step(n % kDepth), run);
    }
  }

  template <class Visit>
  static KVFUSE_DEVICE void each_mean(const Sums<> (&mixed)[kValueTiles], int j, int part,
                                      Visit visit) {
#pragma unroll
    for (int tile = 0; tile < kValueTiles; tile += 2) {
      float run[kChunk];
#pragma unroll
      for (int i = 0; i < kChunk; ++i) run[i] = mixed[tile + i / kDepth].at[j][i % kDepth];
      visit((part * kValueTiles + tile) * kSide + lane_group() * kChunk, run);
    }
  }

 private:
  static constexpr int kStepBytes = kSide * sizeof(Stored);

  KVFUSE_DEVICE Lines* lines() const { return reinterpret_cast<Lines*>(memory); }

  // 16 slots and 16 channels. The operand's rows are the slots, or transposed the channels.
  template <bool kTransposed>
  KVFUSE_DEVICE Operand<Stored> read(int line, int tile, int step) const {
    const unsigned lane = own_lane(), word = lane / 8 % 2, row = lane / 16;
    const unsigned slot = (kTransposed ? word : row) * 8 + lane % 8;
    const Words x =
        load_matrices<kTransposed>(&lines()[line].at(slot, 2 * step + (kTransposed ? row : word)) +
                                   tile * kSide * kLineChunks);
    return {{{{x.at[0], x.at[1]}}, {{x.at[2], x.at[3]}}}};
  }
};
#endif

}  // namespace kvfuse

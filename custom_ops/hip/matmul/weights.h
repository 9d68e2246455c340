// Weight formats, and the kernel that reads whole rows of one. A format loads a chunk of a row
// as it is stored, and converts it later, so that many loads can be in flight.
#pragma once

#include "hip/core/pointwise.h"
#include "hip/matmul/codes.h"
#include "hip/matmul/params.h"

namespace kvfuse {

// In bytes, of a block's entry in one of the arrays beside the codes.
template <class Weights, class Row>
constexpr Row side_offset(int side, Row row, unsigned block) {
  const unsigned bits = Weights::side_bits(side);
  return row * parts_of(parts_of(Weights::kIn, Weights::kBlockSize) * bits, 8) + block * bits / 8;
}

// For matrix units a lane loads a Run of chunks, and unpacks each to Elements in its own `order`.
template <class T, int kInFeatures, int kOutFeatures>
struct Dense {
  static constexpr int kIn = kInFeatures, kOut = kOutFeatures, kChunks = kIn / kChunk;
  static constexpr int kRunChunks = 1, kRunWords = 4, kRowWords = kChunks * kRunWords;
  using Element = T;
  using Held = Chunk<T>;
  using Run = Held;

  static KVFUSE_DEVICE WeightParams from_row(const WeightParams& weights, Index row) {
    return {static_cast<const T*>(weights.data) + row * kIn, nullptr, nullptr};
  }

  static KVFUSE_DEVICE Held fetch(const WeightParams& weights, Index row, int chunk) {
    return Held::template at<true>(weights.data, row * kChunks + chunk);
  }
  template <bool>
  static KVFUSE_DEVICE Run fetch_run(const WeightParams& weights, Index row, int run, int later) {
    return {{load_once(static_cast<const Words*>(weights.data) + row * kChunks + run + later)}};
  }

  static constexpr int kBlockSize = kIn;
  static constexpr int side_bits(int) { return 0; }
  template <class Side>
  static KVFUSE_DEVICE Run run_from(Packed<4> codes, unsigned, Side) {
    return {{{{codes.words[0], codes.words[1], codes.words[2], codes.words[3]}}}};
  }

  static constexpr bool kIsDense = true;
  static constexpr int order(int i) { return i; }
  static KVFUSE_DEVICE Packed<4> unpack(const Run& run, int) {
    const unsigned* words = run.words[0].at;
    return {{words[0], words[1], words[2], words[3]}};
  }
  static KVFUSE_DEVICE Packed<4> unscaled(const Run& run, int) { return unpack(run, 0); }
  static KVFUSE_DEVICE float scale_of(const Run&) { return 1; }
};

// MatMulNBits' layout: each code's number times a scale, with a scale and zero point a block.
template <class T, int kInFeatures, int kOutFeatures, class Coding, class Scale, int kBlock>
struct Quantised {
  static constexpr int kIn = kInFeatures, kOut = kOutFeatures, kChunks = kIn / kChunk;
  static constexpr int kBits = Coding::kBits;
  static constexpr int kBlocks = parts_of(kIn, kBlock), kWords = kChunk * kBits / 32;
  static constexpr int kRowWords = kBlocks * (kBlock / kChunk) * kWords;
  static constexpr int kZeroCodeBytes = parts_of(kBlocks * kBits, 8);  // of a row
  static constexpr int kRunChunks = run_chunks(kIn, kBits, kBlock);
  static constexpr int kRunWords = kRunChunks * kWords;
  static constexpr int kBlockSize = kBlock;
  using Element = T;

  // kCount chunks of one block.
  template <int kCount>
  struct Codes {
    unsigned codes[kCount * kWords];
    unsigned zero_point;  // a code, or a float's bits
    Scale scale;

    KVFUSE_DEVICE float operator[](int i) const {
      return Coding::number(codes, i, zero_point) * widen(scale);
    }
  };
  using Held = Codes<1>;
  using Run = Codes<kRunChunks>;

  static KVFUSE_DEVICE WeightParams from_row(const WeightParams& weights, Index row) {
    constexpr int kZeroBytes =
        Coding::kZeros == ZeroPoints::kNumbers ? kBlocks * sizeof(float) : kZeroCodeBytes;
    return {static_cast<const unsigned*>(weights.data) + row * kRowWords,
            static_cast<const Scale*>(weights.scales) + row * kBlocks,
            static_cast<const char*>(weights.zero_points) + row * kZeroBytes};
  }

  // The one that lies `later` after `index`. That is a constant, so it needs no arithmetic.
  template <int kCount = 1, bool kInLines = false, bool kWideScales = false>
  static KVFUSE_DEVICE Codes<kCount> fetch(const WeightParams& weights, Index row, unsigned index,
                                           int later = 0) {
    constexpr int kInBlock = kBlock / kChunk / kCount;
    if (later % (2 * kInBlock)) index += later, later = 0;  // two blocks may share a byte
    const unsigned block = index / kInBlock;
    const auto* codes = settled(static_cast<const unsigned*>(weights.data) + row * kRowWords +
                                index * (kCount * kWords)) +
                        later * (kCount * kWords);
    Codes<kCount> loaded;
    if constexpr (kCount * kWords == 4) {
      const auto* from = reinterpret_cast<const Words*>(codes);
      const Words words = kInLines ? load_once(from) : load_streaming(from);
#pragma unroll
      for (int i = 0; i < 4; ++i) loaded.codes[i] = words.at[i];
    } else {
#pragma unroll
      for (int i = 0; i < kCount * kWords; ++i) loaded.codes[i] = load_streaming(codes + i);
    }
    read_sides<kWideScales>(loaded, block, [&](int side) {
      return settled(static_cast<const char*>(side ? weights.zero_points : weights.scales) +
                     side_offset<Quantised>(side, row, 0) +
                     side_offset<Quantised>(side, 0u, block)) +
             side_offset<Quantised>(side, 0u, later / kInBlock);
    });
    return loaded;
  }
  // A wave that `kReadsFar` along few rows soon needs two lines of their scales.
  template <bool kReadsFar>
  static KVFUSE_DEVICE Run fetch_run(const WeightParams& weights, Index row, int run, int later) {
    constexpr bool kWide = kReadsFar && sizeof(Scale) == 2 && kBlocks * sizeof(Scale) >= 256;
    return fetch<kRunChunks, true, kWide>(weights, row, run, later);
  }

  // Beside the codes lie two arrays with an entry for each block: the scales, and the zero points.
  static constexpr int side_bits(int side) {
    if (side == 0) return 8 * sizeof(Scale);
    if (Coding::kZeros == ZeroPoints::kCodes) return kBits;
    return Coding::kZeros == ZeroPoints::kNumbers ? 32 : 0;
  }

  // `entry(side)` points at the block's.
  template <class Side>
  static KVFUSE_DEVICE Run run_from(Packed<kRunWords> codes, unsigned block, Side entry) {
    Run loaded;
#pragma unroll
    for (int i = 0; i < kRunWords; ++i) loaded.codes[i] = codes.words[i];
    read_sides(loaded, block, entry);
    return loaded;
  }

  static constexpr bool kIsDense = false;
  static constexpr int order(int i) { return order_of_codes(kBits, i); }

  static KVFUSE_DEVICE Packed<4> unpack(const Run& run, int chunk) {
    Packed<4> result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (Coding::template kPairsOf<T> && (kSame<Scale, T> || kSame<Scale, PowerOfTwo>)) {
        const unsigned numbers =
            Coding::template pair<T>(run.codes + chunk * kWords, i, run.zero_point);
        result.words[i] = multiply_add_pairs(T{}, numbers, as_pair(run.scale), kMinusZeros);
      } else {
        result.words[i] = to_pair(T{}, run[chunk * kChunk + order(2 * i)],
                                  run[chunk * kChunk + order(2 * i + 1)]);
      }
    }
    return result;
  }

  static KVFUSE_DEVICE Packed<4> unscaled(const Run& run, int chunk) {
    const auto number = [&](int i) {
      return Coding::number(run.codes, chunk * kChunk + order(i), run.zero_point);
    };
    Packed<4> result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (Coding::template kPairsOf<T>) {
        result.words[i] = Coding::template pair<T>(run.codes + chunk * kWords, i, run.zero_point);
      } else {
        result.words[i] = to_pair(T{}, number(2 * i), number(2 * i + 1));
      }
    }
    return result;
  }
  static KVFUSE_DEVICE float scale_of(const Run& run) { return widen(run.scale); }

 private:
  template <bool kWide = false, class Loaded, class Side>
  static KVFUSE_DEVICE void read_sides(Loaded& loaded, unsigned block, Side side) {
    const auto* scale = reinterpret_cast<const Scale*>(side(0));
    if constexpr (kWide) {
      loaded.scale = {load_widely(&scale->bits)};
    } else {
      loaded.scale = *scale;
    }
    loaded.zero_point = 1u << (kBits - 1);
    if constexpr (Coding::kZeros == ZeroPoints::kNumbers) {
      loaded.zero_point = *reinterpret_cast<const unsigned*>(side(1));
    } else if constexpr (Coding::kZeros == ZeroPoints::kCodes) {
      const unsigned byte = *reinterpret_cast<const unsigned char*>(side(1));
      loaded.zero_point = (byte >> (block * kBits % 8)) & ((1u << kBits) - 1);
    }
  }

  static KVFUSE_DEVICE unsigned as_pair(Scale scale) {
    if constexpr (kSame<Scale, T>) {
      return in_both_halves(scale.bits);
    } else {
      return to_pair(T{}, widen(scale), widen(scale));
    }
  }
};

// One thread a chunk. Serves the embedding, and unpacks quantised weights for the BLAS.
template <class Weights, class Sink>
KVFUSE_DEVICE void embed(const EmbedParams& p) {
  start_next_kernel();
  const auto* ids = static_cast<const long long*>(resolve(p.ids).data);
  if (!p.ids_are_input) await_inputs();
  const Index at = global_thread(), token = least(at / Weights::kChunks, p.rows - 1);
  const Index id = p.first_row + (ids ? ids[token] : token);
  const Index row = id < 0 ? id + Weights::kOut : id;  // as Gather does
  const bool is_outside = row < 0 || row >= Weights::kOut;
  const auto loaded = Weights::fetch(p.weights, is_outside ? 0 : row, int(at % Weights::kChunks));
  if (p.ids_are_input) await_inputs();
  if (at >= p.rows * Weights::kChunks) return;
  if (is_outside) report(p.verdict, {FaultKind::kTokenOutside, int(token), id, Weights::kOut, 0});
  float x[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i)
    x[i] =
        Sink::result(p.sink, at * kChunk + i, int(at % Weights::kChunks) * kChunk + i, loaded[i]);
  store_run<typename Sink::Output>(p.sink.output, at * kChunk, x);
}

}  // namespace kvfuse

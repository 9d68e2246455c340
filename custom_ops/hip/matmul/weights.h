// Weight formats, and the kernel that reads whole rows of one. A format loads a chunk of a row
// as it is stored, and converts it later, so that many loads can be in flight.
#pragma once

#include "hip/core/pointwise.h"
#include "hip/matmul/params.h"

namespace kvfuse {

// For matrix units a lane loads a Run of chunks, and unpacks each to Elements in its own `order`.
template <class T, int kInFeatures, int kOutFeatures>
struct Dense {
  static constexpr int kIn = kInFeatures, kOut = kOutFeatures, kChunks = kIn / kChunk;
  static constexpr int kRunChunks = 1;
  using Element = T;
  using Held = Chunk<T>;
  using Run = Held;

  static KVFUSE_DEVICE Held fetch(const WeightParams& weights, Index row, int chunk) {
    return Held::template at<true>(weights.data, row * kChunks + chunk);
  }
  template <bool kWholeLine>
  static KVFUSE_DEVICE Run fetch_run(const WeightParams& weights, Index row, int run) {
    return {{load_streaming<kWholeLine>(static_cast<const Words*>(weights.data) +
                                        (row * kChunks + run))}};
  }

  static constexpr int order(int i) { return i; }
  static KVFUSE_DEVICE Packed<4> unpack(const Run& run, int) {
    const unsigned* words = run.words[0].at;
    return {{words[0], words[1], words[2], words[3]}};
  }
};

// The middle code; codes, packed as the weights are; or float32 numbers.
enum class ZeroPoints { kMiddle, kCodes, kNumbers };

// MatMulNBits' layout: (code - zero point) * scale, with a scale and zero point a block.
template <class Scale, int kInFeatures, int kOutFeatures, int kBits, int kBlock, ZeroPoints kZeros>
struct Quantised {
  static constexpr int kIn = kInFeatures, kOut = kOutFeatures, kChunks = kIn / kChunk;
  static constexpr int kBlocks = parts_of(kIn, kBlock), kWords = kChunk * kBits / 32;
  static constexpr int kRowWords = kBlocks * (kBlock / kChunk) * kWords;
  static constexpr int kRunChunks = run_chunks(kIn, kBits, kBlock);
  static constexpr unsigned kCodeMask = (1u << kBits) - 1;
  using Element = Scale;

  // kCount chunks of one block.
  template <int kCount>
  struct Codes {
    unsigned codes[kCount * kWords];
    unsigned zero_point;  // a code, or a float's bits
    Scale scale;

    KVFUSE_DEVICE float operator[](int i) const {
      // A small integer in the low bits of 2^23 converts without the slow conversion unit.
      constexpr unsigned kTwoTo23 = 0x4b000000;
      const unsigned code = (codes[i * kBits / 32] >> (i * kBits % 32)) & kCodeMask;
      if constexpr (kZeros == ZeroPoints::kNumbers)
        return (float(code) - __uint_as_float(zero_point)) * widen(scale);
      return (__uint_as_float(kTwoTo23 | code) - __uint_as_float(kTwoTo23 | zero_point)) *
             widen(scale);
    }
  };
  using Held = Codes<1>;
  using Run = Codes<kRunChunks>;

  template <int kCount = 1, bool kWholeLine = false>
  static KVFUSE_DEVICE Codes<kCount> fetch(const WeightParams& weights, Index row, int index) {
    const int block = unsigned(index) / (kBlock / kChunk / kCount);
    const auto* codes =
        static_cast<const unsigned*>(weights.data) + row * kRowWords + index * (kCount * kWords);
    Codes<kCount> loaded;
    if constexpr (kCount * kWords == 4) {
      const Words words = load_streaming<kWholeLine>(reinterpret_cast<const Words*>(codes));
#pragma unroll
      for (int i = 0; i < 4; ++i) loaded.codes[i] = words.at[i];
    } else {
#pragma unroll
      for (int i = 0; i < kCount * kWords; ++i) loaded.codes[i] = load_streaming(codes + i);
    }
    loaded.scale = static_cast<const Scale*>(weights.scales)[row * kBlocks + block];
    loaded.zero_point = 1u << (kBits - 1);
    if constexpr (kZeros == ZeroPoints::kNumbers) {
      loaded.zero_point = __float_as_uint(load<float>(weights.zero_points, row * kBlocks + block));
    } else if constexpr (kZeros == ZeroPoints::kCodes) {
      const unsigned byte = static_cast<const unsigned char*>(
          weights.zero_points)[row * parts_of(kBlocks * kBits, 8) + block * kBits / 8];
      loaded.zero_point = (byte >> (block * kBits % 8)) & kCodeMask;
    }
    return loaded;
  }
  template <bool kWholeLine>
  static KVFUSE_DEVICE Run fetch_run(const WeightParams& weights, Index row, int run) {
    return fetch<kRunChunks, kWholeLine>(weights, row, run);
  }

  // One mask takes two codes from a word, 16 bits apart.
  static constexpr int order(int i) { return kBits == 4 ? i / 2 + i % 2 * 4 : i; }

  static KVFUSE_DEVICE Packed<4> unpack(const Run& run, int chunk) {
    Packed<4> result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kSame<Scale, Half> && kZeros != ZeroPoints::kNumbers) {
        result.words[i] =
            multiply_add_halves(centred(run, chunk, i), run.scale.bits * 0x10001u, kMinusZeros);
      } else {
        result.words[i] = to_pair(Scale{}, run[chunk * kChunk + order(2 * i)],
                                  run[chunk * kChunk + order(2 * i + 1)]);
      }
    }
    return result;
  }

 private:
  static constexpr unsigned kMinusZeros = 0x80008000, kOnes = 0x3c003c00, k1024s = 0x64006400;

  // Pair i's codes less the zero point, exactly: in the low bits of the half 1024, a code adds to
  // it.
  static KVFUSE_DEVICE unsigned centred(const Run& run, int chunk, int i) {
    constexpr unsigned kSixteenths = 0x2c002c00, k64s = 0x54005400;
    const unsigned zeros = run.zero_point * 0x10001u;
    if constexpr (kBits == 8) {
      const unsigned word = run.codes[2 * chunk + i / 2];
      return multiply_add_halves(
          i % 2 ? pick_bytes<2, 5, 3, 5>(word, k1024s) : pick_bytes<0, 5, 1, 5>(word, k1024s),
          kOnes, kMinusZeros | k1024s | zeros);
    } else {
      const unsigned word = run.codes[chunk] >> i / 2 * 8;
      return i % 2 ? multiply_add_halves(mask_and_set(word, 0x00f000f0, k1024s), kSixteenths,
                                         kMinusZeros | k64s | zeros << 4)
                   : multiply_add_halves(mask_and_set(word, 0x000f000f, k1024s), kOnes,
                                         kMinusZeros | k1024s | zeros);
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

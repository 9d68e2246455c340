// Weight formats, and the kernel that reads whole rows of one. A format loads a chunk of a row
// as it is stored, and converts it later, so that many loads can be in flight.
#pragma once

#include "hip/pointwise.h"

namespace kvfuse {

template <class T, int kInFeatures, int kOutFeatures>
struct Dense {
  static constexpr int kIn = kInFeatures, kOut = kOutFeatures, kChunks = kIn / kChunk;
  using Held = Chunk<T>;

  static KVFUSE_DEVICE Held fetch(const WeightParams& weights, Index row, int chunk) {
    return Held::template at<true>(weights.data, row * kChunks + chunk);
  }
};

// MatMulNBits' layout: (code - zero point) * scale, with a scale and zero point a block.
template <class Scale, int kInFeatures, int kOutFeatures, int kBits, int kBlock, bool kZeroPoints>
struct Quantised {
  static constexpr int kIn = kInFeatures, kOut = kOutFeatures, kChunks = kIn / kChunk;
  static constexpr int kBlocks = parts_of(kIn, kBlock), kWords = kChunk * kBits / 32;
  static constexpr unsigned kCodeMask = (1u << kBits) - 1;

  struct Held {
    unsigned codes[kWords], zero_point;
    Scale scale;

    KVFUSE_DEVICE float operator[](int i) const {
      // A small integer in the low bits of 2^23 converts without the slow conversion unit.
      constexpr unsigned kTwoTo23 = 0x4b000000;
      const unsigned code = (codes[i * kBits / 32] >> (i * kBits % 32)) & kCodeMask;
      return (__uint_as_float(kTwoTo23 | code) - __uint_as_float(kTwoTo23 | zero_point)) *
             widen(scale);
    }
  };

  static KVFUSE_DEVICE Held fetch(const WeightParams& weights, Index row, int chunk) {
    const int block = chunk / (kBlock / kChunk);
    const auto* codes = static_cast<const unsigned*>(weights.data) +
                        (row * kBlocks * (kBlock / kChunk) + chunk) * kWords;
    Held loaded;
#pragma unroll
    for (int i = 0; i < kWords; ++i) loaded.codes[i] = load_streaming(codes + i);
    loaded.scale = static_cast<const Scale*>(weights.scales)[row * kBlocks + block];
    loaded.zero_point = 1u << (kBits - 1);
    if constexpr (kZeroPoints) {
      const unsigned byte =
          weights.zero_points[row * parts_of(kBlocks * kBits, 8) + block * kBits / 8];
      loaded.zero_point = (byte >> (block * kBits % 8)) & kCodeMask;
    }
    return loaded;
  }
};

// One thread a chunk. Serves the embedding, and unpacks quantised weights for the BLAS.
template <class Weights, class Sink>
KVFUSE_DEVICE void embed(const EmbedParams& p) {
  start_next_kernel();
  const auto* ids = static_cast<const long long*>(resolve(p.ids).data);
  await_inputs();
  const Index at = global_thread(), token = at / Weights::kChunks;
  if (token >= p.rows) return;
  const Index id = p.first_row + (ids ? ids[token] : token);
  Index row = id < 0 ? id + Weights::kOut : id;  // as Gather does
  if (row < 0 || row >= Weights::kOut) {
    report(p.verdict, {FaultKind::kTokenOutside, int(token), id, Weights::kOut, 0});
    row = 0;
  }
  const auto loaded = Weights::fetch(p.weights, row, int(at % Weights::kChunks));
  float x[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i)
    x[i] =
        Sink::result(p.sink, at * kChunk + i, int(at % Weights::kChunks) * kChunk + i, loaded[i]);
  store_run<typename Sink::Output>(p.sink.output, at * kChunk, x);
}

}  // namespace kvfuse

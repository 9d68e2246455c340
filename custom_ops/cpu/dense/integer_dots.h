// Few tokens times integer codes, which are multiplied as integers. Part of simd_loops.cpp.
// A lane holds 32 bits of codes. The 4 or 8 channels that they meet become 16-bit integers with a
// scale of their own, so a channel is off by at most 2^-16 of the largest of those few.
#pragma once

#include "cpu/dense/streams.h"

namespace kvfuse::cpu {
namespace {

template <int kBits>
struct IntegerChannels {
  static constexpr int kALane = 32 / kBits, kParts = kALane / 2;

  Ints pairs[kParts];  // part p has the lane's channels p and p + kParts
  Floats scale, sum;   // the integers' worth, and their sum
};

// A row's last vector ends with the row, and so may repeat codes of the one before.
inline int64_t vector_start(const Matrix& matrix, int64_t at) {
  return least(at, matrix.row_bytes - kVectorBytes);
}

template <int kBits>
void arrange_integers(const Matrix& matrix, const float* x, int64_t, int, void* strip) {
  using Channels = IntegerChannels<kBits>;
  auto* to = static_cast<Channels*>(strip);
  for (int64_t at = 0; at < matrix.row_bytes; at += kVectorBytes, ++to) {
    Floats channels[Channels::kALane];
    for (int v = 0; v < Channels::kALane; ++v) {
      const int64_t first = vector_start(matrix, at) * 8 / kBits + v * kLanes;
      const bool is_new = first >= at * 8 / kBits && first < matrix.width;
      channels[v] = is_new ? load(x + first) : Floats{};
    }
    deinterleave(channels);
    to->scale = round_to_integers(channels, Channels::kALane, 32767);
    to->sum = Floats{};
    for (int p = 0; p < Channels::kParts; ++p) {
      const Floats low = channels[p], high = channels[p + Channels::kParts];
      to->pairs[p] = (Ints)(((Words)low & 0xffff) | (Words)high << 16);
      to->sum += (low - kRounder) + (high - kRounder);
    }
  }
}

template <int kBits, bool kHasZeros>
struct IntegerDots {
  using Channels = IntegerChannels<kBits>;

  explicit IntegerDots(const ProductTask& of)
      : task(of),
        matrix(*of.matrix),
        block_shift(__builtin_ctz(matrix.block * kBits / 8)),
        lane_blocks(lane_numbers(kEachLane) * 4 >> block_shift),
        scales(task.scratch),
        zeros(scales + int64_t{task.rows} * matrix.blocks + kLanes) {
    const int64_t first = task.first_row, rows = task.rows;
    read_scales(matrix, first * matrix.blocks, rows * matrix.blocks, scales);
    if (kHasZeros) read_zeros(matrix, first * matrix.zeros_a_row, rows * matrix.zeros_a_row, zeros);
  }

  template <int kTokens, int kCount>
  void add(RowGroup group, const char* strips, Floats (&sums)[kTokens][kCount]) const {
    constexpr uint32_t kMask = ((1 << kBits) - 1) * 0x10001;
    const uint8_t* data = matrix.data + (task.first_row + group.first) * matrix.row_bytes;
    for (int64_t next = 0; next < matrix.row_bytes;
         next += kVectorBytes, strips += sizeof(Channels)) {
      const int64_t at = vector_start(matrix, next), block = at >> block_shift;
      const uint8_t* codes = data + at;
      const float* scale = scales + group.first * matrix.blocks + block;
      const float* zero = zeros + group.first * matrix.zeros_a_row + block;
#pragma GCC unroll 8
      for (int s = 0; s < kCount; ++s) {
        prefetch(codes, kPrefetchBytes);
        const Words words = read<Words>(codes);
        Ints parts[Channels::kParts];
        for (int p = 0; p < Channels::kParts; ++p) parts[p] = (Ints)(words >> p * kBits & kMask);
        const Floats lane_scale = pick(load(scale), lane_blocks);
        const Floats lane_zero =
            kHasZeros ? pick(load(zero), lane_blocks) : splat(1 << (kBits - 1));
        for (int t = 0; t < kTokens; ++t) {
          const auto& x = *reinterpret_cast<const Channels*>(strips + t * task.strip_bytes);
          Ints dot = pair_products(parts[0], x.pairs[0]);
          for (int p = 1; p < Channels::kParts; ++p)
            dot = add_pair_products(dot, parts[p], x.pairs[p]);
          sums[t][s] += (to_floats(dot) - lane_zero * x.sum) * (lane_scale * x.scale);
        }
        if (s == kCount - 1) break;
        codes += group.apart * matrix.row_bytes;
        scale += group.apart * matrix.blocks;
        zero += group.apart * matrix.zeros_a_row;
      }
    }
  }

  const ProductTask& task;
  const Matrix& matrix;
  const int block_shift;  // of its bytes
  const Ints lane_blocks;
  float *const scales, *const zeros;
};

inline bool takes_integer_dots(const Matrix& matrix) {
  const bool is_power_of_two = (matrix.block & (matrix.block - 1)) == 0;
  return matrix.format == Format::kInt && matrix.bits >= 4 && is_power_of_two &&
         matrix.block >= kMostLanes && matrix.row_bytes >= kVectorBytes;
}

template <int kBits>
Method integer_dots(const Matrix& matrix, int tokens) {
  Method method = streaming_method(matrix, tokens);
  const int64_t vectors = (matrix.row_bytes + kVectorBytes - 1) / kVectorBytes;
  method.strip_bytes = vectors * sizeof(IntegerChannels<kBits>);
  method.scratch_floats =
      int64_t{method.task_rows} * (matrix.blocks + matrix.zeros_a_row) + 2 * kLanes;
  method.arrange = arrange_integers<kBits>;
  method.multiply = matrix.zeros ? multiply_few<IntegerDots<kBits, true>>
                                 : multiply_few<IntegerDots<kBits, false>>;
  return method;
}

}  // namespace
}  // namespace kvfuse::cpu

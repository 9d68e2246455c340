// Few tokens times integer codes, which are multiplied as integers. Part of simd_loops.cpp.
// A lane holds 32 bits of codes. The 4 or 8 channels that they meet become integers with a scale of
// their own: 16 bits, and where float32's precision is asked for, kFine more in a second product.
#pragma once

#include "cpu/dense/lane_blocks.h"
#include "cpu/dense/streams.h"

namespace kvfuse::cpu {
namespace {

constexpr int kFineBits = 5;  // with more, a lane's sum could overflow

template <int kBits, int kFine>
struct IntegerChannels {
  static constexpr int kALane = 32 / kBits, kParts = kALane / 2;

  Ints pairs[kFine ? 2 : 1][kParts];  // part p has the lane's channels p and p + kParts
  Floats scale, sum;                  // the integers' worth, and their sum
};

// A row's last vector ends with the row, and so may repeat codes of the one before.
inline int64_t vector_start(const Matrix& matrix, int64_t at) {
  return least(at, matrix.row_bytes - kVectorBytes);
}

template <int kBits, int kFine>
void arrange_integers(const Matrix& matrix, const float* x, int64_t, int, void* strip) {
  using Channels = IntegerChannels<kBits, kFine>;
  auto* to = static_cast<Channels*>(strip);
  for (int64_t at = 0; at < matrix.row_bytes; at += kVectorBytes, ++to) {
    Floats channels[Channels::kALane];
    for (int v = 0; v < Channels::kALane; ++v) {
      const int64_t first = vector_start(matrix, at) * 8 / kBits + v * kLanes;
      const bool is_new = first >= at * 8 / kBits && first < matrix.width;
      channels[v] = is_new ? load(x + first) : Floats{};
    }
    deinterleave(channels);
    Ints integers[Channels::kALane], sum = {};
    to->scale = round_to_integers(channels, INT16_MAX << kFine, integers);
    for (int p = 0; p < Channels::kParts; ++p) {
      const Ints low = integers[p], high = integers[p + Channels::kParts];
      to->pairs[0][p] = paired(low >> kFine, high >> kFine);
      if constexpr (kFine) to->pairs[1][p] = paired(low, high) & ((1 << kFine) - 1) * 0x10001;
      sum += low + high;
    }
    to->sum = to_floats(sum);
  }
}

// A task's rows of a tensor. Those near its end are copied, so that a vector can be read anywhere.
inline const uint8_t* with_room(const ProductTask& task, const uint8_t* tensor, int64_t row_bytes,
                                float* scratch) {
  if (!tensor) return nullptr;
  const uint8_t* rows = tensor + task.first_row * row_bytes;
  if ((task.matrix->rows - task.first_row - task.rows) * row_bytes >= kVectorBytes) return rows;
  return static_cast<uint8_t*>(std::memcpy(scratch, rows, task.rows * row_bytes));
}

template <int kBits, int kFine>
class IntegerDots {
 public:
  explicit IntegerDots(const ProductTask& task)
      : task_(task),
        matrix_(*task.matrix),
        block_shift_(__builtin_ctz(matrix_.block * kBits / 8)),
        lanes_(1 << block_shift_),
        scales_(with_room(task, matrix_.scales, matrix_.scale_row_bytes, task.scratch)),
        zeros_(with_room(task, matrix_.zeros, matrix_.zero_row_bytes,
                         task.scratch + int64_t{task.rows} * matrix_.blocks)) {}

  template <int kTokens, int kCount>
  void add(RowGroup group, const char* strips, Floats (&sums)[kTokens][kCount]) const {
    constexpr uint32_t kMask = ((1 << kBits) - 1) * 0x10001;
    const int64_t row_bytes = matrix_.row_bytes, apart = group.apart * row_bytes;
    const uint8_t* data = matrix_.data + (task_.first_row + group.first) * row_bytes;
    for (int64_t next = 0; next < row_bytes; next += kVectorBytes, strips += sizeof(Channels)) {
      const int64_t at = vector_start(matrix_, next);
      Floats scales[kCount], zeros[kCount];
      read_blocks(group, at >> block_shift_, scales, zeros);
#pragma GCC unroll 8
      for (int s = 0; s < kCount; ++s) {
        prefetch(data + s * apart + at, kPrefetchBytes);
        const Words words = read_once(data + s * apart + at);
        Ints parts[Channels::kParts];
        for (int p = 0; p < Channels::kParts; ++p) parts[p] = (Ints)(words >> p * kBits & kMask);
        for (int t = 0; t < kTokens; ++t) {
          const auto& x = *reinterpret_cast<const Channels*>(strips + t * task_.strip_bytes);
          Ints dot = pair_products(parts[0], x.pairs[0][0]);
          for (int p = 1; p < Channels::kParts; ++p)
            dot = add_pair_products(dot, parts[p], x.pairs[0][p]);
          if constexpr (kFine) {
            dot *= 1 << kFine;
            for (int p = 0; p < Channels::kParts; ++p)
              dot = add_pair_products(dot, parts[p], x.pairs[1][p]);
          }
          sums[t][s] += (to_floats(dot) - zeros[s] * x.sum) * (scales[s] * x.scale);
        }
      }
    }
  }

 private:
  using Channels = IntegerChannels<kBits, kFine>;

  template <int kCount>
  [[gnu::always_inline]] void read_blocks(RowGroup group, int64_t block, Floats (&scales)[kCount],
                                          Floats (&zeros)[kCount]) const {
    const auto each = [&](const uint8_t* from, int64_t row_bytes, Floats* to, auto spread) {
      from += group.first * row_bytes;
#pragma GCC unroll 8
      for (int s = 0; s < kCount; ++s) to[s] = spread(from + s * group.apart * row_bytes);
    };
    const auto floats = [&](const uint8_t* from) { return lanes_.floats(from); };
    const int64_t scale_bytes = matrix_.scale_row_bytes, zero_bytes = matrix_.zero_row_bytes;
    if (matrix_.type == DType::kFloat) {
      each(scales_ + 4 * block, scale_bytes, scales, floats);
    } else if (matrix_.type == DType::kHalf) {
      each(scales_ + 2 * block, scale_bytes, scales,
           [&](auto from) { return lanes_.halves(from); });
    } else {
      each(scales_ + 2 * block, scale_bytes, scales,
           [&](auto from) { return lanes_.bfloats(from); });
    }
    if (!zeros_) {
      for (Floats& zero : zeros) zero = splat(1 << (kBits - 1));
    } else if (matrix_.zeros_are_floats) {
      each(zeros_ + 4 * block, zero_bytes, zeros, floats);
    } else {
      const uint64_t bit = block * kBits;
      each(zeros_ + bit / 8, zero_bytes, zeros,
           [&](auto from) { return lanes_.codes<kBits>(from, bit % 8); });
    }
  }

  const ProductTask& task_;
  const Matrix& matrix_;
  const int block_shift_;  // of its bytes
  const LaneBlocks lanes_;
  const uint8_t *const scales_, *const zeros_;
};

inline bool takes_integer_dots(const Matrix& matrix) {
  const bool is_power_of_two = (matrix.block & (matrix.block - 1)) == 0;
  // Or the last vector's zero points would begin inside a byte, and span five.
  const bool zeros_fit_a_word = matrix.block > 16 || matrix.blocks % 2 == 0 || !matrix.zeros;
  return matrix.format == Format::kInt && matrix.bits >= 4 && is_power_of_two &&
         matrix.block >= kMostLanes && zeros_fit_a_word && matrix.row_bytes >= kVectorBytes;
}

template <int kBits, int kFine>
Method integer_dots(const Matrix& matrix, int tokens) {
  Method method = streaming_method(matrix, tokens);
  method.strip_bytes =
      divided_up(matrix.row_bytes, kVectorBytes) * sizeof(IntegerChannels<kBits, kFine>);
  method.scratch_floats = 2 * int64_t{method.task_rows} * matrix.blocks + kLanes;
  method.arrange = arrange_integers<kBits, kFine>;
  method.multiply = multiply_few<IntegerDots<kBits, kFine>>;
  return method;
}

}  // namespace
}  // namespace kvfuse::cpu

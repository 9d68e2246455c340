// Few tokens times weights that become floats in registers. Part of simd_loops.cpp.
#pragma once

#include "cpu/dense/streams.h"

namespace kvfuse::cpu {
namespace {

constexpr int kFloatStep = 2 * kLanes;

// T is the weights' type. Rows, and the blocks of fp8, are multiples of kFloatStep.
template <class T>
struct FloatDots {
  static constexpr bool kHasScales = std::is_same_v<T, Float8>;

  explicit FloatDots(const ProductTask& of) : task(of), matrix(*of.matrix) {
    if (!kHasScales) return;
    const int64_t blocks = matrix.blocks;
    read_scales(matrix, task.first_row * blocks, task.rows * blocks, task.scratch);
  }

  template <int kTokens, int kCount>
  void add(RowGroup group, const char* strips, Floats (&sums)[kTokens][kCount]) const {
    const uint8_t* data = matrix.data + (task.first_row + group.first) * matrix.row_bytes;
    const int64_t apart = group.apart * matrix.row_bytes;
    for (int64_t block = 0, at = 0; block < matrix.blocks; ++block) {
      for (const int64_t end = at + matrix.block; at < end; at += kFloatStep) {
        Floats x[kTokens][2];
        for (int t = 0; t < kTokens; ++t)
          load_each(reinterpret_cast<const float*>(strips + t * task.strip_bytes) + at, x[t]);
#pragma GCC unroll 8
        for (int s = 0; s < kCount; ++s) {
          const uint8_t* from = data + s * apart + at * sizeof(T);
          for (size_t line = 0; line < kFloatStep * sizeof(T); line += kLineBytes)
            prefetch(from, kPrefetchBytes + line);
          Floats w[2];
          load_each(reinterpret_cast<const T*>(from), w);
          for (int t = 0; t < kTokens; ++t) {
            if constexpr (kHasScales) {
              const float scale =
                  task.scratch[(group.first + s * group.apart) * matrix.blocks + block];
              sums[t][s] += (w[0] * x[t][0] + w[1] * x[t][1]) * scale;
            } else {
              sums[t][s] = sums[t][s] + w[0] * x[t][0] + w[1] * x[t][1];
            }
          }
        }
      }
    }
  }

  const ProductTask& task;
  const Matrix& matrix;
};

// Any other matrix is first unpacked, a piece of a row at a time.
struct UnpackedDots {
  explicit UnpackedDots(const ProductTask& of) : task(of) {}

  template <int kTokens, int kCount>
  void add(RowGroup group, const char* strips, Floats (&sums)[kTokens][kCount]) const {
    constexpr int kPiece = 1024;
    alignas(kLineBytes) float w[kPiece + kLanes];
    const Matrix& matrix = *task.matrix;
    for (int s = 0; s < (group.apart ? kCount : 1); ++s) {
      for (int first = 0; first < matrix.width; first += kPiece) {
        const int count = least(kPiece, matrix.width - first);
        unpack(matrix, task.first_row + group.first + s * group.apart, first, count, w);
        store(w + count, Floats{});
        for (int t = 0; t < kTokens; ++t) {
          const float* x = reinterpret_cast<const float*>(strips + t * task.strip_bytes) + first;
          for (int at = 0; at < count; at += kLanes) sums[t][s] += load(w + at) * load(x + at);
        }
      }
    }
    for (int t = 0; t < kTokens && !group.apart; ++t)
      for (Floats& sum : sums[t]) sum = sums[t][0];
  }

  const ProductTask& task;
};

template <bool kIsForFloat8>
void arrange_floats(const Matrix& matrix, const float* x, int64_t, int, void* strip) {
  for (int at = 0; at < matrix.width; at += kLanes)
    store(static_cast<float*>(strip) + at, load(x + at) * (kIsForFloat8 ? kFloat8Unit : 1));
}

Method float_dots(const Matrix& matrix, int tokens) {
  Method method = streaming_method(matrix, tokens);
  method.strip_bytes = round_up(matrix.width, kMostLanes) * sizeof(float);
  method.arrange = arrange_floats<false>;
  method.multiply = multiply_few<UnpackedDots>;
  if (matrix.block % kFloatStep || matrix.width % matrix.block) return method;
  if (matrix.format == Format::kDense) {
    with_float_type(matrix.type, [&](auto element) {
      method.multiply = multiply_few<FloatDots<decltype(element)>>;
    });
  } else if (matrix.format == Format::kFloat8) {
    method.arrange = arrange_floats<true>;
    method.multiply = multiply_few<FloatDots<Float8>>;
    method.scratch_floats = int64_t{method.task_rows} * matrix.blocks;
  }
  return method;
}

}  // namespace
}  // namespace kvfuse::cpu

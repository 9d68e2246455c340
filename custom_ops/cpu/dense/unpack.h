// Weights, scales and zero points as floats. Part of simd_loops.cpp.
#pragma once

#include "cpu/dense/lanes.h"
#include "cpu/dense/loops.h"

namespace kvfuse::cpu {
namespace {

constexpr int kLineBytes = 64, kVectorBytes = sizeof(Floats);

constexpr int kFewestTasks = 16;  // of a matrix that is large enough: ORT does not tell its threads

inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
inline int64_t divided_up(int64_t count, int64_t step) { return (count + step - 1) / step; }
inline int64_t round_up(int64_t count, int step) { return divided_up(count, step) * step; }

constexpr int kNearestCache = 3, kSecondCache = 2;

// A hint, so the address may lie anywhere.
template <int kCache = kNearestCache>
inline void prefetch(const void* from, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + bytes), 0,
                     kCache);
}

// A file may put a tensor at any address, so its numbers are reached through bytes.
template <class T>
inline Floats load_as(const uint8_t* from) {
  return load(reinterpret_cast<const T*>(from));
}

template <class From, class To>
inline void convert_any(const From* from, To* to, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load(from + i));
  if (i == count) return;
  From rest[kLanes] = {};
  To converted[kLanes];
  std::memcpy(rest, static_cast<const void*>(from + i), (count - i) * sizeof(From));
  store(converted, load(rest));
  std::memcpy(to + i, converted, (count - i) * sizeof(To));
}

void to_float(DType type, const void* from, float* to, int64_t count) {
  with_float_type(type, [&](auto element) {
    convert_any(static_cast<const decltype(element)*>(from), to, count);
  });
}

void from_float(DType type, const float* from, void* to, int64_t count) {
  with_float_type(
      type, [&](auto element) { convert_any(from, static_cast<decltype(element)*>(to), count); });
}

inline int code_at(const uint8_t* codes, int64_t index, int bits) {
  return codes[index * bits / 8] >> (index * bits % 8) & ((1 << bits) - 1);
}

// The next kLanes codes.
template <int kBits>
inline Ints load_codes(const uint8_t* from) {
  if constexpr (kBits == 8) {
    return extend_unsigned(from);
  } else {
    const Ints shifts = lane_numbers(kEachLane) % 8 * 4;
#ifdef __AVX512F__
    const Ints words =
        (Ints)pick((Floats)_mm512_set1_epi64(read<int64_t>(from)), lane_numbers(kEachLane) / 8);
    return words >> shifts & 15;
#elif defined(__AVX2__)
    return (Ints{} + read<int32_t>(from)) >> shifts & 15;
#else
    const int word = read<uint16_t>(from);
    return Ints{word >> shifts[0], word >> shifts[1], word >> shifts[2], word >> shifts[3]} & 15;
#endif
  }
}

// The next 2 * kLanes codes.
template <int kBits>
inline ShortPairs load_code_pairs(const uint8_t* from) {
  if constexpr (kBits == 8) {
    return extend_to_short_pairs(from) & 255;
  } else {
    const Ints bytes = extend_unsigned(from);
    return (ShortPairs)((bytes | bytes << 12) & 0xf000f);
  }
}

// The sign, two bits of exponent and one of mantissa.
inline Floats e2m1(Ints codes) {
#if defined(__AVX512F__)
  return pick(Floats{0, 0.5, 1, 1.5, 2, 3, 4, 6, -0., -0.5, -1, -1.5, -2, -3, -4, -6}, codes);
#elif defined(__AVX2__)
  const Words bits = (Words)pick(Floats{0, 0.5, 1, 1.5, 2, 3, 4, 6}, codes);
  return (Floats)(bits | (Words)(codes & 8) << 28);
#else
  const Ints magnitude = codes & 7;
  const Ints bits = magnitude < 2 ? -magnitude & (126 << 23) : (magnitude << 22) + (126 << 23);
  return (Floats)((Words)bits | (Words)(codes & 8) << 28);
#endif
}

// These two read `count` entries of their tensor, taken as flat.
void read_scales(const Matrix& matrix, int64_t first, int64_t count, float* to) {
  if (matrix.format != Format::kMxfp4) {
    const int bytes = matrix.type == DType::kFloat ? 4 : 2;
    return to_float(matrix.type, matrix.scales + first * bytes, to, count);
  }
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t code = matrix.scales[first + i];
    write(to + i, code << 23 | (code == 0 || code == 255) << 22);  // 2^-127 and NaN
  }
}

void read_zeros(const Matrix& matrix, int64_t first, int64_t count, float* to) {
  if (matrix.zeros_are_floats) return to_float(DType::kFloat, matrix.zeros + 4 * first, to, count);
  int64_t i = 0;
  if (matrix.bits == 4 && first % 2 == 0) {
    for (; i + kLanes <= count; i += kLanes)
      store(to + i, to_floats(load_codes<4>(matrix.zeros + (first + i) / 2)));
  } else if (matrix.bits == 8) {
    for (; i + kLanes <= count; i += kLanes)
      store(to + i, to_floats(load_codes<8>(matrix.zeros + first + i)));
  }
  for (; i < count; ++i) to[i] = code_at(matrix.zeros, first + i, matrix.bits);
}

// Fetches the scales and zero points of some rows, which may lie past the matrix's end.
inline void prefetch_blocks(const Matrix& matrix, int64_t first_row, int64_t rows) {
  const auto fetch = [=](const uint8_t* from, int64_t row_bytes) {
    for (int64_t at = 0; from && at < rows * row_bytes; at += kLineBytes)
      prefetch<kSecondCache>(from, first_row * row_bytes + at);
  };
  fetch(matrix.scales, matrix.scale_row_bytes);
  fetch(matrix.zeros, matrix.zero_row_bytes);
}

// What a code of any format stands for, before its zero point and scale.
inline float number_of(const Matrix& matrix, int code) {
  if (matrix.format == Format::kInt) return code;
  if (matrix.format == Format::kMxfp4) return e2m1(Ints{} + code)[0];
  const Float8 codes[kLanes] = {Float8(code)};
  return load(codes)[0] * kFloat8Unit;
}

// Calls visit(first, end, zero point, scale) for each block's share of some channels of a row.
template <class Visit>
inline void each_block(const Matrix& matrix, int64_t row, int first, int end, Visit visit) {
  constexpr int kMost = 64;
  float scales[kMost], zeros[kMost];
  const float middle = matrix.format == Format::kInt ? 1 << (matrix.bits - 1) : 0;
  const int size = matrix.block, blocks = (end + size - 1) / size;
  for (int block = first / size; block < blocks; block += kMost) {
    const int count = least(kMost, blocks - block);
    read_scales(matrix, row * matrix.blocks + block, count, scales);
    if (matrix.zeros) read_zeros(matrix, row * matrix.zeros_a_row + block, count, zeros);
    for (int i = 0; i < count; ++i) {
      const int stop = least(end, (block + i + 1) * size);
      visit(first, stop, matrix.zeros ? zeros[i] : middle, scales[i]);
      first = stop;
    }
  }
}

// `first` is a multiple of kLanes.
void unpack(const Matrix& matrix, int64_t row, int first, int count, float* to) {
  const uint8_t* data = matrix.data + row * matrix.row_bytes;
  if (matrix.format == Format::kDense)
    return to_float(matrix.type, data + int64_t{first} * matrix.bits / 8, to, count);
  const auto by_vectors = [&](auto numbers_at) {
    each_block(matrix, row, first, first + count, [=](int at, int end, float zero, float scale) {
      for (; at < end; at += kLanes) store(to + (at - first), (numbers_at(at) - zero) * scale);
    });
  };
  if (matrix.block % kLanes || matrix.bits == 2) {
    each_block(matrix, row, first, first + count, [&](int at, int end, float zero, float scale) {
      for (; at < end; ++at)
        to[at - first] = (number_of(matrix, code_at(data, at, matrix.bits)) - zero) * scale;
    });
  } else if (matrix.format == Format::kFloat8) {
    by_vectors([=](size_t at) { return load_as<Float8>(data + at) * kFloat8Unit; });
  } else if (matrix.format == Format::kMxfp4) {
    by_vectors([=](size_t at) { return e2m1(load_codes<4>(data + at / 2)); });
  } else if (matrix.bits == 4) {
    by_vectors([=](size_t at) { return to_floats(load_codes<4>(data + at / 2)); });
  } else {
    by_vectors([=](size_t at) { return to_floats(load_codes<8>(data + at)); });
  }
}

}  // namespace
}  // namespace kvfuse::cpu

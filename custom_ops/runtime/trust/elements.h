// The elements of tensors as the host reads and writes them.
#pragma once

#include <cmath>
#include <cstring>

#include "shared/tensor.h"

namespace kvfuse::gpu {

constexpr unsigned char kPoison = 0xFF;  // NaN in every float type

// A float of 16 bits or fewer, after its sign.
struct SmallFloat {
  int exponent_bits, fraction_bits;
  unsigned first_not_finite;

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  unsigned sign() const { return 1u << (exponent_bits + fraction_bits); }

  double decode(unsigned code) const {
    const unsigned size = code & (sign() - 1), exponent = size >> fraction_bits;
    const unsigned unit = 1u << fraction_bits, fraction = size % unit;
    if (size >= first_not_finite) {
      if (fraction) return NAN;
      return code & sign() ? -INFINITY : INFINITY;
    }
    const uint64_t bits = uint64_t(1023 + std::max(exponent, 1u) - bias() - fraction_bits) << 52;
    double step = 0;
    std::memcpy(&step, &bits, sizeof step);
    return (code & sign() ? -step : step) * (exponent ? unit + fraction : fraction);
  }

  // Toward zero, and zero below the normal numbers. The number is within range.
  unsigned encode(float number) const {
    uint32_t bits = 0;
    std::memcpy(&bits, &number, sizeof bits);
    const int exponent = int(bits >> 23 & 0xFF) - 127 + bias();
    if (exponent <= 0) return 0;
    return (bits >> 31) * sign() | exponent << fraction_bits |
           (bits & 0x7FFFFF) >> (23 - fraction_bits);
  }
};
constexpr SmallFloat kHalfFormat{5, 10, 0x7C00}, kBFloatFormat{8, 7, 0x7F80};
constexpr SmallFloat kFp8Format{4, 3, 0x7F}, kFp4Format{2, 1, 8};

template <class T>
T element(const char* data, int64_t index) {
  T number;
  std::memcpy(&number, data + index * sizeof number, sizeof number);
  return number;
}

inline double decode(DType type, const char* data, int64_t index) {
  switch (type) {
    case DType::kHalf: return kHalfFormat.decode(element<uint16_t>(data, index));
    case DType::kBFloat: return kBFloatFormat.decode(element<uint16_t>(data, index));
    case DType::kFloat8: return kFp8Format.decode(element<uint8_t>(data, index));
    case DType::kFloat: return element<float>(data, index);
    case DType::kDouble: return element<double>(data, index);
    case DType::kInt8: return element<int8_t>(data, index);
    case DType::kInt32: return element<int32_t>(data, index);
    case DType::kInt64: return double(element<int64_t>(data, index));
    default: return element<uint8_t>(data, index);
  }
}

// NaN becomes the poison, in any type.
inline void encode(DType type, double number, char* data, int64_t index) {
  char* const place = data + index * size_of(type);
  const auto put = [&](auto code) { std::memcpy(place, &code, sizeof code); };
  if (std::isnan(number)) return void(std::memset(place, kPoison, size_of(type)));
  switch (type) {
    case DType::kHalf: return put(uint16_t(kHalfFormat.encode(float(number))));
    case DType::kBFloat: return put(uint16_t(kBFloatFormat.encode(float(number))));
    case DType::kFloat8: return put(uint8_t(kFp8Format.encode(float(number))));
    case DType::kFloat: return put(float(number));
    case DType::kDouble: return put(number);
    case DType::kInt8: return put(int8_t(number));
    case DType::kInt32: return put(int32_t(number));
    case DType::kInt64: return put(int64_t(number));
    default: return put(uint8_t(number));
  }
}

}  // namespace kvfuse::gpu

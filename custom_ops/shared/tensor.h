// Types, shapes and errors, as all host code names them.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <sstream>
#include <stdexcept>
#include <string>

namespace kvfuse {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The caller bound an output to a buffer of another shape.
struct OutputRefused : Error {
  using Error::Error;
};

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) throw Error(text(message...));
}

// The numbers are ONNX's.
enum class DType {
  kUndefined = 0,
  kFloat = 1,
  kUint8 = 2,
  kInt8 = 3,
  kInt32 = 6,
  kInt64 = 7,
  kBool = 9,
  kHalf = 10,
  kDouble = 11,
  kBFloat = 16,
  kFloat8 = 17,  // E4M3FN
};

constexpr bool is_float(DType type) {
  return type == DType::kFloat || type == DType::kHalf || type == DType::kBFloat;
}
constexpr bool is_quantised(DType type) { return type == DType::kFloat8 || type == DType::kInt8; }

constexpr int64_t size_of(DType type) {
  switch (type) {
    case DType::kDouble:
    case DType::kInt64: return 8;
    case DType::kFloat:
    case DType::kInt32: return 4;
    case DType::kHalf:
    case DType::kBFloat: return 2;
    default: return 1;
  }
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Fixed storage, because a decode step builds hundreds of these.
class Shape {
 public:
  static constexpr size_t kMaxRank = 6;

  Shape() = default;
  Shape(std::initializer_list<int64_t> dims) : Shape(dims.begin(), dims.size()) {}
  Shape(const int64_t* dims, size_t rank) : rank_(rank) {
    require(rank <= kMaxRank, "a tensor has ", rank, " axes; the limit is ", kMaxRank);
    std::copy_n(dims, rank, dims_.begin());
  }

  size_t rank() const { return rank_; }
  const int64_t* begin() const { return dims_.data(); }
  const int64_t* end() const { return begin() + rank_; }
  int64_t operator[](size_t axis) const { return dims_[axis]; }
  int64_t last() const { return rank_ ? dims_[rank_ - 1] : 1; }

  int64_t elements() const {
    int64_t product = 1;
    for (int64_t dim : *this) product *= dim;
    return product;
  }

  Shape with(size_t axis, int64_t size) const {
    require(axis < kMaxRank, "a tensor has more than ", kMaxRank, " axes");
    Shape changed = *this;
    changed.dims_[axis] = size;
    changed.rank_ = std::max(rank_, axis + 1);
    return changed;
  }

  bool operator==(const Shape& other) const { return rank_ == other.rank_ && dims_ == other.dims_; }

  friend std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
    stream << '[';
    for (size_t axis = 0; axis < shape.rank_; ++axis) stream << (axis ? "," : "") << shape[axis];
    return stream << ']';
  }

 private:
  std::array<int64_t, kMaxRank> dims_{};
  size_t rank_ = 0;
};

// An omitted optional input has the undefined type.
struct Tensor {
  DType type = DType::kUndefined;
  Shape shape;
  void* data = nullptr;

  explicit operator bool() const { return type != DType::kUndefined; }
  int64_t bytes() const { return shape.elements() * size_of(type); }
  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

inline void expect_shape(const char* name, const Tensor& tensor, const Shape& expected) {
  require(!tensor || tensor.shape == expected, name, " has shape ", tensor.shape, ", not ",
          expected);
}

}  // namespace kvfuse

// A right answer, with how far from it rounding may take a kernel.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <memory>
#include <unordered_map>
#include <vector>

namespace kvfuse::gpu {

struct Approximate {
  double value = 0, error = 0;

  bool admits(double result) const {
    return result == value || !std::isfinite(error) || std::abs(result - value) <= error;
  }
};

// Where a right kernel may give anything.
constexpr Approximate kAnything{0, INFINITY};

inline Approximate operator+(Approximate a, Approximate b) {
  return {a.value + b.value, a.error + b.error};
}
inline Approximate operator-(Approximate a, Approximate b) {
  return {a.value - b.value, a.error + b.error};
}
inline Approximate operator*(Approximate a, Approximate b) {
  return {a.value * b.value, std::abs(a.value) * b.error + (std::abs(b.value) + b.error) * a.error};
}

// Of a function that has no pole within the errors.
template <class Function>
Approximate apply_to(Function function, Approximate a, Approximate b = {}) {
  if (!std::isfinite(a.error + b.error)) return kAnything;
  Approximate result{function(a.value, b.value), 0};
  for (const double x : {a.value - a.error, a.value + a.error}) {
    for (const double y : {b.value - b.error, b.value + b.error}) {
      const double difference = std::abs(function(x, y) - result.value);
      if (!std::isfinite(difference)) return kAnything;
      result.error = std::max(result.error, difference);
    }
  }
  return result;
}

// Of terms whose errors are independent, so that most of them cancel.
class Sum {
 public:
  void add(Approximate term) { total_ += term.value, squares_ += term.error * term.error; }
  Approximate result() const { return {total_, 4 * std::sqrt(squares_)}; }

 private:
  double total_ = 0, squares_ = 0;
};

// The worst that storing a number in the narrowest type of a stage does to it.
struct Rounding {
  double precision = 0x1p-10, largest = 0x1p126;

  Approximate operator()(Approximate x) const {
    constexpr double kLeastNormalHalf = 0x1p-14;  // gfx90a's matrix units read less as zero
    const double size = std::abs(x.value);
    if (!(size + x.error < largest)) return kAnything;
    return {x.value, x.error + (size < kLeastNormalHalf ? kLeastNormalHalf : size * precision)};
  }
};

// A tensor, by flat index. An element is worked out only if it is asked for.
using Elements = std::function<Approximate(int64_t)>;
using Row = std::vector<Approximate>;

inline Approximate dot(const Row& left, const Row& right) {
  Sum sum;
  for (size_t at = 0; at < left.size(); ++at) sum.add(left[at] * right[at]);
  return sum.result();
}

// Works out each row once.
inline std::function<const Row&(int64_t)> remembered(std::function<Row(int64_t)> row) {
  const auto rows = std::make_shared<std::unordered_map<int64_t, Row>>();
  return [rows, row](int64_t index) -> const Row& {
    const auto found = rows->find(index);
    return found != rows->end() ? found->second : rows->emplace(index, row(index)).first->second;
  };
}

inline Elements by_rows(int64_t width, std::function<Row(int64_t)> row) {
  return [width, rows = remembered(std::move(row))](int64_t index) {
    return rows(index / width)[index % width];
  };
}

inline Row row_of(const Elements& tensor, int64_t first, int64_t count) {
  Row row(count);
  for (int64_t index = 0; index < count; ++index) row[index] = tensor(first + index);
  return row;
}

}  // namespace kvfuse::gpu

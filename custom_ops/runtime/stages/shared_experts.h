// Memory idles while a token attends, and then its experts keep it busy. The shared ones are known
// before it is routed, so their weights can come into L2 meanwhile.
#pragma once

#include "runtime/plan/builder.h"

namespace kvfuse::gpu {

class SharedExperts {
 public:
  // Those between it and the next of its kind, as far as they fit.
  SharedExperts(Builder& builder, const Node& attention);

  // Each array in so many pieces.
  template <size_t kRanges>
  void describe(Prefetch (&to)[kRanges], int64_t pieces) const {
    for (size_t n = 0; n < std::min(tails_.size(), kRanges); ++n) {
      const auto [array, bytes] = tails_[n];
      const int piece = static_cast<int>(bytes / pieces / kAlignment * kAlignment);
      to[n] = {array->template as<const char>() + array->bytes() - bytes, piece, piece};
    }
  }

 private:
  static constexpr int64_t kAlignment = 16;

  // They are the last experts of an array.
  struct Tail {
    const Operand* array;
    int64_t bytes;
  };

  std::vector<Tail> tails_;
};

}  // namespace kvfuse::gpu

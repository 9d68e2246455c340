// Memory idles during attention, and as one projection hands over to the next. This plans which
// later weights each projection brings into L2 meanwhile.
#pragma once

#include <deque>
#include <utility>

#include "hip/matmul/params.h"
#include "runtime/device/tuning.h"
#include "shared/tensor.h"

namespace kvfuse::gpu {

class PrefetchPlan {
 public:
  // The same part of each of kPrefetchPieces pieces: while the weights' reader finds some in L2,
  // memory is still busy.
  struct Range {
    const Tensor* weights = nullptr;
    int64_t skipped = 0, bytes = 0;

    Prefetch params() const {
      if (!weights || !weights->data) return {};  // a stage that is tried alone has no others
      return {weights->as<const char>() + of_piece(skipped), of_piece(weights->bytes()),
              of_piece(bytes)};
    }
  };

  struct Projection {
    bool follows_attention;
    Range waiting, working[2];

    Prefetches params() const {
      return {waiting.params(), {working[0].params(), working[1].params()}};
    }
  };

  // In the order of the stages. Returns the bytes of the projections since the last one.
  int64_t add_attention() { return has_attended_ = true, std::exchange(layer_bytes_, 0); }

  // Nothing earlier can know which of their weights will be read.
  const Projection& add_experts() {
    return projections_.emplace_back(Projection{std::exchange(has_attended_, false), {}, {}});
  }

  // The result is complete once all stages are added.
  const Projection& add_projection(const Tensor& weights, const Properties& gpu) {
    const Tuning tuning = tuning_of(gpu);
    layer_bytes_ += weights.bytes();
    int64_t planned = 0;
    const auto take = [&](int64_t bytes) {
      return Range{&weights, std::exchange(planned, planned + bytes), bytes};
    };
    const size_t earlier = projections_.size();
    if (earlier > 0 && !tuning.is_light(weights.bytes(), gpu.multiprocessors)) {
      Projection& previous = projections_.back();
      if (previous.follows_attention) {
        const auto part = [&](int bytes) {
          return take(tuning.prefetch_across_attention(weights.bytes(), bytes));
        };
        if (earlier > 1)
          projections_[earlier - 2].working[1] = part(tuning.pre_attention_prefetch_bytes);
        previous.waiting = part(tuning.attention_prefetch_bytes);
      }
      previous.working[0] = take(tuning.prefetch_at_hand_over(weights.bytes()));
    }
    return projections_.emplace_back(Projection{std::exchange(has_attended_, false), {}, {}});
  }

 private:
  static constexpr int64_t kLineBytes = 128;

  static int of_piece(int64_t bytes) {
    return static_cast<int>(bytes / kPrefetchPieces / kLineBytes * kLineBytes);
  }

  std::deque<Projection> projections_;
  bool has_attended_ = false;
  int64_t layer_bytes_ = 0;
};

}  // namespace kvfuse::gpu

// The FeedSlots of a step, on the device. Sample moves the live ones on between steps, and finds
// the host's beside them.
#pragma once

#include <vector>

#include "hip/core/params.h"
#include "runtime/device/device.h"

namespace kvfuse::gpu {

class FeedSlots {
 public:
  FeedSlots(Device& device, int count)
      : host_(2 * count + 1), memory_(device.allocate(host_.size() * sizeof(FeedSlot))) {}

  void set(int index, FeedSlot slot) { host_[2 * index + 1] = host_[2 * index + 2] = slot; }
  void upload(const Stream& stream) const {
    stream.upload(memory_.get(), host_.data(), host_.size() * sizeof(FeedSlot));
  }

  FeedSlot* live(int index) const { return first() + 2 * index + 1; }
  const FeedSlot* given(int index) const { return live(index) + 1; }
  long long* steps_done() const { return &first()->width; }

 private:
  FeedSlot* first() const { return static_cast<FeedSlot*>(memory_.get()); }

  std::vector<FeedSlot> host_;
  Owned memory_;
};

}  // namespace kvfuse::gpu

// A step's launches as one launch of the monokernel, which holds the stages for a single token.
#pragma once

#include "runtime/device/kernel_cache.h"
#include "runtime/plan/builder.h"

namespace kvfuse::gpu {

// Puts one step on a stream.
using Work = std::function<void(const Stream&)>;

class Monokernel {
 public:
  // Why `auto` need not even try it on this GPU; empty if it should.
  static std::string reason_to_skip(const Properties& gpu);

  Monokernel(Device& device, const std::string& binary);

  // Why it cannot run these launches; empty if it can.
  static std::string reason_to_decline(const std::vector<Recorded>& launches);

  // The one launch, which owns the tables that it reads. They are uploaded on `stream`.
  Work prepare(const Stream& stream, const std::vector<Recorded>& launches, const Verdict& verdict,
               Progress* progress);

 private:
  Device& device_;
  Owned module_;
  Handle kernel_;
};

}  // namespace kvfuse::gpu

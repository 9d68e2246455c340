// A step's launches as one launch of the monokernel, which holds the stages for a single token.
#pragma once

#include "runtime/device/kernel_cache.h"
#include "runtime/plan/builder.h"

namespace kvfuse::gpu {

enum class MonokernelUse { kAuto, kOn, kOff };

class Monokernel {
 public:
  // Why `auto` need not even try it on this GPU; empty if it should.
  static std::string reason_to_skip(const Properties& gpu);

  Monokernel(Device& device, const std::string& binary);

  // Why it cannot run these launches; empty if it can.
  static std::string reason_to_decline(const std::vector<Recorded>& launches);

  // A graph of the one launch, for `stream`. It owns the tables that the launch reads.
  Owned capture(const Stream& stream, const std::vector<Recorded>& launches, const Verdict& verdict,
                Progress* progress);

 private:
  Device& device_;
  Owned module_;
  Handle kernel_;
};

}  // namespace kvfuse::gpu

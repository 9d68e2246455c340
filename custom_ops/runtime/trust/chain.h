// Tries graph replay where HIP's has been reported wrong: many nodes, just after an upload.
#pragma once

#include "runtime/plan/builder.h"
#include "runtime/plan/monokernel.h"

namespace kvfuse::gpu {

class Chain {
 public:
  Chain(Device& device, const Builder& plan);

  void launch(const Stream& target) const;
  // Runs `work` a few times with other inputs, and says what was wrong; empty if nothing was.
  std::string mistake_of(const Work& work, int runs);

 private:
  unsigned* part(int index) const;

  Device& device_;
  const Kernel& kernel_;
  unsigned links_, fed_ = 0;
  Owned memory_;
};

}  // namespace kvfuse::gpu

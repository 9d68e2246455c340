// The memory that holds a step's intermediates and its stages' scratch.
#pragma once

#include "runtime/plan/builder.h"

namespace kvfuse::gpu {

class Workspace {
 public:
  // Gives each its place, which follows from the shapes alone. Calls `before_moving` if the memory
  // has to grow.
  void place(Device& device, Builder& plan, const std::function<void()>& before_moving);

  char* scratch(size_t stage) const { return at(scratch_offsets_[stage]); }

 private:
  char* at(int64_t offset) const { return static_cast<char*>(memory_.get()) + offset; }

  Owned memory_;
  int64_t bytes_ = 0;
  std::vector<int64_t> scratch_offsets_;
};

}  // namespace kvfuse::gpu

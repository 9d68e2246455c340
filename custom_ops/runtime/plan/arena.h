// Hands out offsets in a step's workspace, reusing those whose last stage has passed.
#pragma once

#include <list>

#include "runtime/plan/operand.h"

namespace kvfuse::gpu {

class Arena {
 public:
  int64_t take(int64_t bytes, size_t now, size_t until) {
    live_.remove_if([&](const Block& block) { return block.last_stage < now; });
    int64_t offset = 0;
    auto next = live_.begin();
    for (; next != live_.end() && next->begin < offset + bytes; ++next) offset = next->end;
    live_.insert(next, {offset, offset + aligned(bytes), until});
    size_ = std::max(size_, offset + aligned(bytes));
    return offset;
  }
  int64_t size() const { return size_; }

 private:
  struct Block {
    int64_t begin, end;
    size_t last_stage;
  };
  std::list<Block> live_;
  int64_t size_ = 0;
};

}  // namespace kvfuse::gpu

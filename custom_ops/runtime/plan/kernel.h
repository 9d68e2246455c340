// A kernel that a plan declares, and a launch of one.
#pragma once

#include <string>

#include "runtime/device/device.h"

namespace kvfuse::gpu {

constexpr int kMonokernelBlocksEach = 2;  // multiprocessor: one loads while the other waits

struct Kernel {
  std::string name, parameter, body;
  int number;
  int resident = 1;  // blocks that should fit a multiprocessor's registers together
  bool is_in_monokernel = false;
  Handle handle = nullptr;
};

// A launch that has not been made.
struct Recorded {
  const Kernel* kernel;
  Grid grid;
  std::string argument;
};

inline Grid grid_for(int64_t threads) { return {ceil_div(threads, kThreads)}; }

}  // namespace kvfuse::gpu

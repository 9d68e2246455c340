// A kernel that a plan declares, and a launch of one.
#pragma once

#include <string>
#include <tuple>

#include "runtime/device/device.h"

namespace kvfuse::gpu {

struct Kernel {
  std::string name, parameter, body;
  int number;
  int resident = 1;  // blocks that should fit a multiprocessor's registers together
  int threads = kThreads;
  int shared_bytes = 0;  // If there are any, the body's second argument points at them.
  // If not 0, the part of a multiprocessor's memory that may be shared. Otherwise it stays as large
  // as an earlier kernel has made it, and leaves little cache for loads in flight.
  int shared_percent = 0;
  bool is_in_monokernel = false;
  bool is_on_demand = false;  // compiled and checked by the first step that launches it
  Handle handle = nullptr;

  BlockSize block() const { return {threads, shared_bytes}; }
  // The monokernel's blocks have one size.
  bool has_usual_block() const { return threads == kThreads && !shared_bytes; }
};

// A launch that has not been made.
struct Recorded {
  const Kernel* kernel;
  Grid grid;
  std::string argument;
  int path = 0;  // see KernelUse
};

// Launches that run the same parts of a kernel's code, so that one trial speaks for all.
struct KernelUse {
  auto key() const { return std::tuple(kernel, path, hands_over); }
  bool operator<(const KernelUse& other) const { return key() < other.key(); }

  const Kernel* kernel;
  int path = 0;             // as its stage numbers them
  bool hands_over = false;  // whether a projection arranges the input of a later one
};

// The kernels that a stage launches, if one of them is on demand.
struct Demand {
  size_t stage;
  int64_t rows;  // of its first input
  std::vector<KernelUse> uses;
};

inline Grid grid_for(int64_t threads) { return {ceil_div(threads, kThreads)}; }

}  // namespace kvfuse::gpu

// What compiled kernels and the simulator know of each other. Like hipRTC, it has no headers.
#pragma once

namespace simulator {

struct Dim {
  unsigned x, y, z;
};

// The running thread's view of the device.
struct Machine {
  Dim thread, block, threads, blocks;
  void (*barrier)(int line);
  unsigned (*shuffle_xor)(unsigned value, int lane_mask);
};

struct Entry {
  void (*run)(const void* argument);
  unsigned long argument_size;
};

}  // namespace simulator

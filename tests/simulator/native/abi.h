// What compiled kernels and the simulator know of each other. Like hipRTC, it has no headers.
#pragma once

namespace simulator {

struct Dim {
  unsigned x, y, z;
};

struct alignas(16) Offer {
  unsigned char bytes[64];
};

// The running thread's view of the device.
struct Machine {
  Dim thread, block, threads, blocks;
  unsigned first_lane;  // the one of its wave that ran first after the last exchange
  void (*barrier)(int line);
  // Waits for the whole wave, and returns what each of its lanes has offered.
  const Offer* (*share)(const void* bytes, unsigned size, int line);
};

struct Entry {
  void (*run)(const void* argument);
  unsigned long argument_size;
  const char* source_line;
};

}  // namespace simulator

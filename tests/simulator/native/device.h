// The two simulated devices.
#pragma once

namespace simulator {

struct Device {
  const char *name, *architecture;
  int wave_size;
};

const Device& current_device();

}  // namespace simulator

// The simulated devices: one for each of AMD's matrix layouts.
#pragma once

namespace simulator {

struct Device {
  const char *name, *architecture;
  int wave_size;
};

const Device& current_device();

}  // namespace simulator

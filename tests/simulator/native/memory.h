// Device memory: poisoned when new or freed, and between guard zones.
#pragma once

#include <cstddef>

namespace simulator {

void check_guard_zones();

// Throws unless the bytes lie in one allocation that the device can reach.
void check_range(const void* address, size_t bytes);

}  // namespace simulator

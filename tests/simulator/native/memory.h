// Device memory: poisoned when new or freed, and between guard zones.
#pragma once

#include <cstddef>
#include <functional>

namespace simulator {

void check_guard_zones();

// Throws unless the bytes lie in one allocation that the device can reach.
void check_range(const void* address, size_t bytes);

// Runs `work`, and then flips a bit in each number that it has changed, but for zeros.
void skew_changes(const std::function<void()>& work);

}  // namespace simulator

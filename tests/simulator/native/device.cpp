#include "device.h"

#include <cstring>
#include <iterator>

#include "api.h"

namespace simulator {
namespace {

constexpr Device kDevices[] = {{"kvfuse simulator (wave 32)", "gfx1100", 32},
                               {"kvfuse simulator (wave 64)", "gfx942:sramecc+:xnack-", 64},
                               {"kvfuse simulator (gfx12)", "gfx1201", 32},
                               {"kvfuse simulator (gfx90a)", "gfx90a", 64}};
constexpr int kMultiprocessors = 8;
constexpr int kVersion = 70'200'000;  // 7.2

int patch_level = 0;

// The layout of hipDeviceProp_tR0600.
constexpr size_t kPropertyBytes = 1472, kWaveAt = 308, kMultiprocessorsAt = 388, kArchAt = 1160;

thread_local const Device* current = kDevices;

const Device& device_at(int index) {
  require(size_t(index) < std::size(kDevices), "no such device");
  return kDevices[index];
}

}  // namespace

const Device& current_device() { return *current; }

EXPORT int hipInit(unsigned) { return 0; }

EXPORT void simulator_pose_as_release(int patch) { patch_level = patch; }

EXPORT int hipRuntimeGetVersion(int* version) {
  *version = kVersion + patch_level;
  return 0;
}

EXPORT int hipGetDeviceCount(int* count) {
  *count = std::size(kDevices);
  return 0;
}

EXPORT int hipSetDevice(int index) {
  return guarded([&] { current = &device_at(index); });
}

EXPORT int hipGetDevicePropertiesR0600(char* properties, int index) {
  return guarded([&] {
    const Device& device = device_at(index);
    std::memset(properties, 0, kPropertyBytes);
    std::strcpy(properties, device.name);
    std::memcpy(properties + kWaveAt, &device.wave_size, sizeof(int));
    std::memcpy(properties + kMultiprocessorsAt, &kMultiprocessors, sizeof(int));
    std::strcpy(properties + kArchAt, device.architecture);
  });
}

}  // namespace simulator

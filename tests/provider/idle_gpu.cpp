// A driver that reports one GPU of the architecture in IDLE_GPU, so that the provider compiles for
// it. vendors.py adds every other function of the driver, doing nothing.
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

constexpr int kMultiprocessors = 128;

// The layout of hipDeviceProp_tR0600.
constexpr size_t kWaveAt = 308, kMultiprocessorsAt = 388, kArchitectureAt = 1160;

enum CudaAttribute { kWarpSize = 10, kMultiprocessorCount = 16, kMajor = 75, kMinor = 76 };

const char* architecture() { return std::getenv("IDLE_GPU"); }

int count_if_named(const char* prefix, int* count) {
  *count = std::strncmp(architecture(), prefix, std::strlen(prefix)) == 0;
  return 0;
}

}  // namespace

extern "C" {

int hipGetDeviceCount(int* count) { return count_if_named("gfx", count); }
int cuDeviceGetCount(int* count) { return count_if_named("sm_", count); }

int hipGetDevicePropertiesR0600(char* properties, int) {
  const int wave = architecture()[3] == '9' ? 64 : 32;
  std::strcpy(properties, "idle GPU");
  std::strcpy(properties + kArchitectureAt, architecture());
  std::memcpy(properties + kWaveAt, &wave, sizeof wave);
  std::memcpy(properties + kMultiprocessorsAt, &kMultiprocessors, sizeof kMultiprocessors);
  return 0;
}

int cuDeviceGetName(char* name, int bytes, int) {
  std::snprintf(name, bytes, "idle GPU");
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
  const int version = std::atoi(architecture() + 3);
  switch (attribute) {
    case kWarpSize: *value = 32; return 0;
    case kMultiprocessorCount: *value = kMultiprocessors; return 0;
    case kMajor: *value = version / 10; return 0;
    case kMinor: *value = version % 10; return 0;
    default: return 1;
  }
}

int hipHostMalloc(void** memory, size_t bytes, unsigned) {
  *memory = std::malloc(bytes);
  return 0;
}

int cuMemHostAlloc(void** memory, size_t bytes, unsigned flags) {
  return hipHostMalloc(memory, bytes, flags);
}
}

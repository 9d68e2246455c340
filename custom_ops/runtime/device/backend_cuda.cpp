#include <deque>
#include <mutex>

#include "runtime/device/backend.h"

namespace kvfuse::gpu {
namespace {

enum Attribute {
  kWarpSize = 10,
  kMultiprocessors = 16,
  kMajor = 75,
  kMinor = 76,
  kMostSharedBytes = 97
};
constexpr int kFirstMajorWithOverlap = 9;
constexpr int kSharedLimitAttribute = 8;  // CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
constexpr int kSharedPartAttribute = 9;   // CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT

// CUlaunchAttribute, set to let a kernel start before the previous one has ended.
struct OverlapAttribute {
  int id = 6;  // CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
  alignas(8) int value[16] = {1};
};

struct LaunchConfig {  // CUlaunchConfig
  unsigned grid[3], block[3], shared_bytes;
  Handle stream;
  OverlapAttribute* attributes;
  unsigned attribute_count;
};

// Hopper's asynchronous matrix instructions exist only in its own target.
std::string architecture(int major, int minor) {
  return text("sm_", major, minor, major == 9 && minor == 0 ? "a" : "");
}

class Cuda : public Backend {
 public:
  explicit Cuda(const Library& library) : Backend(Vendor::kNvidia, library) {}

  std::vector<Properties> devices() override {
    int count = 0;
    call(Function<unsigned>(library_, "cuInit"), 0u);
    call(Function<int*>(library_, "cuDeviceGetCount"), &count);
    std::vector<Properties> result;
    for (int ordinal = 0; ordinal < count; ++ordinal) {
      Gpu& gpu = gpus_.emplace_back();
      call(Function<int*, int>(library_, "cuDeviceGet"), &gpu.id, ordinal);
      const auto attribute = [&](Attribute which) {
        int value = 0;
        call(Function<int*, int, int>(library_, "cuDeviceGetAttribute"), &value, which, gpu.id);
        return value;
      };
      char name[256] = {};
      call(Function<char*, int, int>(library_, "cuDeviceGetName"), name, int{sizeof name}, gpu.id);
      gpu.overlaps = attribute(kMajor) >= kFirstMajorWithOverlap;
      result.push_back({Vendor::kNvidia, ordinal, name,
                        architecture(attribute(kMajor), attribute(kMinor)), attribute(kWarpSize),
                        attribute(kMultiprocessors), gpu.overlaps, attribute(kMostSharedBytes)});
    }
    return result;
  }

  // The primary context is the one that other libraries in the process use.
  void make_current(int ordinal) override {
    Gpu& gpu = gpus_[ordinal];
    {
      const std::lock_guard lock(mutex_);
      if (!gpu.context)
        call(Function<Handle*, int>(library_, "cuDevicePrimaryCtxRetain"), &gpu.context, gpu.id);
    }
    call(set_context_, gpu.context);
  }

  void launch(int ordinal, Handle kernel, Grid grid, BlockSize block, Handle stream,
              void** arguments) override {
    require(grid.x <= INT32_MAX, "the step is too large; send fewer tokens at once");
    OverlapAttribute overlap;
    const LaunchConfig config{{unsigned(grid.x), unsigned(grid.y), 1},
                              {unsigned(block.threads), 1, 1},
                              unsigned(block.shared_bytes),
                              stream,
                              &overlap,
                              gpus_[ordinal].overlaps};
    call(launch_, &config, kernel, arguments, nullptr);
  }

  // Without this, a block may have 48 KiB in all.
  void allow_shared_bytes(Handle kernel, int bytes) override {
    set(kernel, kSharedLimitAttribute, bytes);
  }

  void prefer_shared_percent(Handle kernel, int percent) override {
    set(kernel, kSharedPartAttribute, percent);
  }

 private:
  struct Gpu {
    int id = 0;
    bool overlaps = false;
    Handle context = nullptr;
  };

  void set(Handle kernel, int attribute, int value) {
    call(Function<Handle, int, int>(library_, "cuFuncSetAttribute"), kernel, attribute, value);
  }

  std::string describe(int status) const override {
    const char* message = nullptr;
    Function<int, const char**>(library_, "cuGetErrorString")(status, &message);
    return message ? message : text("status ", status);
  }

  std::deque<Gpu> gpus_;
  std::mutex mutex_;
  const Function<Handle> set_context_{library_, "cuCtxSetCurrent"};
  const Function<const LaunchConfig*, Handle, void**, void**> launch_{library_, "cuLaunchKernelEx"};
};

}  // namespace

std::unique_ptr<Backend> open_cuda(const Library& library) {
  return std::make_unique<Cuda>(library);
}

}  // namespace kvfuse::gpu

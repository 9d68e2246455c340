#include <cstddef>

#include "runtime/device/backend.h"

namespace kvfuse::gpu {
namespace {

// The fields that kvfuse reads of hipDeviceProp_tR0600, whose layout ROCm 6 and 7 keep fixed.
struct alignas(8) DeviceProperties {
  char name[256];
  char unused_0[52];
  int warp_size;
  char unused_1[76];
  int multiprocessors;
  char unused_2[768];
  char architecture[256];
  char unused_3[56];
};
static_assert(sizeof(DeviceProperties) == 1472 && offsetof(DeviceProperties, warp_size) == 308 &&
              offsetof(DeviceProperties, multiprocessors) == 388 &&
              offsetof(DeviceProperties, architecture) == 1160);

class Hip : public Backend {
 public:
  explicit Hip(const Library& library) : Backend(Vendor::kAmd, library) {}

  std::vector<Properties> devices() override {
    int count = 0;
    call(Function<int*>(library_, "hipGetDeviceCount"), &count);
    call(Function<unsigned>(library_, "hipInit"), 0u);
    std::vector<Properties> result;
    for (int ordinal = 0; ordinal < count; ++ordinal) {
      DeviceProperties device{};
      call(Function<DeviceProperties*, int>(library_, "hipGetDevicePropertiesR0600"), &device,
           ordinal);
      result.push_back({Vendor::kAmd, ordinal, device.name, device.architecture, device.warp_size,
                        device.multiprocessors});
    }
    return result;
  }

  void make_current(int ordinal) override { call(set_device_, ordinal); }

  void launch(int, Handle kernel, Grid grid, BlockSize block, Handle stream,
              void** arguments) override {
    require(grid.x * block.threads <= UINT32_MAX,
            "the step is too large; send fewer tokens at once");
    call(launch_, kernel, unsigned(grid.x), unsigned(grid.y), 1u, unsigned(block.threads), 1u, 1u,
         unsigned(block.shared_bytes), stream, arguments, nullptr);
  }

 private:
  std::string describe(int status) const override {
    return reinterpret_cast<const char* (*)(int)>(library_.symbol("hipGetErrorString"))(status);
  }

  const Function<int> set_device_{library_, "hipSetDevice"};
  const Function<Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                 Handle, void**, void**>
      launch_{library_, "hipModuleLaunchKernel"};
};

}  // namespace

std::unique_ptr<Backend> open_hip(const Library& library) { return std::make_unique<Hip>(library); }

}  // namespace kvfuse::gpu

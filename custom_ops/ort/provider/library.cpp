// The plugin's entry points, and the factory that offers each usable GPU to ORT.
#include <deque>

#include "ort/provider/provider.h"

namespace kvfuse::ort {
namespace {

// One GPU, as ORT knows it.
struct Offer {
  explicit Offer(gpu::Device& gpu) : allocator(gpu) {
    const gpu::Vendor vendor = gpu.properties().vendor;
    // ORT's own list of devices cannot be matched to the runtime's ordinals.
    hardware = get<OrtHardwareDevice*>(ep_api->CreateHardwareDevice, OrtHardwareDeviceType_GPU,
                                       static_cast<uint32_t>(vendor), gpu.properties().ordinal,
                                       vendor == gpu::Vendor::kAmd ? "AMD" : "NVIDIA", nullptr);
  }
  ~Offer() { ep_api->ReleaseHardwareDevice(hardware); }

  OrtEpDevice* describe(OrtEpFactory* factory, size_t index) const {
    const gpu::Properties& gpu = allocator.device.properties();
    OrtKeyValuePairs* pairs = nullptr;
    api->CreateKeyValuePairs(&pairs);
    const std::unique_ptr<OrtKeyValuePairs, void (*)(OrtKeyValuePairs*)> owner(
        pairs, api->ReleaseKeyValuePairs);
    api->AddKeyValuePair(pairs, "name", gpu.name.c_str());
    api->AddKeyValuePair(pairs, "architecture", gpu.architecture.c_str());
    api->AddKeyValuePair(pairs, "index", text(index).c_str());
    auto* device = get<OrtEpDevice*>(ep_api->CreateEpDevice, factory, hardware, pairs, nullptr);
    check(ep_api->EpDevice_AddAllocatorInfo(device, allocator.info));
    return device;
  }

  Allocator allocator;
  OrtHardwareDevice* hardware;
};

struct Factory : OrtEpFactory {
  static Factory& of(OrtEpFactory* self) { return *static_cast<Factory*>(self); }

  Factory() : OrtEpFactory{} {
    for (gpu::Device* device : gpu::inventory().devices) offers.emplace_back(*device);
    ort_version_supported = kApiWithKernelRegistry;
    GetName = GetVendor = [](const OrtEpFactory*) noexcept { return kProviderName; };
    GetVendorId = [](const OrtEpFactory*) noexcept { return 0u; };
    GetVersion = [](const OrtEpFactory*) noexcept { return KVFUSE_VERSION; };
    IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
    GetSupportedDevices = [](OrtEpFactory* self, const OrtHardwareDevice* const*, size_t,
                             OrtEpDevice** devices, size_t room, size_t* count) noexcept {
      return guarded([&] {
        for (*count = 0; *count < std::min(room, of(self).offers.size()); ++*count)
          devices[*count] = of(self).offers[*count].describe(self, *count);
      });
    };
    CreateEp = [](OrtEpFactory* self, const OrtHardwareDevice* const* devices,
                  const OrtKeyValuePairs* const*, size_t count, const OrtSessionOptions* options,
                  const OrtLogger* logger, OrtEp** provider) noexcept {
      return guarded([&] {
        require(count == 1, "a session runs on one GPU, not ", count);
        const auto is_chosen = [&](const Offer& offer) { return offer.hardware == devices[0]; };
        *provider = new Provider(of(self).find(is_chosen).allocator.device, options, logger);
      });
    };
    ReleaseEp = [](OrtEpFactory*, OrtEp* provider) noexcept {
      delete static_cast<Provider*>(provider);
    };
    CreateAllocator = [](OrtEpFactory* self, const OrtMemoryInfo* info, const OrtKeyValuePairs*,
                         OrtAllocator** allocator) noexcept {
      return guarded([&] {
        const gpu::Device* device = device_of(ep_api->MemoryInfo_GetMemoryDevice(info));
        const auto holds = [&](const Offer& offer) { return &offer.allocator.device == device; };
        *allocator = &of(self).find(holds).allocator;
      });
    };
    ReleaseAllocator = [](OrtEpFactory*, OrtAllocator*) noexcept {};
    CreateDataTransfer = [](OrtEpFactory*, OrtDataTransferImpl** transfer) noexcept -> OrtStatus* {
      *transfer = data_transfer();
      return nullptr;
    };
  }

  template <class Predicate>
  Offer& find(Predicate predicate) {
    const auto found = std::find_if(offers.begin(), offers.end(), predicate);
    require(found != offers.end(), "the device is not one of this provider's");
    return *found;
  }

  std::deque<Offer> offers;
};

}  // namespace

KVFUSE_EXPORT OrtStatus* CreateEpFactories(const char*, const OrtApiBase* base, const OrtLogger*,
                                           OrtEpFactory** factories, size_t room, size_t* count) {
  if (OrtStatus* status = connect(base, kApiWithKernelRegistry, "GPU provider")) return status;
  ep_api = api->GetEpApi();
  return guarded([&] {
    require(room > 0, "there is no room for a factory");
    // Never freed: a tensor may outlive the library's registration, and needs its allocator.
    static Factory* const factory = new Factory;
    factories[0] = factory;
    *count = 1;
  });
}

KVFUSE_EXPORT OrtStatus* ReleaseEpFactory(OrtEpFactory*) { return nullptr; }

// "" if a GPU is usable, else what is missing. ORT's interface has no place for this.
KVFUSE_EXPORT const char* KvfuseMissingGpu(int* gpu_present) {
  *gpu_present = gpu::inventory().has_gpu;
  return gpu::inventory().missing.c_str();
}

// A line for each library: its kind, whether it was found, and its detail, between tabs.
KVFUSE_EXPORT const char* KvfuseSoftware() {
  static const std::string lines = [] {
    std::string all;
    for (const auto& [kind, is_found, detail] : gpu::inventory().all_software())
      all += text(kind, '\t', is_found, '\t', detail, '\n');
    return all;
  }();
  return lines.c_str();
}

}  // namespace kvfuse::ort

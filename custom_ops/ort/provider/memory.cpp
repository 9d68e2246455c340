#include "ort/provider/memory.h"

#include "ort/provider/graph_reader.h"
#include "ort/provider/stale_copies.h"

namespace kvfuse::ort {
namespace {

bool is_host(const OrtMemoryDevice* memory) {
  return ep_api->MemoryDevice_GetDeviceType(memory) == OrtMemoryInfoDeviceType_CPU;
}

void copy_tensor(const OrtValue* source, const OrtValue* target) {
  gpu::Device* from = device_of(ep_api->Value_GetMemoryDevice(source));
  gpu::Device* to = device_of(ep_api->Value_GetMemoryDevice(target));
  const size_t bytes = get<size_t>(api->GetTensorSizeInBytes, source);
  require(from || to, "neither end of a copy is on the GPU");
  require(bytes == get<size_t>(api->GetTensorSizeInBytes, target),
          "the ends of a copy differ in size");
  if (!from) stale_copies::note_upload(data_of(source), view(target));
  if (!to) stale_copies::note_download(view(target));
  if (from && to) stale_copies::forget(data_of(target));
  gpu::Device& device = from ? *from : *to;
  const auto entered = device.enter();
  if (from && to) return device.stream().copy(data_of(target), data_of(source), bytes);
  if (to) return device.upload(data_of(target), data_of(source), bytes);
  device.download(data_of(target), data_of(source), bytes);
}

OrtStatus* create_copy_kernel(void*, const OrtKernelInfo*, OrtKernelImpl** created) {
  return guarded([&] {
    auto* kernel = *created = new OrtKernelImpl{};
    kernel->ort_version_supported = kApiWithKernelRegistry;
    kernel->Release = [](OrtKernelImpl* self) noexcept { delete self; };
    kernel->Compute = [](OrtKernelImpl*, OrtKernelContext* context) noexcept {
      return guarded([&] {
        const auto* source = get<const OrtValue*>(api->KernelContext_GetInput, context, 0);
        copy_tensor(source, output(context, 0, view(source).shape));
      });
    };
  });
}

}  // namespace

gpu::Device* device_of(const OrtMemoryDevice* memory) {
  if (ep_api->MemoryDevice_GetDeviceType(memory) != OrtMemoryInfoDeviceType_GPU ||
      ep_api->MemoryDevice_GetMemoryType(memory) != OrtDeviceMemoryType_DEFAULT)
    return nullptr;
  return gpu::inventory().find(static_cast<gpu::Vendor>(ep_api->MemoryDevice_GetVendorId(memory)),
                               static_cast<int>(ep_api->MemoryDevice_GetDeviceId(memory)));
}

Allocator::Allocator(gpu::Device& gpu)
    : OrtAllocator{},
      device(gpu),
      info(get<OrtMemoryInfo*>(api->CreateMemoryInfo_V2, kProviderName, OrtMemoryInfoDeviceType_GPU,
                               static_cast<uint32_t>(gpu.properties().vendor),
                               gpu.properties().ordinal, OrtDeviceMemoryType_DEFAULT, 0,
                               OrtDeviceAllocator)) {
  version = kApiWithKernelRegistry;
  // This interface has no status, and ORT does not check for null; it does catch exceptions.
  Alloc = Reserve = [](OrtAllocator* self, size_t bytes) {
    gpu::Device& owner = static_cast<Allocator*>(self)->device;
    const auto entered = owner.enter();
    return owner.acquire(bytes);
  };
  Free = [](OrtAllocator* self, void* memory) {
    gpu::Device& owner = static_cast<Allocator*>(self)->device;
    stale_copies::forget(memory);
    try {
      const auto entered = owner.enter();
      if (memory) owner.release(memory);
    } catch (const Error&) {  // At exit the runtime may be gone, and its memory with it.
    }
  };
  Info = [](const OrtAllocator* self) -> const OrtMemoryInfo* {
    return static_cast<const Allocator*>(self)->info;
  };
}

OrtDataTransferImpl* data_transfer() {
  static OrtDataTransferImpl transfer{
      kApiWithKernelRegistry, [](OrtDataTransferImpl*) noexcept {},
      [](const OrtDataTransferImpl*, const OrtMemoryDevice* source,
         const OrtMemoryDevice* target) noexcept {
        const gpu::Device *from = device_of(source), *to = device_of(target);
        return from ? from == to || is_host(target) : to && is_host(source);
      },
      [](OrtDataTransferImpl*, const OrtValue** sources, OrtValue** targets, OrtSyncStream**,
         size_t count) noexcept {
        return guarded([&] {
          for (size_t index = 0; index < count; ++index)
            copy_tensor(sources[index], targets[index]);
        });
      }};
  return &transfer;
}

KernelRegistry make_copy_kernels() {
  KernelRegistry registry(get<OrtKernelRegistry*>(ep_api->CreateKernelRegistry),
                          ep_api->ReleaseKernelRegistry);
  for (const bool from_host : {true, false}) {
    const std::unique_ptr<OrtKernelDefBuilder, void (*)(OrtKernelDefBuilder*)> owner(
        get<OrtKernelDefBuilder*>(ep_api->CreateKernelDefBuilder), ep_api->ReleaseKernelDefBuilder);
    OrtKernelDefBuilder* builder = owner.get();
    check(ep_api->KernelDefBuilder_SetOperatorType(builder,
                                                   from_host ? "MemcpyFromHost" : "MemcpyToHost"));
    check(ep_api->KernelDefBuilder_SetDomain(builder, ""));
    check(ep_api->KernelDefBuilder_SetSinceVersion(builder, 1, 1));
    check(ep_api->KernelDefBuilder_SetExecutionProvider(builder, kProviderName));
    check(from_host ? ep_api->KernelDefBuilder_SetInputMemType(builder, 0, OrtMemTypeCPUInput)
                    : ep_api->KernelDefBuilder_SetOutputMemType(builder, 0, OrtMemTypeCPUOutput));
    const std::unique_ptr<OrtKernelDef, void (*)(OrtKernelDef*)> definition(
        get<OrtKernelDef*>(ep_api->KernelDefBuilder_Build, builder), ep_api->ReleaseKernelDef);
    check(ep_api->KernelRegistry_AddKernel(registry.get(), definition.get(), create_copy_kernel,
                                           nullptr));
  }
  return registry;
}

}  // namespace kvfuse::ort

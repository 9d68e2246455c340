// Device memory as ORT sees it: an allocator, copies, and the copy nodes at a partition's edge.
#pragma once

#include <memory>

#include "ort/api.h"
#include "runtime/device/inventory.h"

namespace kvfuse::ort {

constexpr const char* kProviderName = "kvfuse";

inline const OrtEpApi* ep_api = nullptr;

// The GPU of ours that holds this memory, or null.
gpu::Device* device_of(const OrtMemoryDevice* memory);

struct Allocator : OrtAllocator {
  explicit Allocator(gpu::Device& gpu);
  Allocator(const Allocator&) = delete;
  ~Allocator() { api->ReleaseMemoryInfo(info); }

  gpu::Device& device;
  OrtMemoryInfo* info;
};

OrtDataTransferImpl* data_transfer();

// Without these kernels, a tensor made by a CPU node would reach ours as a host pointer.
using KernelRegistry = std::unique_ptr<OrtKernelRegistry, void (*)(OrtKernelRegistry*)>;
KernelRegistry make_copy_kernels();

}  // namespace kvfuse::ort

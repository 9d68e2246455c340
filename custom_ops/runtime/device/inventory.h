// The GPUs of this machine, and the vendors' libraries that serve each.
#pragma once

#include "runtime/device/device.h"

namespace kvfuse::gpu {

struct Software {
  std::string kind;
  bool is_found;
  std::string detail;  // its version and file, or else what to do
};

struct Inventory {
  std::vector<Device*> devices;  // the usable ones
  std::string missing;           // if there are none, what to install
  bool has_gpu = false;
  std::vector<Software> software;  // but for the BLAS, which is slow to load

  Device* find(Vendor vendor, int ordinal) const;  // null if it is not among the usable ones
  std::vector<Software> all_software() const;
};

// Looks once. The devices live as long as the process, because ORT may free tensors at exit.
const Inventory& inventory();

// Throws if none can serve the device.
Library find_blas(const Device& device);

}  // namespace kvfuse::gpu

// What the known-answer check has found, in $KVFUSE_CACHE/checks.
#pragma once

#include <filesystem>

#include "runtime/device/device.h"

namespace kvfuse::gpu {

class KeptVerdict {
 public:
  KeptVerdict() = default;
  // Of `subject`, on this kind of GPU with its runtime and compiler, and this version of kvfuse.
  KeptVerdict(const Device& device, const std::string& subject);

  // A cache that cannot be written costs only another check.
  void keep() const;
  const std::filesystem::path& path() const { return path_; }

  int passed = 0;  // questions so far
  bool is_complete = false;
  std::string mistake;

 private:
  std::filesystem::path path_;
};

}  // namespace kvfuse::gpu

// What a user can set for a session's programs. docs/gpus.md describes it.
#pragma once

#include <tuple>

#include "runtime/device/kernel_cache.h"

namespace kvfuse::gpu {

enum class Use { kAuto, kOn, kOff };

struct ProgramOptions {
  // All but the logs.
  auto choices() const { return std::tuple(use_blas, checks, compiles_all, graphs, monokernel); }

  bool use_blas = true, checks = true, compiles_all = false;
  Use graphs = Use::kAuto, monokernel = Use::kOff;
  Warn warn, inform;
};

// `entry(name)` gives an option's value, which is empty if it is not set; $KVFUSE_NAME then does.
// The caller adds the logs.
ProgramOptions read_options(const std::function<std::string(const char*)>& entry);

}  // namespace kvfuse::gpu

// Compiled kernels on disk, in $KVFUSE_CACHE/kernels (by default under ~/.cache/kvfuse).
#pragma once

#include <functional>

#include "runtime/device/compiler.h"

namespace kvfuse::gpu {

using Warn = std::function<void(const std::string&)>;

// A damaged entry is compiled again; a cache that cannot be written is a warning.
std::string compile_cached(const Compiler& compiler, const std::string& source,
                           const std::string& architecture, const Warn& warn);

}  // namespace kvfuse::gpu

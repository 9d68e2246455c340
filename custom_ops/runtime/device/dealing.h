// Deals kernels into modules that NVRTC, started on them in turn, ends at about the same time.
#pragma once

#include <string>
#include <vector>

namespace kvfuse::gpu {

enum class Need { kNow, kIfKept, kNone };

struct Definition {
  std::string name, text;
  Need need = Need::kNow;
};

// Each module's share of `kernels`, which are places among the `definitions`.
std::vector<std::vector<size_t>> deal(const std::vector<Definition>& definitions,
                                      std::vector<size_t> kernels, int cores);

}  // namespace kvfuse::gpu

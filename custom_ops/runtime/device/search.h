// Where the vendors' libraries are looked for.
#pragma once

#include <functional>
#include <vector>

#include "runtime/device/library.h"

namespace kvfuse::gpu {

struct Search {
  Vendor vendor;
  std::vector<std::string> files;  // the best first
  std::string symbol;              // which the oldest version that serves has
  std::string runtime = "";        // the path of one whose own installation comes first
};

// Offers each library to `take`, until that does not throw. They come from: the runtime's
// installation; what the process has loaded; $ROCM_PATH or $CUDA_PATH; the vendor's wheels beside
// kvfuse; the loader's path; the default installation. Throws what was wrong with each.
void find_library(const Search& search, const std::function<void(const Library&)>& take);

}  // namespace kvfuse::gpu

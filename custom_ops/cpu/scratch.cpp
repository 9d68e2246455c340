#include <memory>

#include "cpu/kernels.h"

namespace kvfuse::cpu {

float* thread_scratch(size_t floats) {
  thread_local std::vector<float> storage;
  constexpr size_t kAlignment = 64;
  storage.resize(std::max(storage.size(), floats + kAlignment));
  void* start = storage.data();
  size_t space = storage.size() * sizeof(float);
  return static_cast<float*>(std::align(kAlignment, floats * sizeof(float), start, space));
}

}  // namespace kvfuse::cpu

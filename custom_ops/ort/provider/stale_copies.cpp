#include "ort/provider/stale_copies.h"

#include <atomic>
#include <mutex>
#include <unordered_map>

namespace kvfuse::ort::stale_copies {
namespace {

// Only caches are followed: the address of a small input's temporary array soon comes back.
constexpr size_t kCacheRank = 4;

struct Copy {
  const void* host;
  Shape shape;
  bool is_stale;
};

struct Registry {
  std::mutex mutex;
  std::unordered_map<const void*, Copy> by_device_memory;
  std::atomic<int64_t> stale_count{0};
};

Registry& registry() {
  static auto* const only = new Registry;  // tensors are still freed after static destructors
  return *only;
}

thread_local bool running = false;

}  // namespace

void set_running(bool is_running) { running = is_running; }

void note_upload(const void* host, const Tensor& copy) {
  forget(copy.data);
  if (running || copy.shape.rank() != kCacheRank || !copy.bytes()) return;
  const std::lock_guard lock(registry().mutex);
  registry().by_device_memory[copy.data] = {host, copy.shape, false};
}

void note_download(const Tensor& host) {
  if (!running || host.shape.rank() != kCacheRank) return;
  const std::lock_guard lock(registry().mutex);
  for (auto& [memory, copy] : registry().by_device_memory) {
    if (copy.host != host.data || !(copy.shape == host.shape) || copy.is_stale) continue;
    copy.is_stale = true;
    ++registry().stale_count;
  }
}

void forget(const void* device_memory) {
  const std::lock_guard lock(registry().mutex);
  if (const auto entry = registry().by_device_memory.extract(device_memory))
    registry().stale_count -= entry.mapped().is_stale;
}

bool holds(const void* device_memory) {
  if (!registry().stale_count) return false;
  const std::lock_guard lock(registry().mutex);
  const auto found = registry().by_device_memory.find(device_memory);
  return found != registry().by_device_memory.end() && found->second.is_stale;
}

}  // namespace kvfuse::ort::stale_copies

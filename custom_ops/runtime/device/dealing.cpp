#include "runtime/device/dealing.h"

#include <algorithm>
#include <cmath>

namespace kvfuse::gpu {
namespace {

// Rough seconds of NVRTC 13 for a kernel whose name starts so; the first that fits counts.
constexpr struct {
  const char* start;
  double seconds;
} kEfforts[] = {{"sample_requests", 2},
                {"prefill_pipelined", 1.5},
                {"project_staged", 0.7},
                {"project_finish", 0.05},
                {"project", 0.3},
                {"sample", 0.7},
                {"summarise", 0.9},
                {"decode", 0.6},
                {"prefill", 0.5},
                {"latent", 0.6},
                {"attend", 0.5},
                {"delta", 0.5},
                {"mix", 0.4},
                {"arrange", 0.05},
                {"embed", 0.05}};
constexpr double kUsualEffort = 0.1;

// NVRTC parses one module at a time, so each starts this much later than the one before.
constexpr double kParsing = 0.11;

double effort_of(const Definition& kernel) {
  for (const auto& [start, seconds] : kEfforts) {
    if (kernel.name.rfind(start, 0) == 0) return seconds;
  }
  return kUsualEffort;
}

}  // namespace

// The slowest go first, and a function's forms stay together, as they need the same headers.
std::vector<std::vector<size_t>> deal(const std::vector<Definition>& definitions,
                                      std::vector<size_t> kernels, int cores) {
  const auto effort = [&](size_t kernel) { return effort_of(definitions[kernel]); };
  std::sort(kernels.begin(), kernels.end(), [&](size_t a, size_t b) {
    return effort(a) != effort(b) ? effort(a) > effort(b)
                                  : definitions[a].name < definitions[b].name;
  });
  double left = 0;
  for (const size_t kernel : kernels) left += effort(kernel);
  std::vector<std::vector<size_t>> modules;
  for (auto next = kernels.begin(); next != kernels.end(); --cores) {
    // More modules than these would start only after the first has ended.
    const int count = std::clamp(int(std::sqrt(2 * left / kParsing)), 1, cores);
    double room = count == 1 ? INFINITY : left / count + kParsing * (count - 1) / 2;
    modules.emplace_back();
    do {
      room -= effort(*next), left = std::max(left - effort(*next), 0.0);
      modules.back().push_back(*next++);
    } while (next != kernels.end() && effort(*next) / 2 < room);
  }
  return modules;
}

}  // namespace kvfuse::gpu

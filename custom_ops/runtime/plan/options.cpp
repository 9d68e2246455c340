#include "runtime/plan/options.h"

#include <cstdlib>

namespace kvfuse::gpu {

ProgramOptions read_options(const std::function<std::string(const char*)>& entry) {
  const auto read = [&](const char* name, const char* variable, Use otherwise, bool may_be_on) {
    std::string value = entry(name), source = text("the option ", name);
    if (const char* set = std::getenv(variable); set && value.empty())
      value = set, source = variable;
    if (value.empty()) return otherwise;
    require(value == "auto" || value == "off" || (may_be_on && value == "on"), source,
            may_be_on ? " is auto, on or off, not " : " is auto or off, not ", value);
    return value == "auto" ? Use::kAuto : value == "on" ? Use::kOn : Use::kOff;
  };
  ProgramOptions options;
  options.use_blas = read("blas", "KVFUSE_BLAS", Use::kAuto, false) != Use::kOff;
  options.checks = read("check", "KVFUSE_CHECK", Use::kAuto, false) != Use::kOff;
  options.graphs = read("graphs", "KVFUSE_GRAPHS", options.graphs, true);
  options.monokernel = read("monokernel", "KVFUSE_MONOKERNEL", options.monokernel, true);
  return options;
}

}  // namespace kvfuse::gpu

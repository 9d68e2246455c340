#include "runtime/plan/options.h"

#include <cstdlib>

namespace kvfuse::gpu {

ProgramOptions read_options(const std::function<std::string(const char*)>& entry) {
  // `on` is the word for Use::kOn, and `off` for Use::kOff; either is null if there is none.
  const auto read = [&](const char* name, const char* variable, Use otherwise, const char* on,
                        const char* off) {
    std::string value = entry(name), source = text("the option ", name);
    if (const char* set = std::getenv(variable); set && value.empty())
      value = set, source = variable;
    if (value.empty()) return otherwise;
    if (on && value == on) return Use::kOn;
    if (off && value == off) return Use::kOff;
    require(value == "auto", source, " is auto", on && off ? text(", ", on) : "", " or ",
            off ? off : on, ", not ", value);
    return Use::kAuto;
  };
  ProgramOptions options;
  options.use_blas = read("blas", "KVFUSE_BLAS", Use::kAuto, nullptr, "off") != Use::kOff;
  options.checks = read("check", "KVFUSE_CHECK", Use::kAuto, nullptr, "off") != Use::kOff;
  options.compiles_all = read("compile", "KVFUSE_COMPILE", Use::kAuto, "all", nullptr) == Use::kOn;
  options.graphs = read("graphs", "KVFUSE_GRAPHS", options.graphs, "on", "off");
  options.monokernel = read("monokernel", "KVFUSE_MONOKERNEL", options.monokernel, "on", "off");
  return options;
}

}  // namespace kvfuse::gpu

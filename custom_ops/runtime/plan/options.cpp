#include "runtime/plan/options.h"

namespace kvfuse::gpu {

ProgramOptions read_options(const std::function<std::string(const char*)>& entry) {
  const auto read_use = [&](const char* name, Use& use) {
    const std::string value = entry(name);
    if (value.empty()) return;
    require(value == "auto" || value == "on" || value == "off", "the option ", name,
            " is auto, on or off, not ", value);
    use = value == "auto" ? Use::kAuto : value == "on" ? Use::kOn : Use::kOff;
  };
  ProgramOptions options;
  const std::string blas = entry("blas");
  require(blas.empty() || blas == "auto" || blas == "off", "the option blas is auto or off, not ",
          blas);
  options.use_blas = blas != "off";
  read_use("graphs", options.graphs);
  read_use("monokernel", options.monokernel);
  return options;
}

}  // namespace kvfuse::gpu

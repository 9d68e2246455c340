#include "runtime/trust/kept_verdict.h"

#include "runtime/device/cache_files.h"

namespace kvfuse::gpu {

KeptVerdict::KeptVerdict(const Device& device, const std::string& subject) {
  const Properties& gpu = device.properties();
  const Backend& runtime = device.backend();
  const Compiler& compiler = device.compiler();
  path_ = cache_folder() / "checks" /
          digest(text(KVFUSE_VERSION, '\n', gpu.name, ' ', gpu.architecture, ' ',
                      gpu.multiprocessors, '\n', runtime.version(), runtime.library().release(),
                      '\n', compiler.version(), compiler.library().release(), '\n', subject));
  std::istringstream entry(read_entry(path_, path_.filename()).value_or(""));
  if (entry >> passed >> is_complete) std::getline(entry >> std::ws, mistake, '\0');
}

void KeptVerdict::keep() const {
  write_entry(path_, path_.filename(), text(passed, ' ', is_complete, '\n', mistake, '\0'));
}

}  // namespace kvfuse::gpu

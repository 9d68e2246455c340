#include "runtime/device/kernel_cache.h"

#include <sched.h>

#include <atomic>
#include <future>
#include <map>

#include "runtime/device/cache_files.h"
#include "runtime/device/kernel_headers.h"

namespace kvfuse::gpu {
namespace {

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) ? CPU_SETSIZE : CPU_COUNT(&cores);
}

class Compilation {
 public:
  Compilation(const Compiler& compiler, const Sources& sources, const std::string& architecture)
      : compiler_(compiler),
        sources_(sources),
        architecture_(architecture),
        toolchain_(text(compiler.version(), compiler.library().release(), '\n')) {
    for (const std::string& option : compiler.options(architecture)) toolchain_ += option + '\n';
    context_ = digest(toolchain_ + sources.macros + all_kernel_headers());
  }

  std::vector<Module> modules(const Warn& warn) {
    std::vector<size_t> missing;
    std::vector<Module> modules = kept_modules(missing);
    std::vector<std::future<Module>> compiling;
    const bool is_concurrent = compiler_.is_concurrent();
    for (const auto& kernels :
         deal(sources_.definitions, missing, is_concurrent ? usable_cores() : 1)) {
      compiling.push_back(std::async(is_concurrent ? std::launch::async : std::launch::deferred,
                                     &Compilation::compile, this, kernels, keep_source(kernels)));
    }
    for (auto& module : compiling) modules.push_back(module.get());
    if (is_unwritable_)
      warn(text("cannot write to ", folder_, ", so the kernels will be compiled again next time"));
    return modules;
  }

 private:
  std::string key_of(size_t kernel) const { return context_ + sources_.definitions[kernel].text; }
  std::string path_of(size_t kernel) const {
    return folder_ / (digest(key_of(kernel)) + ".kernel");
  }

  std::vector<Module> kept_modules(std::vector<size_t>& missing) const {
    std::map<std::string, std::vector<size_t>> by_module;
    for (size_t kernel = 0; kernel < sources_.definitions.size(); ++kernel) {
      if (sources_.definitions[kernel].need == Need::kNone) continue;
      const auto name = read_entry(path_of(kernel), key_of(kernel));
      (name ? by_module[*name] : missing).push_back(kernel);
    }
    std::vector<Module> modules;
    for (const auto& [name, kernels] : by_module) {
      if (auto binary = read_entry(folder_ / (name + ".bin"), name)) {
        modules.push_back({std::move(*binary), kernels});
      } else {
        missing.insert(missing.end(), kernels.begin(), kernels.end());
      }
    }
    const auto can_wait = [&](size_t at) { return sources_.definitions[at].need != Need::kNow; };
    missing.erase(std::remove_if(missing.begin(), missing.end(), can_wait), missing.end());
    return modules;
  }

  struct Source {
    std::string text, name;
    bool is_kept;
  };

  // It is kept for whoever has to read a compiler's message or a profile.
  Source keep_source(const std::vector<size_t>& kernels) const {
    std::string code;
    for (const size_t kernel : kernels) code += sources_.definitions[kernel].text;
    const std::string headers =
        compiler_.is_concurrent() ? kernel_headers_for(code) : all_kernel_headers();
    const std::string source = sources_.macros + headers + code, name = digest(toolchain_ + source);
    return {source, name, write_file(folder_ / (name + ".hip"), source)};
  }

  Module compile(const std::vector<size_t>& kernels, const Source& source) {
    const std::string stem = folder_ / source.name;
    Module module{{}, kernels};
    try {
      module.binary = compiler_.compile(source.text, architecture_);
    } catch (const Error& error) {
      throw Error(text(error.what(), source.is_kept ? "\nThe source is " + stem + ".hip" : ""));
    }
    bool is_kept = source.is_kept && write_entry(stem + ".bin", source.name, module.binary);
    for (const size_t kernel : kernels)
      is_kept = is_kept && write_entry(path_of(kernel), key_of(kernel), source.name);
    if (!is_kept) is_unwritable_ = true;
    return module;
  }

  const Compiler& compiler_;
  const Sources& sources_;
  const std::filesystem::path folder_ = cache_folder() / "kernels";
  std::string architecture_, toolchain_;
  std::string context_;  // a digest of all that a kernel's code depends on, but its definition
  std::atomic<bool> is_unwritable_ = false;
};

}  // namespace

std::vector<Module> compile_cached(const Compiler& compiler, const Sources& sources,
                                   const std::string& architecture, const Warn& warn) {
  return Compilation(compiler, sources, architecture).modules(warn);
}

}  // namespace kvfuse::gpu

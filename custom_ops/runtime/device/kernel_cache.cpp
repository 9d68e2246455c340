#include "runtime/device/kernel_cache.h"

#include "runtime/device/cache_files.h"

namespace kvfuse::gpu {

std::string compile_cached(const Compiler& compiler, const std::string& source,
                           const std::string& architecture, const Warn& warn) {
  std::string key = text(compiler.version(), compiler.library().release(), '\n');
  for (const std::string& option : compiler.options(architecture)) key += option + '\n';
  key += source;
  const std::filesystem::path folder = cache_folder() / "kernels";
  const std::string stem = folder / digest(key);
  if (const auto kept = read_entry(stem + ".bin", key)) return *kept;
  // The source is kept for whoever has to read a compiler's message or a profile.
  const bool is_writable = write_file(stem + ".hip", source);
  std::string binary;
  try {
    binary = compiler.compile(source, architecture);
  } catch (const Error& error) {
    throw Error(text(error.what(), is_writable ? "\nThe source is " + stem + ".hip" : ""));
  }
  if (!is_writable || !write_entry(stem + ".bin", key, binary))
    warn(text("cannot write to ", folder, ", so the kernels will be compiled again next time"));
  return binary;
}

}  // namespace kvfuse::gpu

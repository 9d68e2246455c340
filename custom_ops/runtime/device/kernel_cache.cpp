#include "runtime/device/kernel_cache.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <random>

namespace kvfuse::gpu {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDigits = 16;

std::string digest(const std::string& bytes) {
  return text(std::hex, std::setw(kDigits), std::setfill('0'), std::hash<std::string>()(bytes));
}

fs::path folder() {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return fs::path(value ? value : "");
  };
  if (const fs::path root = variable("KVFUSE_CACHE"); !root.empty()) return root / "kernels";
  const fs::path caches = variable("XDG_CACHE_HOME");
  return (caches.empty() ? variable("HOME") / ".cache" : caches) / "kvfuse" / "kernels";
}

// Through a rename, so that another process sees the whole file or none of it.
bool write(const fs::path& path, const std::string& bytes) {
  const fs::path staged = text(path.native(), '.', std::random_device()());
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  std::ofstream file(staged, std::ios::binary);
  file << bytes;
  file.close();
  if (file) fs::rename(staged, path, error);
  const bool written = file && !error;
  fs::remove(staged, error);
  return written;
}

}  // namespace

std::string compile_cached(const Compiler& compiler, const std::string& source,
                           const std::string& architecture, const Warn& warn) {
  // Releases of hipRTC report one version, but their files' names differ.
  std::error_code ignored;
  const fs::path library = fs::canonical(compiler.library().path(), ignored).filename();
  std::string key = text(compiler.version(), library, '\n');
  for (const std::string& option : compiler.options(architecture)) key += option + '\n';
  key += source;
  const std::string stem = folder() / digest(key);
  // An entry is the binary, then a checksum of the key and the binary.
  const std::string entry = text(std::ifstream(stem + ".bin", std::ios::binary).rdbuf());
  if (entry.size() > kDigits) {
    std::string binary = entry.substr(0, entry.size() - kDigits);
    if (entry.substr(binary.size()) == digest(key + binary)) return binary;
  }
  // The source is kept for whoever has to read a compiler's message or a profile.
  const bool is_writable = write(stem + ".hip", source);
  std::string binary;
  try {
    binary = compiler.compile(source, architecture);
  } catch (const Error& error) {
    throw Error(text(error.what(), is_writable ? "\nThe source is " + stem + ".hip" : ""));
  }
  if (!is_writable || !write(stem + ".bin", binary + digest(key + binary)))
    warn(text("cannot write to ", folder(), ", so the kernels will be compiled again next time"));
  return binary;
}

}  // namespace kvfuse::gpu

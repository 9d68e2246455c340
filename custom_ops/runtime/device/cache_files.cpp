#include "runtime/device/cache_files.h"

#include <cstdlib>
#include <fstream>
#include <iomanip>
#include <random>

#include "shared/tensor.h"

namespace kvfuse::gpu {

namespace fs = std::filesystem;

constexpr size_t kDigits = 16;

std::string digest(const std::string& bytes) {
  return text(std::hex, std::setw(kDigits), std::setfill('0'), std::hash<std::string>()(bytes));
}

fs::path cache_folder() {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return fs::path(value ? value : "");
  };
  if (const fs::path root = variable("KVFUSE_CACHE"); !root.empty()) return root;
  const fs::path caches = variable("XDG_CACHE_HOME");
  return (caches.empty() ? variable("HOME") / ".cache" : caches) / "kvfuse";
}

bool write_file(const fs::path& path, const std::string& bytes) {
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

bool write_entry(const fs::path& path, const std::string& key, const std::string& contents) {
  return write_file(path, contents + digest(key + contents));
}

std::optional<std::string> read_entry(const fs::path& path, const std::string& key) {
  const std::string entry = text(std::ifstream(path, std::ios::binary).rdbuf());
  if (entry.size() <= kDigits) return {};
  std::string contents = entry.substr(0, entry.size() - kDigits);
  if (entry.substr(contents.size()) != digest(key + contents)) return {};
  return contents;
}

}  // namespace kvfuse::gpu

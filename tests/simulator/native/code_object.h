// A code object is this header and then a host shared library.
#pragma once

#include <unistd.h>

#include <filesystem>
#include <string>

#include "api.h"

namespace simulator {

struct CodeHeader {
  static constexpr unsigned kMagic = 0x4d49534b;
  unsigned magic;
  char chip[12];  // what follows "gfx"
  size_t library_bytes;
};

// The compiler and the loader both want files.
class ScratchFolder {
 public:
  ScratchFolder() : path_(std::filesystem::temp_directory_path() / "kvfuse-simulator-XXXXXX") {
    require(mkdtemp(path_.data()), "cannot create a temporary folder");
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  std::string operator/(const char* name) const { return path_ + '/' + name; }

 private:
  std::string path_;
};

}  // namespace simulator

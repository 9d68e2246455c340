// The vendors' libraries, opened at run time: kvfuse links none of them.
#pragma once

#include <string>

#include "shared/tensor.h"

namespace kvfuse::gpu {

enum class Vendor : uint32_t { kAmd = 0x1002, kNvidia = 0x10de };  // PCI ids

// Never closed: GPU runtimes do not survive being unloaded.
class Library {
 public:
  explicit Library(void* handle);  // from dlopen

  // Opens a library that this one loads by name but would not find.
  void preload_sibling(const std::string& file) const;

  const std::string& path() const { return path_; }
  // Its file's own name, which tells apart releases that report one version.
  std::string release() const;
  bool has(const std::string& name) const;
  // The path of this library, or of one that it is linked with, that has the symbol; else empty.
  std::string file_with(const std::string& name) const;

  // Every function that kvfuse calls returns a status, which is 0 for success.
  template <class... Arguments>
  class Function {
   public:
    Function(const Library& library, const std::string& name)
        : name_(name), pointer_(reinterpret_cast<int (*)(Arguments...)>(library.symbol(name))) {}
    int operator()(Arguments... arguments) const { return pointer_(arguments...); }
    const std::string& name() const { return name_; }

   private:
    std::string name_;
    int (*pointer_)(Arguments...);
  };

  // For functions called once. The arguments' types must be the function's own.
  template <class... Arguments>
  void call(const std::string& name, Arguments... arguments) const {
    const int status = Function<Arguments...>(*this, name)(arguments...);
    require(status == 0, name, " failed with status ", status);
  }

  void* symbol(const std::string& name) const;

 private:
  void* handle_;
  std::string path_;
};

}  // namespace kvfuse::gpu

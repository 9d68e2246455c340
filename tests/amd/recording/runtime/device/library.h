// Stands in for runtime/device/library.h, and reports each function that is looked up.
#pragma once

#include <string>
#include <type_traits>
#include <vector>

#include "shared/tensor.h"

namespace kvfuse::gpu {

template <class T, class = void>
constexpr bool kIsOpaque = true;
template <class T>
constexpr bool kIsOpaque<T, std::enable_if_t<!std::is_void_v<T>, decltype(void(sizeof(T)))>> =
    false;

// What a caller must agree on: "*" for each level of pointers, then the bytes behind them.
template <class T>
std::string shape() {
  if constexpr (std::is_pointer_v<T>) {
    return "*" + shape<std::remove_cv_t<std::remove_pointer_t<T>>>();
  } else if constexpr (kIsOpaque<T>) {
    return "";
  } else {
    return text(std::is_floating_point_v<T> ? "f" : "", sizeof(T));
  }
}

template <class Result, class... Arguments>
std::string signature(Result (*)(Arguments...)) {
  return (shape<Result>() + " <-") + (std::string() + ... + (' ' + shape<Arguments>()));
}

void look_up(const std::string& name, const std::string& declared);
inline bool compiles_fail = false;

enum class Vendor { kAmd, kNvidia };

class Library {
 public:
  void preload_sibling(const std::string&) const {}
  std::string path() const { return ""; }
  bool has(const std::string&) const { return false; }  // so the names are those of ROCm 7
  void* symbol(const std::string&) const { return nullptr; }

  // A call gives 1 for each count or size, so that what depends on it is called too.
  template <class... Arguments>
  class Function {
   public:
    Function(const Library&, const std::string& name) : name_(name) {
      look_up(name, signature(static_cast<int (*)(Arguments...)>(nullptr)));
    }
    int operator()(Arguments... arguments) const {
      (fill(arguments), ...);
      return compiles_fail && name_ == "hiprtcCompileProgram";
    }
    const std::string& name() const { return name_; }

   private:
    template <class T>
    static void fill([[maybe_unused]] T argument) {
      if constexpr (std::is_same_v<T, int*> || std::is_same_v<T, size_t*>) *argument = 1;
    }
    std::string name_;
  };

  template <class... Arguments>
  void call(const std::string& name, Arguments... arguments) const {
    Function<Arguments...>(*this, name)(arguments...);
  }
};

}  // namespace kvfuse::gpu

// What every exported function shares: one lock, error reporting and the trace.
#pragma once

#include <mutex>
#include <stdexcept>
#include <string>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace simulator {

constexpr int kOutOfMemory = 2, kFailure = 719;  // hipErrorOutOfMemory, hipErrorLaunchFailure

// Never destroyed: ORT frees device memory while the process exits.
template <class T>
T& immortal() {
  static T* const instance = new T;
  return *instance;
}

inline void require(bool condition, const char* message) {
  if (!condition) throw std::runtime_error(message);
}

// What is held now. trace.py reads it.
struct Usage {
  long bytes, allocations, modules, graphs, blas_handles;
};
inline Usage usage{};

void trace(const std::string& event);
void record_error(const std::string& message);

template <class Body>
int guarded(Body body) {
  const std::lock_guard lock(immortal<std::mutex>());
  try {
    body();
    return 0;
  } catch (const std::exception& error) {
    record_error(error.what());
    return kFailure;
  }
}

}  // namespace simulator

#include "api.h"

#include <utility>

namespace simulator {
namespace {

struct Records {
  bool tracing = false;
  std::string events, errors, last_error;
};

Records& records = immortal<Records>();

const char* hand_out(std::string text) {
  thread_local std::string kept;
  return (kept = std::move(text)).c_str();
}

}  // namespace

void trace(const std::string& event) {
  if (records.tracing) records.events += event + '\n';
}

void record_error(const std::string& message) {
  records.last_error = "simulator: " + message;
  records.errors += message + '\n';
}

EXPORT const char* hipGetErrorString(int code) {
  const std::lock_guard lock(immortal<std::mutex>());
  if (code == kOutOfMemory) return "out of memory";
  return code ? hand_out(records.last_error) : "no error";
}

// Turns the trace on or off, and returns the events so far, one a line.
EXPORT const char* simulator_trace(int on) {
  const std::lock_guard lock(immortal<std::mutex>());
  records.tracing = on;
  return hand_out(std::exchange(records.events, {}));
}

EXPORT const Usage* simulator_usage() { return &usage; }

// Every error since the last call, including those that a destructor had to ignore.
EXPORT const char* simulator_take_errors() {
  const std::lock_guard lock(immortal<std::mutex>());
  return hand_out(std::exchange(records.errors, {}));
}

}  // namespace simulator

// Work waits until the host does, so a host that reads early, or overwrites an input, is caught.
#pragma once

#include <functional>
#include <string>

namespace simulator {

struct Stream;

struct Work {
  std::string name;
  std::function<void()> run;
  bool is_kernel = true;
};

// A kernel's name without its number.
std::string function_of(const std::string& name);

// Queues work, or records it if the stream is capturing. No stream waits for another. The trace
// gets `event`, or else the launch.
void submit(Stream* stream, Work work, const std::string& event = "");

// Runs every stream's queued work.
void drain();

// For calls that a graph cannot record.
void forbid_in_capture(const char* what);

}  // namespace simulator

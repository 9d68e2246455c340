// Work waits until the host does, so a host that reads early, or overwrites an input, is caught.
#pragma once

#include <functional>
#include <string>

namespace simulator {

struct Stream;

struct Work {
  std::string name;
  std::function<void()> run;
};

// Queues work on the null stream, or records it if `stream` is capturing.
void submit(Stream* stream, Work work);

// Runs all queued work.
void drain();

// For calls that a graph cannot record.
void forbid_in_capture(const char* what);

}  // namespace simulator

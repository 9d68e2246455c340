// A session's log, in which each message appears once.
#pragma once

#include <mutex>
#include <set>

#include "ort/api.h"
#include "runtime/plan/options.h"

namespace kvfuse::ort {

class Logger {
 public:
  explicit Logger(const OrtLogger* logger) : logger_(logger) {}

  void warn(const std::string& message) { log(ORT_LOGGING_LEVEL_WARNING, message); }

  // `options`, with their messages sent here.
  gpu::ProgramOptions hearing(gpu::ProgramOptions options) {
    options.warn = [this](const std::string& message) { warn(message); };
    options.inform = [this](const std::string& message) { log(ORT_LOGGING_LEVEL_INFO, message); };
    return options;
  }

 private:
  void log(OrtLoggingLevel level, const std::string& message) {
    const std::lock_guard lock(mutex_);
    if (logged_.insert(message).second)
      check(api->Logger_LogMessage(logger_, level, message.c_str(), "kvfuse", 0, "provider"));
  }

  const OrtLogger* logger_;
  std::set<std::string> logged_;
  std::mutex mutex_;
};

}  // namespace kvfuse::ort

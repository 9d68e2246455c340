// Turns the source of some kernels into a shared library for the host.
#pragma once

#include <string>

namespace simulator {

// The library's bytes. A failure throws the compiler's log.
std::string host_library(const std::string& source, const std::string& macros);

}  // namespace simulator

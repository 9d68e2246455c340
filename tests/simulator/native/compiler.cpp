// hipRTC, by way of the host compiler.
#include <cstring>

#include "code_object.h"
#include "host_library.h"

namespace simulator {
namespace {

constexpr int kCompilationError = 6;

bool refuses = false;

struct Program {
  std::string source, log, code;
};

// What follows "gfx" in the target's name.
std::string chip(int count, const char* const* options) {
  for (int i = 0; i < count; ++i) {
    if (const char* target = std::strstr(options[i], "=gfx"))
      return {target + 4, std::strspn(target + 4, "0123456789a")};
  }
  throw std::runtime_error("no option names the target");
}

// As in the real compiler, the target decides the wave size and the macros.
std::string compile(const std::string& source, const std::string& chip) {
  const int wave = chip[0] == '9' ? 64 : 32;
  const std::string macros = " -D__AMDGCN_WAVEFRONT_SIZE=" + std::to_string(wave) + " -D__gfx" +
                             chip + "__ -D__GFX" + chip.substr(0, chip.size() - 2) + "__ ";
  const std::string library = host_library(source, macros);
  CodeHeader header{CodeHeader::kMagic, {}, library.size()};
  chip.copy(header.chip, sizeof header.chip - 1);
  return std::string(reinterpret_cast<const char*>(&header), sizeof header) + library;
}

}  // namespace

EXPORT void simulator_refuse_compiles(int on) { refuses = on; }

EXPORT int hiprtcVersion(int* major, int* minor) {
  *major = 9, *minor = 0;
  return 0;
}

EXPORT int hiprtcCreateProgram(Program** program, const char* source, const char*, int,
                               const char**, const char**) {
  *program = new Program{source, {}, {}};
  return 0;
}

EXPORT int hiprtcCompileProgram(Program* program, int count, const char** options) {
  guarded([] { trace("compile"); });
  try {
    require(!refuses, "error: the simulator was told to refuse");
    program->code = compile(program->source, chip(count, options));
    return 0;
  } catch (const std::exception& error) {
    program->log = error.what();
    return kCompilationError;
  }
}

EXPORT int hiprtcGetProgramLogSize(Program* program, size_t* bytes) {
  *bytes = program->log.size();
  return 0;
}

EXPORT int hiprtcGetProgramLog(Program* program, char* log) {
  program->log.copy(log, program->log.size());
  return 0;
}

EXPORT int hiprtcGetCodeSize(Program* program, size_t* bytes) {
  *bytes = program->code.size();
  return 0;
}

EXPORT int hiprtcGetCode(Program* program, char* code) {
  program->code.copy(code, program->code.size());
  return 0;
}

EXPORT int hiprtcDestroyProgram(Program** program) {
  delete *program;
  *program = nullptr;
  return 0;
}

}  // namespace simulator

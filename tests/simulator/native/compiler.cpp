// hipRTC, by way of the host compiler.
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <sstream>

#include "code_object.h"

namespace simulator {
namespace {

constexpr int kCompilationError = 6;

bool refuses = false;

struct Program {
  std::string source, log, code;
};

std::string read_file(const std::string& path) {
  std::ostringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  return content.str();
}

std::string shell_word(const std::string& word) {
  std::string result = "'";
  for (char c : word) result += c == '\'' ? "'\\''" : std::string(1, c);
  return result + "'";
}

// Each kernel starts a line, and its name follows its launch bounds.
std::string entry_table(const std::string& source) {
  std::istringstream lines(source);
  std::string table;
  for (std::string line; std::getline(lines, line);) {
    if (line.rfind("extern \"C\" __global__", 0) != 0) continue;
    const size_t start = line.find(") ") + 2;
    const std::string name = line.substr(start, line.find('(', start) - start);
    table += "\nSIMULATOR_ENTRY(" + name + ", R\"line(" + line + ")line\")";
  }
  return table;
}

// What follows "gfx" in the target's name.
std::string chip(int count, const char* const* options) {
  for (int i = 0; i < count; ++i) {
    if (const char* target = std::strstr(options[i], "=gfx"))
      return {target + 4, std::strspn(target + 4, "0123456789a")};
  }
  throw std::runtime_error("no option names the target");
}

// As in the real compiler, the target decides the wave size and the macros.
bool compile(Program& program, const std::string& chip) {
  const int wave = chip[0] == '9' ? 64 : 32;
  const std::string macros = " -D__AMDGCN_WAVEFRONT_SIZE=" + std::to_string(wave) + " -D__gfx" +
                             chip + "__ -D__GFX" + chip.substr(0, chip.size() - 2) + "__ ";
  const ScratchFolder folder;
  std::ofstream(folder / "kernels.cpp") << program.source << entry_table(program.source) << '\n';
  const std::string command = SIMULATOR_COMPILE + macros + shell_word(folder / "kernels.cpp") +
                              " -o " + shell_word(folder / "kernels.so") + " 2>" +
                              shell_word(folder / "log");
  const bool compiled = std::system(command.c_str()) == 0;
  program.log = read_file(folder / "log");
  if (!compiled) return false;
  const std::string library = read_file(folder / "kernels.so");
  CodeHeader header{CodeHeader::kMagic, {}, library.size()};
  chip.copy(header.chip, sizeof header.chip - 1);
  program.code = std::string(reinterpret_cast<const char*>(&header), sizeof header) + library;
  return true;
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
    return compile(*program, chip(count, options)) ? 0 : kCompilationError;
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

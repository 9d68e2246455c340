// Models share most of their kernels, and code generation takes nearly all the time. So each kernel
// is compiled once, into a store, and a library is linked from there. Files enter the store by a
// rename, so several processes can fill it.
#include "host_library.h"

#include <cstdlib>
#include <fstream>
#include <map>
#include <random>
#include <set>
#include <sstream>
#include <vector>

#include "code_object.h"

namespace simulator {
namespace {

namespace fs = std::filesystem;

// A source is headers, and then definitions that each start so.
constexpr char kDefinitionStart[] = "namespace kvfuse {\nextern \"C\" __global__";

struct Definition {
  std::string name;
  std::string id;    // the same for equal kernels of any name
  std::string text;  // of the kernel under its id, and of its entry
};

std::string read_file(const std::string& path) {
  std::ostringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  return content.str();
}

std::string shell_word(const std::string& word) {
  std::string result = " '";
  for (char c : word) result += c == '\'' ? "'\\''" : std::string(1, c);
  return result + "'";
}

std::string hash_of(const std::string& text) {
  return std::to_string(std::hash<std::string>()(text));
}

void run_compiler(const std::string& arguments) {
  const ScratchFolder scratch;
  const std::string command = SIMULATOR_COMPILE + arguments + " 2>" + shell_word(scratch / "log");
  if (std::system(command.c_str())) throw std::runtime_error(read_file(scratch / "log"));
}

template <class Write>
void publish(const fs::path& path, Write write) {
  const fs::path staged = path.native() + '.' + std::to_string(std::random_device()());
  write(staged);
  fs::rename(staged, path);
}

// A kernel's name follows its launch bounds.
Definition read_definition(std::string text) {
  const size_t start = text.find(") ") + 2, length = text.find('(', start) - start;
  const std::string name = text.substr(start, length);
  const std::string id = "kernel_" + hash_of(text.erase(start, length));
  text.insert(start, id);
  const size_t line = text.find('\n') + 1;
  const std::string first_line = text.substr(line, text.find('\n', line) - line);
  return {name, id, text + "\nSIMULATOR_ENTRY(" + id + ", R\"line(" + first_line + ")line\")\n"};
}

std::vector<Definition> read_definitions(const std::string& source) {
  std::vector<Definition> definitions;
  for (size_t start = source.find(kDefinitionStart), end; start != source.npos; start = end) {
    end = source.find(kDefinitionStart, start + 1);
    definitions.push_back(read_definition(source.substr(start, end - start)));
  }
  return definitions;
}

// The kernels of one text of the headers, for one chip. A kernel's id links to its object file.
class Store {
 public:
  Store(const std::string& headers, const std::string& macros)
      : folder_(fs::path(SIMULATOR_STORE) / hash_of(macros + headers)), macros_(macros) {
    if (fs::exists(folder_ / "headers.h.gch")) return;
    fs::create_directories(folder_);
    publish(folder_ / "headers.h", [&](const fs::path& path) {
      std::ofstream(path) << "#include \"" SIMULATOR_PRELUDE "\"\n" << headers;
    });
    publish(folder_ / "headers.h.gch", [&](const fs::path& path) {
      run_compiler(macros_ + "-x c++-header" + shell_word(folder_ / "headers.h") + " -o" +
                   shell_word(path));
    });
  }

  // The new ones go into one object file, as they share helpers and a compiler's start.
  void add(const std::vector<Definition>& definitions) const {
    std::map<std::string, std::string> missing;
    std::string source;
    for (const Definition& kernel : definitions) {
      if (!fs::exists(folder_ / kernel.id) && missing.emplace(kernel.id, kernel.text).second)
        source += kernel.text;
    }
    if (missing.empty()) return;
    const ScratchFolder scratch;
    std::ofstream(scratch / "kernels.cpp") << source;
    const std::string object = hash_of(source) + ".o";
    publish(folder_ / object, [&](const fs::path& path) {
      run_compiler(macros_ + "-c -include" + shell_word(folder_ / "headers.h") +
                   shell_word(scratch / "kernels.cpp") + " -o" + shell_word(path));
    });
    for (const auto& [id, text] : missing)
      publish(folder_ / id, [&](const fs::path& path) { fs::create_symlink(object, path); });
  }

  // Only these kernels are kept, with their shared memory, and each gets its name back.
  std::string link(const std::vector<Definition>& definitions) const {
    const ScratchFolder scratch;
    std::set<fs::path> objects;
    std::string names, exports = "simulator_*;";
    for (const Definition& kernel : definitions) {
      objects.insert(fs::canonical(folder_ / kernel.id));
      names += "simulated_" + kernel.name + " = simulated_" + kernel.id + ";\n";
      exports += "simulated_" + kernel.name + ";";
    }
    std::ofstream(scratch / "names.ld")
        << names << "VERSION { { global: " << exports << " local: *; }; }\n";
    std::string arguments = " -shared -Wl,--gc-sections -o" + shell_word(scratch / "kernels.so");
    for (const fs::path& object : objects) arguments += shell_word(object);
    run_compiler(arguments + shell_word(scratch / "names.ld"));
    return read_file(scratch / "kernels.so");
  }

 private:
  fs::path folder_;
  std::string macros_;
};

}  // namespace

std::string host_library(const std::string& source, const std::string& macros) {
  const std::vector<Definition> definitions = read_definitions(source);
  require(!definitions.empty(), "the source defines no kernel");
  const Store store(source.substr(0, source.find(kDefinitionStart)), macros);
  store.add(definitions);
  return store.link(definitions);
}

}  // namespace simulator

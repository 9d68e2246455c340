// Loads code objects and launches their kernels.
#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <list>
#include <numeric>
#include <sstream>
#include <vector>

#include "api.h"
#include "code_object.h"
#include "device.h"
#include "fibres.h"
#include "stream.h"

namespace simulator {
namespace {

constexpr unsigned kMostBlocksAcross = 0x7fffffff, kMostBlocksDown = 65535;
constexpr unsigned kMostSharedBytes = 64 << 10;

// A planted fault: kernels of this function see another byte at one place of their argument.
struct Misreading {
  std::string function;
  size_t place = 0;
  int byte = 0;
};
Misreading& misreading = immortal<Misreading>();

struct Module;

struct Function {
  std::string name;
  const Entry* entry;
  const Module* module;
};

struct Module {
  void* library;
  std::string path;
  const Device* device;
  std::list<Function> functions;
};

struct SharedMemory {
  const Module& module;
  void* data;
  size_t bytes;
};

// The prelude makes every __shared__ variable thread-local.
SharedMemory attach(const Module& module) {
  reinterpret_cast<void (*)(Machine*)>(dlsym(module.library, "simulator_attach"))(&machine);
  SharedMemory shared{module, nullptr, 0};
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* state) {
        auto& found = *static_cast<SharedMemory*>(state);
        if (found.module.path != info->dlpi_name) return 0;
        found.data = info->dlpi_tls_data;
        for (int i = 0; i < info->dlpi_phnum; ++i) {
          if (info->dlpi_phdr[i].p_type == PT_TLS) found.bytes = info->dlpi_phdr[i].p_memsz;
        }
        return 1;
      },
      &shared);
  require(shared.data, "the module's shared memory was not found");
  return shared;
}

// What a launch asks for beyond the kernel's own variables, and then a guard zone.
class DynamicShared {
 public:
  DynamicShared(const Module& module, size_t bytes)
      : give_(reinterpret_cast<void (*)(void*)>(dlsym(module.library, "simulator_give_shared"))),
        bytes_(bytes),
        memory_(bytes ? bytes + kMostSharedBytes : 0, kGuard) {}

  void start_block() {
    std::fill_n(memory_.begin(), bytes_, 0xFF);
    give_(memory_.data());
  }

  void check_guard() const {
    require(std::all_of(memory_.begin() + bytes_, memory_.end(),
                        [](int byte) { return byte == kGuard; }),
            "a write past the launch's shared memory");
  }

 private:
  static constexpr unsigned char kGuard = 0xFE;

  void (*give_)(void*);
  size_t bytes_;
  std::vector<unsigned char> memory_;
};

void run_grid(const Function& function, Dim blocks, Dim threads, size_t dynamic_bytes,
              const void* argument) {
  const SharedMemory shared = attach(*function.module);
  DynamicShared dynamic(*function.module, dynamic_bytes);
  machine.blocks = blocks, machine.threads = threads;
  std::vector<size_t> order(size_t(blocks.x) * blocks.y);
  // Seeded by the launch alone, so that a failure does not depend on the tests before it.
  Random random(std::hash<std::string>()(function.name) + order.size());
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  for (const size_t block : order) {
    machine.block = {unsigned(block % blocks.x), unsigned(block / blocks.x), 0};
    std::memset(shared.data, 0xFF, shared.bytes);
    dynamic.start_block();
    run_block(*function.entry, argument, function.module->device->wave_size, random);
  }
  dynamic.check_guard();
}

unsigned most_threads(const Function& function) {
  unsigned bound = kMostThreads;
  std::sscanf(function.entry->source_line, "%*[^(](%u", &bound);  // the launch bounds come first
  return std::min(bound, kMostThreads);
}

}  // namespace

EXPORT void simulator_misread_argument(const char* fault) {
  misreading = {};
  if (fault)
    std::istringstream(fault) >> misreading.function >> misreading.place >> misreading.byte;
}

EXPORT int hipModuleLoadData(Module** module, const char* code) {
  return guarded([&] {
    CodeHeader header;
    std::memcpy(&header, code, sizeof header);
    require(header.magic == CodeHeader::kMagic, "not a code object");
    require(std::strstr(current_device().architecture, header.chip),
            "a code object for another device");
    const ScratchFolder folder;
    const std::string path = folder / "kernels.so";
    std::ofstream(path, std::ios::binary).write(code + sizeof header, header.library_bytes);
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!library) throw std::runtime_error(dlerror());
    *module = new Module{library, path, &current_device(), {}};
    ++usage.modules;
  });
}

EXPORT int hipModuleGetFunction(Function** function, Module* module, const char* name) {
  return guarded([&] {
    const void* entry = dlsym(module->library, (std::string("simulated_") + name).c_str());
    if (!entry) throw std::runtime_error(std::string("no kernel is named ") + name);
    module->functions.push_back({name, static_cast<const Entry*>(entry), module});
    *function = &module->functions.back();
  });
}

EXPORT int hipModuleUnload(Module* module) {
  return guarded([&] {
    drain();
    dlclose(module->library);
    delete module;
    --usage.modules;
  });
}

EXPORT int hipModuleLaunchKernel(Function* function, unsigned blocks_x, unsigned blocks_y,
                                 unsigned blocks_z, unsigned threads_x, unsigned threads_y,
                                 unsigned threads_z, unsigned dynamic_shared_bytes, Stream* stream,
                                 void** arguments, void** extra) {
  return guarded([&] {
    require(function->module->device == &current_device(), "a launch on the wrong device");
    require(blocks_x && blocks_x <= kMostBlocksAcross && blocks_y && blocks_y <= kMostBlocksDown,
            "a grid that is empty or too large");
    require(threads_x && threads_x % current_device().wave_size == 0 && blocks_z == 1 &&
                threads_y == 1 && threads_z == 1 && arguments && !extra,
            "a kind of launch that is not simulated");
    require(threads_x <= most_threads(*function), "more threads than the launch bounds allow");
    require(dynamic_shared_bytes <= kMostSharedBytes, "more shared memory than a block can have");
    const char* given = static_cast<const char*>(arguments[0]);
    std::vector<char> argument(given, given + function->entry->argument_size);
    if (function_of(function->name) == misreading.function)
      argument.at(misreading.place) = char(misreading.byte);
    const auto run = [=] {
      run_grid(*function, {blocks_x, blocks_y, 1}, {threads_x, 1, 1}, dynamic_shared_bytes,
               argument.data());
    };
    submit(stream, {function->name, run});
  });
}

}  // namespace simulator

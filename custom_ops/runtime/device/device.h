// One GPU. All work goes on the default stream, in order with other libraries' default streams.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "runtime/device/backend.h"
#include "runtime/device/compiler.h"

namespace kvfuse::gpu {

class Blas;

// Device memory, mapped host memory, a module or a graph.
using Owned = std::unique_ptr<void, std::function<void(void*)>>;

class Device {
 public:
  Device(std::shared_ptr<Backend> backend, std::shared_ptr<Compiler> compiler,
         Properties properties);

  const Properties& properties() const { return properties_; }
  const Compiler& compiler() const { return *compiler_; }

  // Makes the device current, and keeps other threads off it. Everything below needs this.
  std::unique_lock<std::mutex> enter();

  Owned allocate(size_t bytes);
  Owned allocate_mapped(size_t bytes);
  void upload(void* to, const void* from, size_t bytes);
  void download(void* to, const void* from, size_t bytes);
  void copy(void* to, const void* from, size_t bytes);
  void clear(void* memory, size_t bytes);
  void synchronise();

  // For ORT's tensors. Small blocks are kept for reuse, as each step allocates its inputs anew.
  void* acquire(size_t bytes);
  void release(void* memory);

  Owned load_module(const std::string& binary);
  Handle find_kernel(const Owned& module, const std::string& name);
  void launch(Handle kernel, Grid grid, void* argument);

  // Records the launches that `work` makes, without running them.
  Owned capture(const std::function<void()>& work);
  void replay(const Owned& graph);
  Handle stream() const { return is_capturing_ ? capture_stream_ : nullptr; }

  // Null if the vendor's BLAS is not installed; `blas_problem` then says why.
  Blas* blas();
  const std::string& blas_problem() const { return blas_problem_; }

 private:
  Owned own(void* handle, const Backend::Function<void*>& destroy) const;

  std::shared_ptr<Backend> backend_;
  std::shared_ptr<Compiler> compiler_;
  Properties properties_;
  std::mutex mutex_;
  Handle capture_stream_ = nullptr;
  bool is_capturing_ = false;
  std::unordered_map<void*, size_t> lent_sizes_;
  std::multimap<size_t, void*> spare_;
  size_t spare_bytes_ = 0;
  std::shared_ptr<Blas> blas_;
  std::string blas_problem_;
};

struct Inventory {
  std::vector<Device*> devices;  // the usable ones
  std::string missing;           // if there are none, what to install
  bool has_gpu = false;
  std::vector<std::pair<std::string, std::string>> libraries;  // the kind and file of each found

  Device* find(Vendor vendor, int ordinal) const;  // null if it is not among the usable ones
};

// Looks once. The devices live as long as the process, because ORT may free tensors at exit.
const Inventory& inventory();

}  // namespace kvfuse::gpu

// One GPU: its memory, modules and graphs. Work goes on a Stream.
#pragma once

#include <map>
#include <mutex>
#include <unordered_map>

#include "runtime/device/compiler.h"
#include "runtime/device/stream.h"

namespace kvfuse::gpu {

class Blas;

class Device {
 public:
  Device(std::shared_ptr<Backend> backend, std::shared_ptr<Compiler> compiler,
         Properties properties);

  const Properties& properties() const { return properties_; }
  const Backend& backend() const { return *backend_; }
  const Compiler& compiler() const { return *compiler_; }
  // Ours, for all copies and steps. It exists once the device has been entered.
  Stream stream() const { return stream(stream_); }
  // A host's.
  Stream stream(Handle handle) const { return {*backend_, properties_.ordinal, handle}; }

  // Makes the device current, and keeps other threads off it. Everything below needs this.
  std::unique_lock<std::mutex> enter();

  Owned allocate(size_t bytes);
  Owned allocate_mapped(size_t bytes);
  // On our stream. It has read `from` when this returns.
  void upload(void* to, const void* from, size_t bytes);
  // Of memory that no other stream is still writing.
  void download(void* to, const void* from, size_t bytes);

  // For ORT's tensors. Small blocks are kept for reuse, as each step allocates its inputs anew.
  void* acquire(size_t bytes);
  void release(void* memory);

  Owned load_module(const std::string& binary);
  Handle find_kernel(const Owned& module, const std::string& name, int shared_bytes = 0,
                     int shared_percent = 0);

  // Records the launches that `work` makes on the stream that it is given, without running them.
  Owned capture(const std::function<void(const Stream&)>& work);

  // A BLAS's calls share scratch memory, so only those on our stream share one; for a host's stream
  // the caller gets a new one. Throws if the vendor's cannot serve this GPU.
  std::shared_ptr<Blas> blas(const Stream& stream);

 private:
  Owned own(void* handle, const Backend::Function<void*>& destroy) const;

  std::shared_ptr<Backend> backend_;
  std::shared_ptr<Compiler> compiler_;
  Properties properties_;
  std::mutex mutex_;
  Handle stream_ = nullptr, capture_stream_ = nullptr;
  std::vector<char> unread_;  // copies of small uploads, which the stream may read late
  std::unordered_map<void*, size_t> lent_sizes_;
  std::multimap<size_t, void*> spare_;
  size_t spare_bytes_ = 0;
  std::shared_ptr<Blas> blas_;  // of our stream
};

}  // namespace kvfuse::gpu

// A queue of work on a GPU. Whoever made its handle destroys it. Every call needs the device
// entered.
#pragma once

#include "runtime/device/backend.h"

namespace kvfuse::gpu {

// The null handle is the default stream, which is in order with other libraries' default streams.
constexpr Handle kDefaultStream = nullptr;

class Stream {
 public:
  Stream(Backend& backend, int ordinal, Handle handle)
      : backend_(&backend), ordinal_(ordinal), handle_(handle) {}

  Handle handle() const { return handle_; }

  // The default stream has read `from` when this returns. Another may read it until it is waited
  // for.
  void upload(void* to, const void* from, size_t bytes) const;
  // Returns when `to` is filled.
  void download(void* to, const void* from, size_t bytes) const;
  void copy(void* to, const void* from, size_t bytes) const;
  void clear(void* memory, size_t bytes) const;

  void launch(Handle kernel, Grid grid, BlockSize block, void* argument) const;
  void replay(const Owned& graph) const;
  void synchronise() const;

 private:
  template <class Blocking, class Queued, class From>
  void transfer(const Blocking& blocking, const Queued& queued, void* to, From from,
                size_t bytes) const;

  Backend* backend_;
  int ordinal_;
  Handle handle_;
};

}  // namespace kvfuse::gpu

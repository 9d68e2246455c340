// A queue of work on a GPU. Whoever made its handle destroys it. Every call needs the device
// entered.
#pragma once

#include "runtime/device/backend.h"

namespace kvfuse::gpu {

class Stream {
 public:
  Stream(Backend& backend, int ordinal, Handle handle)
      : backend_(&backend), ordinal_(ordinal), handle_(handle) {}

  Handle handle() const { return handle_; }

  // It may read `from` until it is waited for.
  void upload(void* to, const void* from, size_t bytes) const;
  // Returns when `to` is filled.
  void download(void* to, const void* from, size_t bytes) const;
  void copy(void* to, const void* from, size_t bytes) const;
  void clear(void* memory, size_t bytes, unsigned char value = 0) const;

  void launch(Handle kernel, Grid grid, BlockSize block, void* argument) const;
  void replay(const Owned& graph) const;
  void synchronise() const;
  bool is_capturing() const { return backend_->is_capturing(handle_); }

 private:
  Backend* backend_;
  int ordinal_;
  Handle handle_;
};

}  // namespace kvfuse::gpu

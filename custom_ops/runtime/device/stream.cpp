#include "runtime/device/stream.h"

namespace kvfuse::gpu {

template <class Blocking, class Queued, class From>
void Stream::transfer(const Blocking& blocking, const Queued& queued, void* to, From from,
                      size_t bytes) const {
  if (!bytes) return;
  if (handle_ == kDefaultStream) return backend_->call(blocking, to, from, bytes);
  backend_->call(queued, to, from, bytes, handle_);
}

void Stream::upload(void* to, const void* from, size_t bytes) const {
  transfer(backend_->upload, backend_->queue_upload, to, from, bytes);
}

void Stream::download(void* to, const void* from, size_t bytes) const {
  transfer(backend_->download, backend_->queue_download, to, from, bytes);
  if (handle_ != kDefaultStream) synchronise();
}

void Stream::copy(void* to, const void* from, size_t bytes) const {
  transfer(backend_->copy, backend_->queue_copy, to, from, bytes);
}

void Stream::clear(void* memory, size_t bytes) const {
  transfer(backend_->fill, backend_->queue_fill, memory, '\0', bytes);
}

void Stream::launch(Handle kernel, Grid grid, BlockSize block, void* argument) const {
  if (grid.x > 0) backend_->launch(ordinal_, kernel, grid, block, handle_, &argument);
}

void Stream::replay(const Owned& graph) const {
  backend_->call(backend_->replay, graph.get(), handle_);
}

void Stream::synchronise() const { backend_->call(backend_->synchronise, handle_); }

}  // namespace kvfuse::gpu

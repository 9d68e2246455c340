#include "runtime/device/stream.h"

namespace kvfuse::gpu {

void Stream::upload(void* to, const void* from, size_t bytes) const {
  if (bytes) backend_->call(backend_->upload, to, from, bytes, handle_);
}

void Stream::download(void* to, const void* from, size_t bytes) const {
  if (bytes) backend_->call(backend_->download, to, from, bytes, handle_);
  synchronise();
}

void Stream::copy(void* to, const void* from, size_t bytes) const {
  if (bytes) backend_->call(backend_->copy, to, from, bytes, handle_);
}

void Stream::clear(void* memory, size_t bytes, unsigned char value) const {
  if (bytes) backend_->call(backend_->fill, memory, value, bytes, handle_);
}

void Stream::launch(Handle kernel, Grid grid, BlockSize block, void* argument) const {
  if (grid.x > 0) backend_->launch(ordinal_, kernel, grid, block, handle_, &argument);
}

void Stream::replay(const Owned& graph) const {
  backend_->call(backend_->replay, graph.get(), handle_);
}

void Stream::synchronise() const { backend_->call(backend_->synchronise, handle_); }

}  // namespace kvfuse::gpu

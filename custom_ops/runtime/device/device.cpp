#include "runtime/device/device.h"

#include <utility>

#include "runtime/device/blas.h"

namespace kvfuse::gpu {
namespace {

constexpr size_t kSmallestBlock = 256, kLargestPooledBlock = size_t{32} << 20;
constexpr size_t kMostSpareBytes = size_t{128} << 20;
constexpr unsigned kPortableMapped = 3, kHipCoherent = 0x40000000;
// An ordinary stream keeps its order with the null stream, where other libraries make our inputs.
constexpr unsigned kOrdinaryStream = 0, kNonBlockingStream = 1;
constexpr size_t kMostUnreadBytes = size_t{1} << 20;
constexpr int kRelaxedCapture = 2;

}  // namespace

Device::Device(std::shared_ptr<Backend> backend, std::shared_ptr<Compiler> compiler,
               Properties properties)
    : backend_(std::move(backend)),
      compiler_(std::move(compiler)),
      properties_(std::move(properties)) {
  properties_.multiplies_asynchronously =
      compiler_->has_asynchronous_products(properties_.architecture);
}

std::unique_lock<std::mutex> Device::enter() {
  std::unique_lock lock(mutex_);
  backend_->make_current(properties_.ordinal);
  if (!stream_) backend_->call(backend_->create_stream, &stream_, kOrdinaryStream);
  return lock;
}

Owned Device::own(void* handle, const Backend::Function<void*>& destroy) const {
  return {handle, [&destroy](void* owned) { destroy(owned); }};
}

Owned Device::allocate(size_t bytes) {
  void* memory = nullptr;
  try {
    backend_->call(backend_->allocate, &memory, std::max<size_t>(bytes, 1));
  } catch (const Error& error) {
    if (spare_.empty())
      throw Error(
          text("cannot allocate ", bytes, " bytes on ", properties_.name, ": ", error.what()));
    for (const auto& [size, block] : std::exchange(spare_, {})) backend_->free(block);
    spare_bytes_ = 0;
    return allocate(bytes);
  }
  return own(memory, backend_->free);
}

Owned Device::allocate_mapped(size_t bytes) {
  void* memory = nullptr;
  const unsigned flags = kPortableMapped | (properties_.vendor == Vendor::kAmd ? kHipCoherent : 0);
  backend_->call(backend_->allocate_host, &memory, bytes, flags);
  return own(memory, backend_->free_host);
}

// A step's inputs are small, and a copy of them on the host costs far less than a wait.
void Device::upload(void* to, const void* from, size_t bytes) {
  unread_.reserve(kMostUnreadBytes);
  if (unread_.size() + bytes > kMostUnreadBytes) {
    stream().upload(to, from, bytes);
    stream().synchronise();
    return unread_.clear();
  }
  const char* first = static_cast<const char*>(from);
  unread_.insert(unread_.end(), first, first + bytes);
  stream().upload(to, unread_.data() + unread_.size() - bytes, bytes);
}

void Device::download(void* to, const void* from, size_t bytes) {
  stream().download(to, from, bytes);
  unread_.clear();
}

void* Device::acquire(size_t bytes) {
  if (bytes > kLargestPooledBlock) return allocate(bytes).release();
  size_t size = kSmallestBlock;
  while (size < bytes) size *= 2;
  void* memory = nullptr;
  // The block released last, so that a repeated step sees the same addresses and is replayed.
  if (auto next = spare_.upper_bound(size); next != spare_.begin() && (--next)->first == size) {
    memory = next->second;
    spare_.erase(next);
    spare_bytes_ -= size;
  } else {
    memory = allocate(size).release();
  }
  lent_sizes_[memory] = size;
  return memory;
}

void Device::release(void* memory) {
  const auto lent = lent_sizes_.extract(memory);
  if (lent && spare_bytes_ + lent.mapped() <= kMostSpareBytes) {
    spare_.emplace(lent.mapped(), memory);
    spare_bytes_ += lent.mapped();
  } else {
    backend_->free(memory);
  }
}

Owned Device::load_module(const std::string& binary) {
  Handle module = nullptr;
  backend_->call(backend_->load_module, &module, binary.data());
  return own(module, backend_->unload_module);
}

Handle Device::find_kernel(const Owned& module, const std::string& name, int shared_bytes,
                           int shared_percent) {
  Handle kernel = nullptr;
  backend_->call(backend_->find_kernel, &kernel, module.get(), name.c_str());
  if (shared_bytes) backend_->allow_shared_bytes(kernel, shared_bytes);
  if (shared_percent) backend_->prefer_shared_percent(kernel, shared_percent);
  return kernel;
}

Owned Device::capture(const std::function<void(const Stream&)>& work) {
  if (!capture_stream_)
    backend_->call(backend_->create_stream, &capture_stream_, kNonBlockingStream);
  backend_->call(backend_->begin_capture, capture_stream_, kRelaxedCapture);
  std::exception_ptr failure;
  try {
    work(stream(capture_stream_));
  } catch (...) {
    failure = std::current_exception();  // the stream must leave capture in any case
  }
  Handle graph = nullptr, instance = nullptr;
  backend_->call(backend_->end_capture, capture_stream_, &graph);
  const Owned recorded = own(graph, backend_->destroy_graph);
  if (failure) std::rethrow_exception(failure);
  backend_->call(backend_->instantiate, &instance, graph, 0ull);
  return own(instance, backend_->destroy_instance);
}

std::shared_ptr<Blas> Device::blas(const Stream& stream) {
  if (stream.handle() != stream_) return std::make_shared<Blas>(*this);
  if (!blas_) blas_ = std::make_shared<Blas>(*this);
  return blas_;
}

}  // namespace kvfuse::gpu

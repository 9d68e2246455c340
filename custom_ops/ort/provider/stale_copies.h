// ORT copies a host input to the GPU once, when it is bound. If a run then writes an output over
// that host buffer, as when one is bound as both past and present, the next run would read the old
// copy. These functions notice that.
#pragma once

#include "shared/tensor.h"

namespace kvfuse::ort::stale_copies {

// Whether this thread is inside a session's run.
void set_running(bool is_running);

void note_upload(const void* host, const Tensor& copy);
void note_download(const Tensor& host);
void forget(const void* device_memory);

bool holds(const void* device_memory);

}  // namespace kvfuse::ort::stale_copies

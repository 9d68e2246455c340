// ORT copies a host input to the GPU once, when it is bound. With one host buffer as both past and
// present, every later run reads that first copy. A kernel sees no binding, only the sign of this:
// a past with room to spare has not changed, though the step comes after the one before.
#pragma once

#include "runtime/plan/builder.h"

namespace kvfuse::ort {

class StalePast {
 public:
  // It follows the first cache that comes from the host and returns to it: one head, or all pages.
  explicit StalePast(const gpu::Builder& plan);

  // After a step, outside the device. It costs nothing in place, or with an exact-length past.
  void check(gpu::Device& device);

 private:
  void check_room() const;

  const gpu::Operand *query_ = nullptr, *past_ = nullptr, *present_ = nullptr;
  bool is_paged_ = false;
  // Of the step before.
  Shape shape_;
  std::vector<char> given_, returned_;
  int64_t first_written_ = 0;
};

}  // namespace kvfuse::ort

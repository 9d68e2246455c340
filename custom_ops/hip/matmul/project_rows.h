// Projections of a few rows without matrix units, reading the weights once.
#pragma once

#include "hip/matmul/project_small.h"
#include "hip/matmul/project_streamed.h"

namespace kvfuse {

// Only a norm that is a gain and a divisor can be applied without the input.
template <class Form, class Shape>
KVFUSE_DEVICE void project_rows(const ProjectParams& p) {
  if constexpr (Shape::kIsSmall && (Form::kDividesLast || !Form::Norm::kExists)) {
    project_small<Form, Shape>(p);
  } else {
    project_streamed<Form, Shape>(p);
  }
}

}  // namespace kvfuse

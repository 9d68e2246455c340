// Route. The shapes have been checked.
#pragma once

#include "cpu/dense/ops.h"
#include "shared/expert_contracts.h"

namespace kvfuse::cpu {

void route(const RouteSettings& settings, const Inputs& inputs, const Tensor& experts,
           const Tensor& shares, const DenseLoops& loops, const ParallelFor& parallel_for);

}  // namespace kvfuse::cpu

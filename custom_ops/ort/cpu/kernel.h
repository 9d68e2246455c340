// What stands between ORT and an op's CPU kernel. generated/cpu_ops.h lists the ops.
#pragma once

#include <memory>

#include "cpu/kernels.h"

struct OrtKernelContext;

namespace kvfuse::ort {

// One run of a node. Its inputs fit the op's signature.
class Context {
 public:
  Context(OrtKernelContext* context, const Signature& signature);

  Tensor output(size_t index, DType type, const Shape& shape) const;
  cpu::ParallelFor pool() const;

  std::vector<Tensor> inputs;

 private:
  OrtKernelContext* context_;
};

struct Kernel {
  virtual ~Kernel() = default;
  virtual void compute(const Context& context) const = 0;
};

// The attributes are within their limits.
using MakeKernel = std::unique_ptr<Kernel>(const Attributes&, cpu::IsaLevel);

struct CpuOp {
  const Signature* signature;
  MakeKernel* make;
};

}  // namespace kvfuse::ort

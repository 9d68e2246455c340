// A claimed subgraph, compiled: it runs a step, and replays one that it has seen before.
#pragma once

#include <list>

#include "runtime/plan/monokernel.h"

namespace kvfuse::gpu {

struct ProgramOptions {
  bool use_blas = true;
  MonokernelUse monokernel = MonokernelUse::kAuto;
  Warn warn, inform;
};

class Program {
 public:
  // Allocates an output, or throws OutputRefused if the caller bound it with another shape.
  using Allocate = std::function<void*(size_t index, const Shape& shape)>;

  // Compiles every kernel that any step can need, and uploads the constants.
  Program(Device& device, Subgraph graph, ProgramOptions options);
  ~Program();

  // Returns when the step has ended. Tensors are on the device, in the subgraph's order.
  void run(const std::vector<Tensor>& inputs, const Allocate& allocate);

 private:
  struct State;

  Device& device_;
  std::mutex running_;
  std::unique_ptr<State> state_;
};

}  // namespace kvfuse::gpu

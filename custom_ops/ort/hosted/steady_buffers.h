// A captured step holds its tensors' addresses, and those in a host's arena move from run to run.
// So small tensors pass through buffers that stay. Every call must be made outside the device.
#pragma once

#include "runtime/plan/builder.h"

namespace kvfuse::ort {

class SteadyBuffers {
 public:
  SteadyBuffers(gpu::Device& device, const gpu::Builder& plan);
  ~SteadyBuffers();

  // The inputs for the step to read. One is copied only once it has been seen to move.
  std::vector<Tensor> take_inputs(std::vector<Tensor> given);
  // Where the step is to write an output.
  void* place_output(size_t index, const Tensor& given);
  // Enqueues the copies to the host's outputs.
  void deliver();

 private:
  struct Port {
    explicit Port(bool is_allowed) : may_pass(is_allowed) {}

    bool may_pass, passes = false;
    Tensor given;  // the host's, of the latest step
    gpu::Owned buffer;
    int64_t bytes = 0;
  };

  void* buffer_of(Port& port);

  gpu::Device& device_;
  std::vector<Port> inputs_, outputs_;
};

}  // namespace kvfuse::ort

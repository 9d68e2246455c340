// A Program node's kernel, inside a GPU provider of ORT's own.
#pragma once

#include "ort/hosted/stale_past.h"
#include "ort/hosted/steady_buffers.h"
#include "ort/logger.h"
#include "runtime/plan/program.h"

namespace kvfuse::ort {

struct Host {
  const char* provider;
  gpu::Vendor vendor;
  const char* capture_option;
};

class HostedKernel {
 public:
  HostedKernel(const Host& host, const OrtKernelInfo* info, const gpu::ProgramOptions& options);

  void compute(OrtKernelContext* context);

 private:
  gpu::Subgraph subgraph_of(const OrtKernelInfo* info);
  std::vector<Tensor> inputs_of(const OrtKernelContext* context) const;
  void await_host(OrtKernelContext* context, const std::vector<Tensor>& inputs);
  void spoil_outputs(OrtKernelContext* context, const std::vector<Tensor>& inputs,
                     const gpu::Stream& capturing);

  const Host& host_;
  gpu::Device& device_;
  Logger logger_;
  std::vector<size_t> varying_;  // the node's inputs that are not constants
  gpu::Program program_;
  SteadyBuffers steady_;
  StalePast stale_past_;
  std::mutex one_at_a_time_;
};

}  // namespace kvfuse::ort

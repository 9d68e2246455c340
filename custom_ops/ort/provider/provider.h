// The execution provider of one session: it claims nodes, and compiles each claim to a Program.
#pragma once

#include "ort/logger.h"
#include "ort/provider/memory.h"
#include "runtime/plan/program.h"

namespace kvfuse::ort {

class Provider : public OrtEp {
 public:
  Provider(gpu::Device& device, const OrtSessionOptions* options, const OrtLogger* logger);

 private:
  void claim(const OrtGraph* graph, OrtEpGraphSupportInfo* support);
  bool can_run(const OrtNode* node);
  OrtNodeComputeInfo* compile(const OrtGraph* graph, const OrtNode* fused_node);

  gpu::Device& device_;
  Logger logger_;
  gpu::ProgramOptions options_;
  KernelRegistry copy_kernels_ = make_copy_kernels();
  std::string left_on_cpu_;  // by the latest claim; ORT asks again as it inlines functions
};

}  // namespace kvfuse::ort

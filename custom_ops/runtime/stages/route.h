// A Route node, for its own stage or for the ProjectExperts that it is folded into.
#pragma once

#include "generated/gpu_ops.h"
#include "hip/experts/params.h"
#include "shared/expert_contracts.h"

namespace kvfuse::gpu {

// A token's experts, if a Route or the model's shapes tell.
int likely_k(const Builder& builder, ValueId experts);

class Router {
 public:
  Router(Builder& builder, const Node& node);

  // The kernels' Router.
  const std::string& form() const { return form_; }
  int expert_count() const { return settings_.experts + settings_.shared; }

  void infer();
  RouteParams params(const Step& step) const;
  void launch(const Step& step) const;

 private:
  RouteSettings settings_;
  const Operand &logits_, &bias_, &expert_scales_, &token_ids_, &table_;
  Operand &experts_, &shares_;
  std::string form_;
  int wave_size_;
  const Kernel* kernel_;
};

}  // namespace kvfuse::gpu

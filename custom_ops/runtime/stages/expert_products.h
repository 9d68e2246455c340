// The product of each choice's input and its expert's weights: choice by choice for a few tokens,
// and for more in groups, so that an expert's weights are read once for many.
#pragma once

#include "runtime/stages/route.h"
#include "runtime/stages/staged_shape.h"
#include "runtime/stages/token_kernels.h"

namespace kvfuse::gpu {

class ExpertProducts {
 public:
  // The kernels' names for what they read and make.
  struct Forms {
    DType input, bias;
    std::string norm, epilogue;
  };

  ExpertProducts(Builder& builder, const Weights& weights, const Operand& experts, Forms forms);

  // Without this, a few tokens are grouped too. `router` may be null.
  void add_choice_kernel(Builder& builder, const Router* router, int likely_k);

  Choices choices(const Step& step) const;
  int64_t count() const { return experts_.shape.elements(); }
  int64_t tokens() const { return count() / experts_.shape.last(); }
  // Then few choices share an expert, and sorting them would cost more than it saves.
  bool are_few() const;
  // Whether `launch` also does the router's work.
  bool routes() const { return routes_ && !is_grouped(); }
  int64_t scratch_bytes() const;

  // `params` has the input, the bias and the sinks.
  void launch(const Step& step, ExpertParams params) const;

 private:
  // Offsets into the scratch, after the inputs.
  struct Scratch {
    int64_t places, sorted, groups, end;
  };

  std::string form(bool of_group) const;
  bool is_grouped() const { return by_choice_.empty() || !are_few(); }
  const StagedKernel& staged() const;
  int group_rows() const;
  int64_t most_groups() const;
  Scratch scratch() const;
  void launch_groups(const Step& step, ExpertParams params) const;

  const Weights& weights_;
  const Operand& experts_;
  Forms forms_;
  Tuning tuning_;
  int64_t grouping_cost_bytes_;
  bool on_matrix_units_, routes_ = false;
  const Kernel *group_, *arrange_;
  TokenKernels by_choice_;
  RowKernel by_group_{};  // in float32
  std::vector<StagedKernel> staged_;
};

}  // namespace kvfuse::gpu

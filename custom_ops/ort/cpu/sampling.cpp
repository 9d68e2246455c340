// MarkovSample.
#include "cpu/sparse.h"
#include "generated/cpu_ops.h"

namespace kvfuse::ort {
namespace {

struct MarkovKernel : Kernel {
  MarkovKernel(const Attributes& attributes, cpu::IsaLevel level)
      : settings(attributes), isa(cpu::select_isa(level, cpu::kMostLanes)) {}

  void compute(const Context& context) const override {
    settings.check(context.inputs);
    const Tensor& base = context.inputs[MarkovSettings::kBase];
    cpu::markov_sample(
        settings, context.inputs,
        context.output(0, DType::kInt64, {base.shape[0], settings.steps}).as<int64_t>(),
        context.output(1, base.type, base.shape), isa, context.pool());
  }

  MarkovSettings settings;
  const cpu::Isa& isa;
};

}  // namespace

std::unique_ptr<Kernel> make_markov_sample(const Node& attributes, cpu::IsaLevel level) {
  return std::make_unique<MarkovKernel>(attributes, level);
}

}  // namespace kvfuse::ort

#include "runtime/stages/shared_experts.h"

#include "generated/gpu_ops.h"

namespace kvfuse::gpu {
namespace {

int64_t shared_experts_of(const Builder& builder, const Node& product) {
  const bool mixes = product.op == "MixExperts";
  if (!mixes && product.op != "ProjectExperts") return 0;
  const ValueId experts = mixes ? product.input(ops::MixExperts::kExperts)
                                : product.input(ops::ProjectExperts::kExperts);
  const Node* route = builder.route_of(experts);
  return route ? route->integer("shared") : 0;
}

}  // namespace

SharedExperts::SharedExperts(Builder& builder, const Node& attention) {
  using In = ops::ProjectExperts;  // MixExperts' weights lie in the same places
  int64_t room = tuning_of(builder.properties()).shared_expert_prefetch_bytes;
  const Node* const last = &builder.graph().nodes.back();
  for (const Node* node = &attention + 1; node <= last && node->op != attention.op; ++node) {
    const int64_t shared = shared_experts_of(builder, *node);
    for (const int input : {In::kWeight, In::kScales, In::kZeroPoints}) {
      // The node's own stage has not checked it yet.
      const Operand& array = builder.shape_of(node->input(input));
      if (!shared || !builder.value(node->input(input)).is_constant || !array.shape.rank() ||
          array.shape[0] < shared)
        continue;
      const int64_t bytes = array.bytes() / array.shape[0] * shared;
      if (bytes > room || (array.bytes() - bytes) % kAlignment) continue;
      room -= bytes;
      tails_.push_back({&array, bytes});
    }
  }
}

}  // namespace kvfuse::gpu

// The stage of each op.
#pragma once

#include "runtime/plan/builder.h"

namespace kvfuse::gpu {

constexpr int kProjectBias = 4, kProjectNormWeight = 5;  // among the inputs

// A node, with the nodes after it that run in its kernel.
struct Fusion {
  const Node* producer;
  std::vector<const Node*> tails;  // for each output, the Pointwise that alone reads it, or null
  const Node* append;              // that reads all the results, or null

  bool is_gate() const;  // both of two outputs go into one tail
  ValueId result(size_t part) const;
};

// The stages, one source file for each family. They throw for a node that they cannot run.
std::unique_ptr<Stage> make_locate(Builder& builder, const Node& node);
std::unique_ptr<Stage> make_rotary(Builder& builder, const Node& node);
std::unique_ptr<Stage> make_append(Builder& builder, const Node& node);
std::unique_ptr<Stage> make_attention(Builder& builder, const Node& node);
std::unique_ptr<Stage> make_slot_attention(Builder& builder, const Node& node);
std::unique_ptr<Stage> make_pointwise(Builder& builder, const Node& node);
std::unique_ptr<Stage> make_last_token(Builder& builder, const Node& node);
std::unique_ptr<Stage> make_sample(Builder& builder, const Node& node);
std::unique_ptr<Stage> make_select(Builder& builder, const Node& node);
std::unique_ptr<Stage> make_pack_slots(Builder& builder, const Node& node);
std::unique_ptr<Stage> make_window_slots(Builder& builder, const Node& node);
std::unique_ptr<Stage> make_indexer(Builder& builder, const Node& node);
std::unique_ptr<Stage> make_markov(Builder& builder, const Node& node);
std::unique_ptr<Stage> make_embed(Builder& builder, const Fusion& fusion);
std::unique_ptr<Stage> make_norm(Builder& builder, const Fusion& fusion);
std::unique_ptr<Stage> make_project(Builder& builder, const Fusion& fusion);

}  // namespace kvfuse::gpu

// What the stages that choose tokens share.
#pragma once

#include "runtime/device/tuning.h"
#include "runtime/stages/stages.h"
#include "shared/sparse_contracts.h"

namespace kvfuse::gpu {

constexpr int kKeysARound = 128;        // that a block's waves take at once, at most
constexpr int kMostHeldChannels = 512;  // of 16 vectors each, in a wave's registers

// The blocks that give each multiprocessor as many waves as hold their vectors in registers.
inline int resident_blocks(const Builder& builder) {
  const Properties& gpu = builder.properties();
  return gpu.multiprocessors * tuning_of(gpu).sparse_waves_each * gpu.wave_size / kThreads;
}

// A row's share of some blocks, if it has work for that many.
inline int64_t shares(int blocks, int64_t rows, int64_t work) {
  return std::max<int64_t>(std::min(work, blocks / rows), 1);
}

// Collects a node's inputs in their order.
class Inputs {
 public:
  Inputs(Builder& builder, const Node& node) : builder_(&builder), node_(&node) {}

  void read(DType type) { add(builder_->read(typed(type))); }
  void feed(DType type) { add(builder_->feed(typed(type))); }
  void read_floats() { expect_float(builder_->value(next())), add(builder_->read(next())); }
  void read_any() { add(builder_->read(next())); }
  void shape_only() { add(builder_->shape_of(next())); }

  const Operand& operator[](size_t index) const { return *operands_[index]; }
  std::vector<Tensor> tensors() const { return gpu::tensors(operands_); }

 private:
  ValueId next() const { return node_->input(operands_.size()); }
  ValueId typed(DType type) const { return expect_type(builder_->value(next()), type), next(); }
  void add(const Operand& operand) { operands_.push_back(&operand); }

  Builder* builder_;
  const Node* node_;
  std::vector<const Operand*> operands_;
};

inline Operand& write_as(Builder& builder, ValueId id, DType type) {
  expect_type(builder.value(id), type);
  return builder.write(id);
}

}  // namespace kvfuse::gpu

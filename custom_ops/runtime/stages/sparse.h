// What the stages that choose tokens share.
#pragma once

#include "generated/gpu_ops.h"
#include "runtime/device/tuning.h"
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

// A node's inputs, in their order. Those that are neither read nor fed give only their shapes.
class Inputs {
 public:
  Inputs(Builder& builder, const Node& node, int count, std::initializer_list<int> read,
         std::initializer_list<int> fed) {
    for (int index = 0; index < count; ++index)
      operands_.push_back(&builder.shape_of(node.input(index)));
    for (int index : read) builder.read(node.input(index));
    for (int index : fed) builder.feed(node.input(index));
  }

  const Operand& operator[](size_t index) const { return *operands_[index]; }
  std::vector<Tensor> tensors() const { return gpu::tensors(operands_); }

 private:
  std::vector<const Operand*> operands_;
};

}  // namespace kvfuse::gpu

// The CPU kernels of the sparse ops. Shapes have been checked; ends and ids are checked here.
#pragma once

#include "cpu/kernels.h"
#include "shared/sparse_contracts.h"

namespace kvfuse::cpu {

struct SlotLists {
  int rows, width;
  int32_t *slots, *counts, *offsets;
};

void select_top(const SelectSettings& settings, const Inputs& inputs, const Tensor& values,
                int64_t* indices, const Isa& isa, const ParallelFor& parallel_for);
void candidate_blocks(const SelectSettings& settings, const Inputs& inputs, int32_t* candidates,
                      const ParallelFor& parallel_for);
void pack_slots(const Inputs& inputs, const PageTable& table, const SlotLists& lists);
void window_slots(const WindowSettings& settings, const Inputs& inputs, const PageTable& table,
                  const SlotLists& lists, int32_t* dense);
void slot_attention(const SlotAttentionSettings& settings, const Inputs& inputs,
                    const SlotAttentionSettings::Lists& lists, const Tensor& output, const Isa& isa,
                    const ParallelFor& parallel_for);
// `tokens` is null without candidates.
void indexer_logits(const IndexerSettings& settings, const Inputs& inputs, const PageTable& table,
                    const Tensor& logits, int32_t* tokens, const Isa& isa,
                    const ParallelFor& parallel_for);
void markov_sample(const MarkovSettings& settings, const Inputs& inputs, int64_t* tokens,
                   const Tensor& logits, const Isa& isa, const ParallelFor& parallel_for);

}  // namespace kvfuse::cpu

// Reads ORT's graph into the runtime's own types.
#pragma once

#include "ort/api.h"
#include "runtime/plan/subgraph.h"

namespace kvfuse::ort {

// Calls a pair of API functions that give a count and then fill an array.
template <class Item, class Count, class Fill, class Owner>
std::vector<Item> list(Count count, Fill fill, const Owner* owner) {
  std::vector<Item> items(get<size_t>(count, owner));
  if (!items.empty()) check(fill(owner, items.data(), items.size()));
  return items;
}

inline std::vector<const OrtNode*> nodes_of(const OrtGraph* graph) {
  return list<const OrtNode*>(api->Graph_GetNumNodes, api->Graph_GetNodes, graph);
}
inline std::vector<const OrtValueInfo*> inputs_of(const OrtNode* node) {
  return list<const OrtValueInfo*>(api->Node_GetNumInputs, api->Node_GetInputs, node);
}
inline std::vector<const OrtValueInfo*> outputs_of(const OrtNode* node) {
  return list<const OrtValueInfo*>(api->Node_GetNumOutputs, api->Node_GetOutputs, node);
}

Tensor view(const OrtValue* value);

// One node, with no constant's data: enough to ask whether it can run.
gpu::Subgraph read_node(const OrtNode* node);

// A claimed subgraph, with its inputs and outputs in the fused node's order.
gpu::Subgraph read_subgraph(const OrtGraph* graph, const OrtNode* fused_node);

}  // namespace kvfuse::ort

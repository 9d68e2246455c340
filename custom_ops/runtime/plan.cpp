// Chooses the stages for a subgraph.
#include "runtime/stage.h"

namespace kvfuse::gpu {
namespace {

// The Append that is the only reader of a Project's result, if the Project can do its work.
const Node* append_fed_by(const Builder& builder, const Node& project) {
  const ValueId result = project.outputs[0];
  const Node* reader = nullptr;
  int64_t uses = builder.is_output(result);
  for (const Node& node : builder.graph().nodes) {
    const int64_t count = std::count(node.inputs.begin(), node.inputs.end(), result);
    if (count) reader = &node, uses += count;
  }
  const bool is_append = uses == 1 && reader && reader->op == "Append";
  return is_append && can_store_into_cache(project, *reader) ? reader : nullptr;
}

struct Signature {
  size_t fewest_inputs, outputs;
  std::unique_ptr<Stage> (*make)(Builder&, const Node&);
};

const std::map<std::string, Signature> kOps = {
    {"Locate", {LocateInputs::kFirstCache + 1, 3, make_locate}},
    {"LocatePages", {LocatePagesInputs::kFirstCache + 1, 2, make_locate}},
    {"RotaryAngles", {2, 2, make_rotary}},
    {"RotaryLookup", {3, 2, make_rotary}},
    {"Embed", {2, 1, make_embed}},
    {"RmsNorm", {2, 1, make_norm}},
    {"Project",
     {2, 1,
      [](Builder& builder, const Node& node) { return make_project(builder, node, nullptr); }}},
    {"Append", {AppendInputs::kSpans + 1, 3, make_append}},
    {"Attention", {AttentionInputs::kSpans + 1, 1, make_attention}},
};

}  // namespace

void plan(Builder& builder) {
  for (const Node& node : builder.graph().nodes) {
    const auto op = kOps.find(node.op);
    require(op != kOps.end(), "there is no GPU kernel for ", node.op);
    require(
        node.inputs.size() >= op->second.fewest_inputs && node.outputs.size() == op->second.outputs,
        node.op, " has the wrong number of inputs or outputs");
  }
  std::map<const Node*, const Node*> project_of_append;
  for (const Node& node : builder.graph().nodes) {
    if (const Node* append = node.op == "Project" ? append_fed_by(builder, node) : nullptr) {
      project_of_append[append] = &node;
    } else if (project_of_append.count(&node)) {
      builder.stages.push_back(make_project(builder, *project_of_append[&node], &node));
    } else {
      builder.stages.push_back(kOps.at(node.op).make(builder, node));
    }
  }
}

}  // namespace kvfuse::gpu

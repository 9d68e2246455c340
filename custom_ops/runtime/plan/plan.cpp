// Chooses the stages for a subgraph: which nodes fold into their producer's kernel.
#include <set>

#include "runtime/stages/stages.h"

namespace kvfuse::gpu {
namespace {

struct Signature {
  size_t fewest_inputs, fewest_outputs, most_outputs;
  // One of the two. The second is for an op that takes in the nodes after it.
  std::unique_ptr<Stage> (*make)(Builder&, const Node&);
  std::unique_ptr<Stage> (*make_fused)(Builder&, const Fusion&);
};

const std::map<std::string, Signature> kOps = {
    {"CheckOperands", {1, 1, 1, make_locate, nullptr}},
    {"Locate", {LocateInputs::kFirstCache + 1, 3, 3, make_locate, nullptr}},
    {"LocatePages", {LocatePagesInputs::kFirstCache + 1, 2, 2, make_locate, nullptr}},
    {"RotaryAngles", {2, 2, 2, make_rotary, nullptr}},
    {"RotaryLookup", {3, 2, 2, make_rotary, nullptr}},
    {"Append", {AppendInputs::kSpans + 1, 3, 3, make_append, nullptr}},
    {"Attention", {AttentionInputs::kSpans + 1, 1, 1, make_attention, nullptr}},
    {"SlotAttention", {5, 1, 1, make_slot_attention, nullptr}},
    {"Pointwise", {1, 1, 1, make_pointwise, nullptr}},
    {"LastToken", {2, 1, 1, make_last_token, nullptr}},
    {"Sample", {3, 1, 1, make_sample, nullptr}},
    {"SelectTop", {1, 2, 2, make_select, nullptr}},
    {"CandidateBlocks", {2, 1, 1, make_select, nullptr}},
    {"PackSlots", {4, 3, 3, make_pack_slots, nullptr}},
    {"WindowSlots", {5, 4, 4, make_window_slots, nullptr}},
    {"IndexerLogits", {3, 1, 1, make_indexer, nullptr}},
    {"CandidateLogits", {8, 2, 2, make_indexer, nullptr}},
    {"MarkovSample", {7, 2, 2, make_markov, nullptr}},
    {"Embed", {2, 1, 1, nullptr, make_embed}},
    {"Norm", {2, 1, 1, nullptr, make_norm}},
    {"Project", {2, 1, kMostParts, nullptr, make_project}},
};

class Folder {
 public:
  explicit Folder(const Builder& builder) : builder_(builder), readers_(builder.operands.size()) {
    for (const Node& node : builder.graph().nodes) {
      for (ValueId id : node.inputs) readers_[id].insert(&node);
    }
  }

  // The most that `producer` can take in, of the nodes that no other has taken.
  Fusion fold(const Node& producer) {
    Fusion fusion{&producer, {}, nullptr};
    for (ValueId id : producer.outputs) fusion.tails.push_back(only_reader(id, "Pointwise"));
    if (!fusion.is_gate()) {
      const auto tails = fusion.tails;
      for (const Node*& tail : fusion.tails) {
        if (std::count(tails.begin(), tails.end(), tail) > 1) tail = nullptr;
      }
      if (producer.op == "Project") fusion.append = append_after(fusion);
    }
    if (!can_wait(fusion))
      fusion = {&producer, std::vector<const Node*>(producer.outputs.size()), nullptr};
    taken_.insert(fusion.tails.begin(), fusion.tails.end());
    taken_.insert(fusion.append);
    return fusion;
  }

  bool is_taken(const Node& node) const { return taken_.count(&node); }

  // A fusion runs in the place of its last node. Nodes lie in one array, in order.
  static const Node* last(const Fusion& fusion) {
    const Node* found = fusion.append ? fusion.append : fusion.producer;
    for (const Node* tail : fusion.tails) found = tail ? std::max(found, tail) : found;
    return found;
  }

 private:
  const Node* only_reader(ValueId id, const char* op) const {
    if (id == kOmitted || builder_.is_output(id) || readers_[id].size() != 1) return nullptr;
    const Node* reader = *readers_[id].begin();
    return reader->op == op && !is_taken(*reader) ? reader : nullptr;
  }

  // The Append that reads all of the results and nothing else as Q, K and V. A norm over each
  // head needs columns that other blocks make, so it keeps its own kernel.
  const Node* append_after(const Fusion& fusion) const {
    using In = AppendInputs;
    const Node* append = only_reader(fusion.result(0), "Append");
    if (!append || fusion.tails.size() == 2 || append->input(In::kQueryNorm) ||
        append->input(In::kKeyNorm))
      return nullptr;
    for (size_t part = 0; part <= In::kValue; ++part) {
      const ValueId id = part < fusion.tails.size() ? fusion.result(part) : kOmitted;
      if (append->input(part) != id) return nullptr;
      if (id && (only_reader(id, "Append") != append ||
                 std::count(append->inputs.begin(), append->inputs.end(), id) > 1))
        return nullptr;
    }
    return append;
  }

  // Whether every result is first read after the fusion's last node.
  bool can_wait(const Fusion& fusion) const {
    for (size_t part = 0; part < fusion.tails.size() && !fusion.append; ++part) {
      const auto& readers = readers_[fusion.result(part)];
      if (!readers.empty() && *readers.begin() <= last(fusion)) return false;
    }
    return true;
  }

  const Builder& builder_;
  std::vector<std::set<const Node*>> readers_;
  std::set<const Node*> taken_;
};

}  // namespace

bool Fusion::is_gate() const { return tails.size() == 2 && tails[0] && tails[0] == tails[1]; }

ValueId Fusion::result(size_t part) const {
  return tails[part] ? tails[part]->outputs[0] : producer->outputs[part];
}

void plan(Builder& builder) {
  const std::vector<Node>& nodes = builder.graph().nodes;
  for (const Node& node : nodes) {
    const auto op = kOps.find(node.op);
    require(op != kOps.end(), "there is no GPU kernel for ", node.op);
    const Signature& signature = op->second;
    require(node.inputs.size() >= signature.fewest_inputs &&
                node.outputs.size() >= signature.fewest_outputs &&
                node.outputs.size() <= signature.most_outputs,
            node.op, " has the wrong number of inputs or outputs");
  }
  // From the end, so that a sum of two products folds into the later one.
  Folder folder(builder);
  std::map<const Node*, Fusion> by_last_node;
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    if (!kOps.at(node->op).make_fused) continue;
    const Fusion fusion = folder.fold(*node);
    by_last_node.emplace(Folder::last(fusion), fusion);
  }
  std::vector<const Node*> order;
  for (const Node& node : nodes) order.push_back(&node);
  // Locate is the slowest to start, and a graph's first kernel starts well before its second.
  std::stable_partition(order.begin(), order.end(), [&](const Node* node) {
    return node->op == "Locate" &&
           std::all_of(node->inputs.begin(), node->inputs.end(), [&](ValueId id) {
             const auto home = builder.operands[id].home;
             return home == Operand::Home::kInput || home == Operand::Home::kConstant;
           });
  });
  for (const Node* next : order) {
    const Node& node = *next;
    if (const auto found = by_last_node.find(&node); found != by_last_node.end()) {
      builder.stages.push_back(
          kOps.at(found->second.producer->op).make_fused(builder, found->second));
    } else if (kOps.at(node.op).make && !folder.is_taken(node)) {
      builder.stages.push_back(kOps.at(node.op).make(builder, node));
    }
  }
}

}  // namespace kvfuse::gpu

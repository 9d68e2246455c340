// Chooses the stages for a subgraph: which nodes fold into their producer's kernel.
#include <set>

#include "generated/gpu_ops.h"

namespace kvfuse::gpu {
namespace {

const GpuOp& op_of(const Node& node) {
  for (const GpuOp& op : kGpuOps) {
    if (node.op == op.signature->name) return op;
  }
  throw Error(text("there is no GPU kernel for ", node.op));
}

void check_signature(const Builder& builder, const Node& node) {
  const auto declared = [&](const std::vector<ValueId>& ids) {
    std::vector<Tensor> found;
    for (ValueId id : ids) found.push_back(builder.value(id).tensor);
    return found;
  };
  const Signature& signature = *op_of(node).signature;
  const std::vector<Tensor> inputs = declared(node.inputs);
  signature.check_attributes(node);
  signature.check_inputs(inputs);
  signature.check_outputs(declared(node.outputs), inputs);
}

class Folder {
 public:
  explicit Folder(const Builder& builder) : builder_(builder) {}

  // The most that `producer` can take in, of the nodes that no other has taken.
  Fusion fold(const Node& producer) {
    if (producer.op == "AppendLatent" || producer.op == "LatentAttention")
      return fold_heads(producer);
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
    if (producer.op == "ProjectExperts") fusion.route = route_before(fusion);
    taken_.insert({fusion.append, fusion.route});
    return fusion;
  }

  bool is_taken(const Node& node) const { return taken_.count(&node); }

  // A fusion runs in the place of its last node. Nodes lie in one array, in order.
  static const Node* last(const Fusion& fusion) {
    const Node* found = fusion.append ? fusion.append : fusion.producer;
    for (const Node* tail : fusion.tails) found = tail ? std::max(found, tail) : found;
    return fusion.heads ? std::max(found, fusion.heads) : found;
  }

 private:
  const Node* only_reader(ValueId id, const char* op) const {
    const Node* reader = builder_.only_reader(id);
    return reader && reader->op == op && !is_taken(*reader) ? reader : nullptr;
  }

  Fusion fold_heads(const Node& producer) {
    Fusion fusion{&producer, {nullptr}, nullptr};
    fusion.heads = producer.op == "AppendLatent" ? heads_beside(producer) : heads_after(producer);
    taken_.insert(fusion.heads);
    return fusion;
  }

  const Node* heads_after(const Node& attention) const {
    const Node* heads = only_reader(attention.outputs[0], "ProjectHeads");
    return heads && heads->integer("in_features") == attention.integer("latent_size") ? heads
                                                                                      : nullptr;
  }

  // The ProjectHeads that makes the queries for the cache's first reader.
  const Node* heads_beside(const Node& append) const {
    const auto& readers = builder_.readers(append.outputs[0]);
    if (readers.empty() || readers[0]->op != "LatentAttention") return nullptr;
    const ValueId query = readers[0]->input(ops::LatentAttention::kQuery);
    for (const Node& node : builder_.graph().nodes) {
      if (node.op == "ProjectHeads" && node.outputs[0] == query && !is_taken(node) &&
          builder_.only_reader(query))
        return &node;
    }
    return nullptr;
  }

  // The Append that reads all of the results and nothing else as Q, K and V. A norm over each
  // head needs columns that other blocks make, so it keeps its own kernel.
  const Node* append_after(const Fusion& fusion) const {
    using In = ops::Append;
    const Node* append = only_reader(fusion.result(0), "Append");
    if (!append || fusion.tails.size() == 2 || append->input(In::kQueryNormWeight) ||
        append->input(In::kKeyNormWeight) || append->input(In::kValueNormWeight) ||
        !Heads(*append).has_one_size())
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

  // The Route that gives the experts, if nothing else needs its outputs before the fusion ends.
  const Node* route_before(const Fusion& fusion) const {
    const ValueId experts = fusion.producer->input(ops::ProjectExperts::kExperts);
    const Node* route = builder_.route_of(experts);
    if (!route) return nullptr;
    for (const Node* reader : builder_.readers(experts))
      if (reader != fusion.producer && reader <= last(fusion)) return nullptr;
    const auto& weighers = builder_.readers(route->outputs[1]);
    const bool can_wait = weighers.empty() || weighers.front() > last(fusion);
    return can_wait && !is_taken(*route) ? route : nullptr;
  }

  // Whether every result is first read after the fusion's last node.
  bool can_wait(const Fusion& fusion) const {
    for (size_t part = 0; part < fusion.tails.size() && !fusion.append; ++part) {
      const auto& readers = builder_.readers(fusion.result(part));
      if (!readers.empty() && *readers.begin() <= last(fusion)) return false;
    }
    return true;
  }

  const Builder& builder_;
  std::set<const Node*> taken_;
};

std::vector<const Node*> nodes_of(const Fusion& fusion) {
  std::set<const Node*> nodes(fusion.tails.begin(), fusion.tails.end());
  nodes.insert({fusion.route, fusion.producer, fusion.append, fusion.heads});
  nodes.erase(nullptr);
  return {nodes.begin(), nodes.end()};
}

}  // namespace

bool Fusion::is_gate() const { return tails.size() == 2 && tails[0] && tails[0] == tails[1]; }

ValueId Fusion::result(size_t part) const {
  return tails[part] ? tails[part]->outputs[0] : producer->outputs[part];
}

void plan(Builder& builder) {
  const std::vector<Node>& nodes = builder.graph().nodes;
  for (const Node& node : nodes) check_signature(builder, node);
  // From the end, so that a sum of two products folds into the later one.
  Folder folder(builder);
  std::map<const Node*, Fusion> by_last_node;
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    if (!op_of(*node).make_folding) continue;
    const Fusion fusion = folder.fold(*node);
    by_last_node.emplace(Folder::last(fusion), fusion);
  }
  std::vector<const Node*> order;
  for (const Node& node : nodes) order.push_back(&node);
  // Locate is the slowest to start, and a graph's first kernel starts well before its second.
  std::stable_partition(order.begin(), order.end(), [&](const Node* node) {
    return (node->op == "Locate" || node->op == "LocatePages") &&
           std::all_of(node->inputs.begin(), node->inputs.end(), [&](ValueId id) {
             const auto home = builder.operands[id].home;
             return home == Operand::Home::kInput || home == Operand::Home::kConstant;
           });
  });
  for (const Node* next : order) {
    const Node& node = *next;
    if (const auto found = by_last_node.find(&node); found != by_last_node.end()) {
      builder.stages.push_back(op_of(*found->second.producer).make_folding(builder, found->second));
      builder.nodes_of_stage.push_back(nodes_of(found->second));
    } else if (op_of(node).make && !folder.is_taken(node)) {
      builder.stages.push_back(op_of(node).make(builder, node));
      builder.nodes_of_stage.push_back({&node});
    }
  }
  builder.chain = builder.bulk_kernel("chain", "ChainParams");
}

}  // namespace kvfuse::gpu

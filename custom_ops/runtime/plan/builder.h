// What stages are built with.
#pragma once

#include <deque>
#include <memory>

#include "runtime/device/kernel_cache.h"
#include "runtime/plan/prefetch_plan.h"
#include "runtime/plan/stage.h"
#include "runtime/plan/subgraph.h"

namespace kvfuse::gpu {

// Collects the stages' kernels and how they use each value.
class Builder {
 public:
  Builder(const Subgraph& graph, const Properties& properties);

  const Subgraph& graph() const { return graph_; }
  const Properties& properties() const { return properties_; }
  const Value& value(ValueId id) const { return graph_.values.at(id); }
  bool is_output(ValueId id) const { return operands[id].home == Operand::Home::kOutput; }

  // The nodes that read a value, each once, in the graph's order.
  const std::vector<const Node*>& readers(ValueId id) const { return readers_[id]; }
  // Null if it is omitted, leaves the provider, or has not just one reader.
  const Node* only_reader(ValueId id) const;
  bool is_read_once(ValueId id) const;  // by its only reader, as one input
  // The Route that chooses those experts, or null.
  const Node* route_of(ValueId experts) const;

  // Of a stage that has one.
  ValueId result_of(size_t stage) const { return nodes_of_stage[stage].back()->outputs[0]; }

  const Operand& shape_of(ValueId id) { return operands[id]; }
  const Operand& read(ValueId id);
  // For a small input that is new on every step: replays do not depend on its address or width.
  const Operand& feed(ValueId id);
  const Operand& host_scalar(ValueId id);
  Operand& write(ValueId id);
  // For a small output, as `feed` is for an input.
  Operand& deliver(ValueId id);
  // Like `write`, but held in float unless it leaves the provider or its readers would round it.
  // One that is declared float is held as its only reader would round it.
  Operand& write_activation(ValueId id);
  // In which a product of weights multiplies.
  DType product_type(const Node& node) const;
  // For a value that another may stand for.
  void keep_to_end(ValueId id) { operands[id].last_stage = SIZE_MAX; }

  // Declares `function<arguments...>`, a kernel that takes a `parameter`.
  template <class... Arguments>
  Kernel* kernel(const char* function, const char* parameter, const Arguments&... arguments) {
    Kernel* declared = bulk_kernel(function, parameter, arguments...);
    declared->is_in_monokernel = true;
    return declared;
  }

  // The same, for one that a step of a single token does not launch.
  template <class... Arguments>
  Kernel* bulk_kernel(const char* function, const char* parameter, const Arguments&... arguments) {
    return declare(function, parameter,
                   sizeof...(arguments) ? instance(function, arguments...) : function);
  }

  // The spelling of `name<arguments...>`. Only numbers, types and other instances go in.
  template <class... Arguments>
  static std::string instance(const char* name, const Arguments&... arguments) {
    std::string list;
    ((list += (list.empty() ? "" : ", ") + spell(arguments)), ...);
    return text(name, '<', list, '>');
  }

  static std::string spell(DType type);

  // In the order of `kernels`. Of those that are not loaded, the others are taken only if kept.
  Sources sources(const std::function<bool(const Kernel&)>& is_needed) const;
  Sources monokernel_sources() const;

  std::vector<Operand> operands;  // by ValueId; stages keep references into it
  std::deque<Kernel> kernels;
  std::vector<std::unique_ptr<Stage>> stages;
  std::vector<std::vector<const Node*>> nodes_of_stage;  // in an order that can run
  const Kernel* chain = nullptr;                         // for the known-answer check
  int slot_count = 0;
  int64_t steps = 1;       // the most that a stage asks for, with the shapes that are bound
  int64_t reshapings = 0;  // rises when any shape may have changed, except a fed input's width
  PrefetchPlan prefetch_plan;

 private:
  static std::string spell(bool flag) { return flag ? "true" : "false"; }
  static std::string spell(int number) { return std::to_string(number); }
  static std::string spell(const std::string& nested) { return nested; }
  static std::string spell(const std::vector<std::string>& several);
  Kernel* declare(const char* function, const char* parameter, const std::string& body);

  bool rounds_input(const Node& node, ValueId id) const;
  std::string macros() const;

  const Subgraph& graph_;
  std::vector<std::vector<const Node*>> readers_;  // by ValueId
  std::vector<bool> needs_float_;                  // by ValueId
  Properties properties_;
};

// Turns the builder's graph into its stages.
void plan(Builder& builder);

}  // namespace kvfuse::gpu

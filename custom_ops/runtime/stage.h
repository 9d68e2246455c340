// A stage is one op, or a few fused ones: it works out its shapes and launches its kernels.
#pragma once

#include <deque>
#include <memory>

#include "runtime/feed_slots.h"
#include "runtime/prefetch_plan.h"
#include "runtime/subgraph.h"

namespace kvfuse::gpu {

constexpr int kMonokernelBlocksEach = 2;  // multiprocessor: one loads while the other waits

struct Kernel {
  std::string name, parameter, body;
  int number;
  int resident = 1;  // blocks that should fit a multiprocessor's registers together
  bool is_in_monokernel = false;
  Handle handle = nullptr;
};

class Builder;

// Attention's, to the one node that reads it: to leave the splits of a single token unmerged.
struct UnmergedOffer {
  int heads, size;
  std::function<void(Builder&)> take;
  Unmerged launched{};
};

// A tensor of the current step, and what the plan knows about it.
struct Operand : Tensor {
  enum class Home { kWorkspace, kInput, kOutput, kConstant } home = Home::kWorkspace;
  std::string name;
  bool is_addressed = false;  // a kernel's argument holds its address
  int slot = -1;              // or a kernel finds its address in this FeedSlot
  int64_t host_value = 0;     // of a scalar that decides a shape
  bool needs_host_value = false;
  size_t first_stage = 0, last_stage = 0;
  int64_t least_bytes = 0;  // of its place in the workspace
  // Of a present that is its past's buffer: the spans of all that this step writes to it.
  const Operand* written_spans = nullptr;
  UnmergedOffer* offer = nullptr;
};

// A launch that has not been made.
struct Recorded {
  const Kernel* kernel;
  Grid grid;
  std::string argument;
};

// What a stage may use while it launches.
struct Step {
  template <class Params>
  void launch(const Kernel* kernel, Grid grid, Params params) const {
    static_assert(sizeof params <= sizeof Launch::argument);
    if (!recorded) return device.launch(kernel->handle, grid, &params);
    recorded->push_back({kernel, grid, {reinterpret_cast<const char*>(&params), sizeof params}});
  }

  Feed feed(const Operand& operand) const {
    return operand.slot < 0 ? Feed{nullptr, slot_of(operand)} : Feed{slots.live(operand.slot), {}};
  }
  static FeedSlot slot_of(const Operand& operand) {
    return {operand.data, operand.needs_host_value ? operand.host_value : operand.shape.last()};
  }

  Device& device;
  std::function<Blas*()> blas;      // opens it on first use; null means our own tiles
  std::vector<Recorded>* recorded;  // if not null, launches only go there
  const FeedSlots& slots;
  bool repeats;
  Verdict verdict;
  char* zeros;    // the stage must leave them zero
  char* scratch;  // the stage's own, until the next stage
};

class Stage {
 public:
  virtual ~Stage() = default;

  // Checks the inputs' shapes, and sets the outputs'.
  virtual void infer() = 0;
  virtual int64_t scratch_bytes() const { return 0; }
  virtual int64_t zero_bytes() const { return 0; }  // whatever the shapes
  // How often the whole step runs. A stage that asks for more keeps its scratch throughout.
  virtual int64_t steps() const { return 1; }
  virtual void launch(const Step& step) const = 0;

  // Throws a better message for an output that ORT refused, if there is one. Earlier stages have
  // run.
  virtual void explain_refusal(Device&, const Operand&) const {}
};

// What stages are built with. It collects their kernels and how they use each value.
class Builder {
 public:
  Builder(const Subgraph& graph, const Properties& properties);

  const Subgraph& graph() const { return graph_; }
  const Properties& properties() const { return properties_; }
  const Value& value(ValueId id) const { return graph_.values.at(id); }
  bool is_output(ValueId id) const { return operands[id].home == Operand::Home::kOutput; }

  const Operand& shape_of(ValueId id) { return operands[id]; }
  const Operand& read(ValueId id);
  // For a small input that is new on every step: replays do not depend on its address or width.
  const Operand& feed(ValueId id);
  const Operand& host_scalar(ValueId id);
  Operand& write(ValueId id);
  // For a small output, as `feed` is for an input.
  Operand& deliver(ValueId id);
  // Like `write`, but held in float unless it leaves the provider or its readers would round it.
  Operand& write_activation(ValueId id);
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

  std::string source() const;
  std::string monokernel_source() const;

  std::vector<Operand> operands;  // by ValueId; stages keep references into it
  std::deque<Kernel> kernels;
  std::vector<std::unique_ptr<Stage>> stages;
  int slot_count = 0;
  PrefetchPlan prefetch_plan;

 private:
  static std::string spell(bool flag) { return flag ? "true" : "false"; }
  static std::string spell(int number) { return std::to_string(number); }
  static std::string spell(const std::string& nested) { return nested; }
  static std::string spell(const std::vector<std::string>& several);
  Kernel* declare(const char* function, const char* parameter, const std::string& body);

  std::string headers() const;

  const Subgraph& graph_;
  std::vector<bool> needs_float_;  // by ValueId
  Properties properties_;
};

inline std::vector<Tensor> tensors(const std::vector<const Operand*>& operands) {
  std::vector<Tensor> result;
  result.reserve(operands.size());
  for (const Operand* operand : operands) result.push_back(*operand);
  return result;
}

inline Grid grid_for(int64_t threads) { return {ceil_div(threads, kThreads)}; }
constexpr int64_t aligned(int64_t bytes) { return ceil_div(bytes, 256) * 256; }

constexpr int kProjectBias = 4, kProjectNormWeight = 5;  // among the inputs

void expect_type(const Value& value, DType type);
void expect_float(const Value& value);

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

// Turns the builder's graph into its stages.
void plan(Builder& builder);

}  // namespace kvfuse::gpu

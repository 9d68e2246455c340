#include "runtime/program.h"

#include <utility>

namespace kvfuse::gpu {
namespace {

constexpr size_t kMostRememberedSteps = 32;
constexpr uintptr_t kVectorBytes = 16;
constexpr int64_t kFlagBytes = aligned(sizeof(int));  // Verdict::failed comes first in the zeros

using Home = Operand::Home;

// Hands out offsets, reusing those whose last stage has passed.
class Arena {
 public:
  int64_t take(int64_t bytes, size_t now, size_t until) {
    live_.remove_if([&](const Block& block) { return block.last_stage < now; });
    int64_t offset = 0;
    auto next = live_.begin();
    for (; next != live_.end() && next->begin < offset + bytes; ++next) offset = next->end;
    live_.insert(next, {offset, offset + aligned(bytes), until});
    size_ = std::max(size_, offset + aligned(bytes));
    return offset;
  }
  int64_t size() const { return size_; }

 private:
  struct Block {
    int64_t begin, end;
    size_t last_stage;
  };
  std::list<Block> live_;
  int64_t size_ = 0;
};

}  // namespace

struct Program::State {
  State(Device& gpu, Subgraph subgraph, ProgramOptions program_options)
      : device(gpu),
        graph(std::move(subgraph)),
        options(std::move(program_options)),
        plan(graph, device.properties()) {
    gpu::plan(plan);
  }

  void load(const std::string& binary) {
    module = device.load_module(binary);
    for (Kernel& kernel : plan.kernels) kernel.handle = device.find_kernel(module, kernel.name);
    for (size_t id = 0; id < graph.values.size(); ++id) {
      Operand& operand = plan.operands[id];
      Tensor& host = graph.values[id].tensor;
      if (!graph.values[id].is_constant || !operand.is_addressed) continue;
      operand.data = constants.emplace_back(device.allocate(host.bytes())).get();
      device.upload(operand.data, host.data, host.bytes());
      if (operand.needs_host_value && host.bytes()) operand.host_value = *host.as<int32_t>();
      host.data = nullptr;  // ORT frees it
    }
    int64_t zero_bytes = 0;
    for (const auto& stage : plan.stages) zero_bytes = std::max(zero_bytes, stage->zero_bytes());
    zeros = device.allocate(kFlagBytes + zero_bytes);
    device.clear(zeros.get(), kFlagBytes + zero_bytes);
    mapped = device.allocate_mapped(sizeof(Fault) + plan.slot_count * sizeof(FeedSlot));
    *fault() = {};
  }

  Fault* fault() const { return static_cast<Fault*>(mapped.get()); }
  FeedSlot* slots() const { return reinterpret_cast<FeedSlot*>(fault() + 1); }

  static void check_alignment(const Operand& operand) {
    const bool is_loaded_in_vectors = operand.type != DType::kInt64 &&
                                      operand.type != DType::kInt32 && operand.type != DType::kBool;
    require(!is_loaded_in_vectors || reinterpret_cast<uintptr_t>(operand.data) % kVectorBytes == 0,
            operand.name, " is not aligned to ", kVectorBytes, " bytes");
  }

  void bind(const std::vector<Tensor>& inputs) {
    for (size_t index = 0; index < inputs.size(); ++index) {
      Operand& operand = plan.operands[graph.inputs[index]];
      static_cast<Tensor&>(operand) = inputs[index];
      check_alignment(operand);
      // A bare total_sequence_length sizes the presents, so it is read before the step begins.
      if (operand.needs_host_value && operand.shape.elements() == 1) {
        int32_t value = 0;
        const auto entered = device.enter();
        device.download(&value, operand.data, sizeof value);
        operand.host_value = value;
      }
      if (operand.slot >= 0) slots()[operand.slot] = Step::slot_of(operand);
    }
    for (const auto& stage : plan.stages) stage->infer();
  }

  // Everything that a captured step has baked in. The workspace's addresses follow from the shapes.
  void describe_step() {
    key.clear();
    for (const Operand& operand : plan.operands) {
      if (operand.home == Home::kConstant) continue;
      const bool is_only_fed = operand.slot >= 0 && !operand.is_addressed && operand.shape.rank();
      key.push_back(operand.shape.rank());
      key.insert(key.end(), operand.shape.begin(), operand.shape.end() - is_only_fed);
      if (operand.is_addressed && operand.home != Home::kWorkspace)
        key.push_back(reinterpret_cast<intptr_t>(operand.data));
    }
  }

  // Gives every intermediate and every stage's scratch its place in the workspace.
  void place() {
    Arena arena;
    std::vector<std::vector<Operand*>> made_by(plan.stages.size());
    for (Operand& operand : plan.operands) {
      if (operand.home == Home::kWorkspace && operand.is_addressed)
        made_by[operand.first_stage].push_back(&operand);
    }
    std::vector<std::pair<Operand*, int64_t>> offsets;
    scratch_offsets.clear();
    for (size_t stage = 0; stage < plan.stages.size(); ++stage) {
      for (Operand* operand : made_by[stage])
        offsets.emplace_back(operand, arena.take(operand->bytes(), stage, operand->last_stage));
      scratch_offsets.push_back(arena.take(plan.stages[stage]->scratch_bytes(), stage, stage));
    }
    if (arena.size() > workspace_bytes) {
      for (Remembered& step : remembered) step.graph.reset();
      workspace.reset();
      workspace_bytes = 0;
      workspace = device.allocate(arena.size());
      workspace_bytes = arena.size();
    }
    for (const auto& [operand, offset] : offsets)
      operand->data = static_cast<char*>(workspace.get()) + offset;
  }

  Blas* blas() {
    if (!options.use_blas || device.blas()) return options.use_blas ? device.blas() : nullptr;
    options.use_blas = false;
    options.warn(text(device.blas_problem(), ", so prompts run on slower kernels"));
    return nullptr;
  }

  void launch(size_t stage_count) {
    auto* failed = static_cast<int*>(zeros.get());
    Step step{device,
              [this] { return blas(); },
              slots(),
              {failed, fault()},
              static_cast<char*>(zeros.get()) + kFlagBytes,
              nullptr};
    for (size_t stage = 0; stage < stage_count; ++stage) {
      step.scratch = static_cast<char*>(workspace.get()) + scratch_offsets[stage];
      plan.stages[stage]->launch(step);
    }
  }

  // A step is captured the second time that it is seen: most prompts' shapes never come again.
  void execute() {
    describe_step();
    const auto known = std::find_if(remembered.begin(), remembered.end(),
                                    [&](const Remembered& step) { return step.key == key; });
    if (known == remembered.end()) {
      place();
      launch(plan.stages.size());
      remembered.push_front({key, nullptr});
      if (remembered.size() > kMostRememberedSteps) remembered.pop_back();
      return;
    }
    remembered.splice(remembered.begin(), remembered, known);
    if (!known->graph) {
      place();
      known->graph = device.capture([&] { launch(plan.stages.size()); });
    }
    device.replay(known->graph);
  }

  void finish() {
    device.synchronise();
    const Fault verdict = std::exchange(*fault(), {});
    if (verdict.kind != FaultKind::kNone) device.clear(zeros.get(), sizeof(int));
    raise_if(verdict);
  }

  // Runs what comes before a refused output, so that its stage can name the row at fault.
  void explain_refusal(const Operand& output) {
    place();
    launch(output.first_stage);
    finish();
    plan.stages[output.first_stage]->explain_refusal(device, output);
  }

  struct Remembered {
    std::vector<int64_t> key;
    Owned graph;
  };

  Device& device;
  Subgraph graph;
  ProgramOptions options;
  Builder plan;
  Owned module, zeros, mapped, workspace;
  int64_t workspace_bytes = 0;
  std::vector<Owned> constants;
  std::vector<int64_t> scratch_offsets, key;
  std::list<Remembered> remembered;  // the latest first
};

Program::Program(Device& device, Subgraph graph, ProgramOptions options) : device_(device) {
  auto state = std::make_unique<State>(device, std::move(graph), std::move(options));
  const std::string binary = compile_cached(device.compiler(), state->plan.source(),
                                            device.properties().architecture, state->options.warn);
  const auto entered = device.enter();
  state->load(binary);
  state_ = std::move(state);
}

Program::~Program() {
  try {
    const auto entered = device_.enter();
    state_.reset();
  } catch (const Error&) {  // At exit the runtime may be gone, and its memory with it.
  }
}

void Program::run(const std::vector<Tensor>& inputs, const Allocate& allocate) {
  const std::lock_guard one_at_a_time(running_);
  State& state = *state_;
  state.bind(inputs);
  const Operand* refused = nullptr;
  std::string refusal;
  for (size_t index = 0; index < state.graph.outputs.size(); ++index) {
    Operand& output = state.plan.operands[state.graph.outputs[index]];
    try {
      output.data = allocate(index, output.shape);  // It may enter the device.
      State::check_alignment(output);
    } catch (const OutputRefused& error) {
      if (refused && refused->first_stage <= output.first_stage) continue;
      refused = &output;
      refusal = text(output.name, ": ", error.what());
    }
  }
  const auto entered = device_.enter();
  if (refused) {
    state.explain_refusal(*refused);
    throw Error(refusal);
  }
  state.execute();
  state.finish();
}

}  // namespace kvfuse::gpu

#include "runtime/plan/program.h"

#include <chrono>
#include <utility>

#include "runtime/plan/arena.h"

namespace kvfuse::gpu {
namespace {

constexpr size_t kMostRememberedSteps = 32;
constexpr uintptr_t kVectorBytes = 16;
constexpr int kTimedReplays = 3;

// What comes first in the memory that is zero between steps. The stages share the rest.
struct Flags {
  int failed;
  Progress progress;
};
constexpr int64_t kFlagBytes = aligned(sizeof(Flags));

using Home = Operand::Home;

bool wants_monokernel(const Device& device, const ProgramOptions& options) {
  if (options.monokernel != MonokernelUse::kAuto) return options.monokernel == MonokernelUse::kOn;
  const std::string reason = Monokernel::reason_to_skip(device.properties());
  if (!reason.empty()) options.inform("the monokernel is not used: " + reason);
  return reason.empty();
}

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
    for (const auto& stage : plan.stages)
      zero_bytes = std::max(zero_bytes, kFlagBytes + stage->zero_bytes());
    zeros = device.allocate(zero_bytes);
    device.clear(zeros.get(), zero_bytes);
    slots = FeedSlots(device, plan.slot_count);
    mapped = device.allocate_mapped(sizeof(Fault));
    *verdict().fault = {};
  }

  Flags* flags() const { return static_cast<Flags*>(zeros.get()); }
  Verdict verdict() const { return {&flags()->failed, static_cast<Fault*>(mapped.get())}; }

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
      if (operand.slot >= 0) slots.set(operand.slot, Step::slot_of(operand));
    }
    steps = 1;
    for (const auto& stage : plan.stages) stage->infer(), steps = std::max(steps, stage->steps());
  }

  // Everything that a captured step has baked in. The workspace's addresses follow from the shapes.
  void describe_step() {
    key = {steps > 1};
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
    scratch_offsets.resize(plan.stages.size());
    for (size_t stage = 0; stage < plan.stages.size(); ++stage) {
      if (plan.stages[stage]->steps() > 1)
        scratch_offsets[stage] = arena.take(plan.stages[stage]->scratch_bytes(), 0, SIZE_MAX);
    }
    for (size_t stage = 0; stage < plan.stages.size(); ++stage) {
      for (Operand* operand : made_by[stage])
        offsets.emplace_back(
            operand, arena.take(std::max<int64_t>(operand->bytes(), operand->least_bytes), stage,
                                operand->last_stage));
      if (plan.stages[stage]->steps() == 1)
        scratch_offsets[stage] = arena.take(plan.stages[stage]->scratch_bytes(), stage, stage);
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

  // A Python logger needs the GIL, which a thread that waits to enter the device may hold.
  void log_later(const Warn& log, std::string message) {
    unlogged.emplace_back(&log, std::move(message));
  }

  Blas* blas() {
    if (!options.use_blas || device.blas()) return options.use_blas ? device.blas() : nullptr;
    options.use_blas = false;
    log_later(options.warn, text(device.blas_problem(), ", so prompts run on slower kernels"));
    return nullptr;
  }

  void launch(size_t stage_count, std::vector<Recorded>* recorded = nullptr) {
    Step step{device,    [&] { return recorded ? nullptr : blas(); },  recorded, slots, steps > 1,
              verdict(), static_cast<char*>(zeros.get()) + kFlagBytes, nullptr};
    for (size_t stage = 0; stage < stage_count; ++stage) {
      step.scratch = static_cast<char*>(workspace.get()) + scratch_offsets[stage];
      plan.stages[stage]->launch(step);
    }
  }

  // A step that is run again from its first inputs only writes the same again.
  double seconds_of(const Owned& step) {
    std::chrono::duration<double> shortest = std::chrono::hours(1);
    for (int replay = 0; replay < kTimedReplays; ++replay) {
      const auto start = std::chrono::steady_clock::now();
      device.replay(step);
      finish();
      shortest = std::min<decltype(shortest)>(shortest, std::chrono::steady_clock::now() - start);
      slots.upload(device);
    }
    return shortest.count();
  }

  Owned capture() {
    place();
    Owned separate = device.capture([&] { launch(plan.stages.size()); });
    if (!monokernel) return separate;
    std::vector<Recorded> launches;
    launch(plan.stages.size(), &launches);
    std::string reason = Monokernel::reason_to_decline(launches);
    const bool is_forced = options.monokernel == MonokernelUse::kOn;
    if (reason.empty()) {
      Owned single = monokernel->capture(launches, verdict(), &flags()->progress);
      if (is_forced || seconds_of(single) < seconds_of(separate)) return single;
      reason = "the separate kernels are faster";
    }
    log_later(is_forced ? options.warn : options.inform,
              "the monokernel declines a step: " + reason);
    return separate;
  }

  // A step is captured the second time that it is seen: most prompts' shapes never come again.
  void execute() {
    describe_step();
    auto known = std::find_if(remembered.begin(), remembered.end(),
                              [&](const Remembered& step) { return step.key == key; });
    if (known == remembered.end()) {
      place();
      launch(plan.stages.size());
      known = remembered.insert(remembered.begin(), {key, nullptr});
      if (remembered.size() > kMostRememberedSteps) remembered.pop_back();
      if (steps == 1) return;
      finish();
      slots.upload(device);  // the replays start over
    }
    remembered.splice(remembered.begin(), remembered, known);
    if (!known->graph) known->graph = capture();
    for (int64_t step = 0; step < steps; ++step) device.replay(known->graph);
  }

  void finish() {
    device.synchronise();
    const Fault fault = std::exchange(*verdict().fault, {});
    if (fault.kind != FaultKind::kNone) device.clear(zeros.get(), zero_bytes);
    raise_if(fault);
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
  FeedSlots slots;
  std::optional<Monokernel> monokernel;
  int64_t workspace_bytes = 0, zero_bytes = 0, steps = 1;
  std::vector<Owned> constants;
  std::vector<int64_t> scratch_offsets, key;
  std::list<Remembered> remembered;  // the latest first
  std::vector<std::pair<const Warn*, std::string>> unlogged;
};

Program::Program(Device& device, Subgraph graph, ProgramOptions options) : device_(device) {
  auto state = std::make_unique<State>(device, std::move(graph), std::move(options));
  const auto compile = [&](const std::string& source) {
    return compile_cached(device.compiler(), source, device.properties().architecture,
                          state->options.warn);
  };
  const std::string binary = compile(state->plan.source());
  std::string monokernel;
  try {
    if (wants_monokernel(device, state->options))
      monokernel = compile(state->plan.monokernel_source());
  } catch (const Error& error) {
    if (state->options.monokernel == MonokernelUse::kOn) throw;
    state->options.warn(text("the monokernel is not used: ", error.what()));
  }
  const auto entered = device.enter();
  state->load(binary);
  if (!monokernel.empty()) state->monokernel.emplace(device, monokernel);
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
      if (output.slot >= 0) state.slots.set(output.slot, Step::slot_of(output));
    } catch (const OutputRefused& error) {
      if (refused && refused->first_stage <= output.first_stage) continue;
      refused = &output;
      refusal = text(output.name, ": ", error.what());
    }
  }
  {
    const auto entered = device_.enter();
    state.slots.upload(device_);
    if (refused) {
      state.explain_refusal(*refused);
      throw Error(refusal);
    }
    try {
      state.execute();
    } catch (...) {
      state.finish();  // what was launched must not outlive its buffers, nor fail the next run
      throw;
    }
    state.finish();
  }
  for (const auto& [log, message] : std::exchange(state.unlogged, {})) (*log)(message);
}

}  // namespace kvfuse::gpu

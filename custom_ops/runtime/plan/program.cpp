#include "runtime/plan/program.h"

#include <future>
#include <set>
#include <utility>

#include "runtime/plan/replayer.h"
#include "runtime/trust/check.h"

namespace kvfuse::gpu {
namespace {

bool can_repeat(const Builder& plan, size_t stage_count) {
  return std::all_of(plan.stages.begin(), plan.stages.begin() + stage_count,
                     [](const auto& stage) { return stage->is_repeatable(); });
}

std::vector<Module> compile(const Device& device, const Sources& sources, const Warn& warn) {
  return compile_cached(device.compiler(), sources, device.properties().architecture, warn);
}

// Empty if it is not used.
std::string compile_monokernel(const Device& device, const Builder& plan,
                               const ProgramOptions& options) {
  if (options.monokernel == Use::kOff) return "";
  const auto binary = [&] {
    return compile(device, plan.monokernel_sources(), options.warn).front().binary;
  };
  if (options.monokernel == Use::kOn) return binary();
  const std::string reason = can_repeat(plan, plan.stages.size())
                                 ? Monokernel::reason_to_skip(device.properties())
                                 : "a step cannot run twice, so it cannot be timed";
  try {
    if (reason.empty()) return binary();
  } catch (const Error& error) {
    options.warn(text("the monokernel is not used: ", error.what()));
    return "";
  }
  options.inform("the monokernel is not used: " + reason);
  return "";
}

}  // namespace

struct Program::State {
  State(Device& gpu, Subgraph subgraph, ProgramOptions program_options)
      : device(gpu),
        graph(std::move(subgraph)),
        options(std::move(program_options)),
        checked(options),
        plan(graph, device.properties()) {
    checked.warn = deferred(options.warn), checked.inform = deferred(options.inform);
    gpu::plan(plan);
  }

  void upload() {
    const auto entered = device.enter();
    constants = upload_constants(device, device.stream(), plan);
    device.stream().synchronise();
    for (Value& value : graph.values) value.tensor.data = nullptr;  // ORT frees it
  }

  void load(const std::vector<Module>& modules, const std::string& monokernel) {
    const auto entered = device.enter();
    const Stream stream = device.stream();
    launcher.emplace(device, plan, options.use_blas, checked.warn);
    launcher->load(modules);
    binder.emplace(plan, launcher->slots());
    std::optional<Monokernel> single;
    if (!monokernel.empty()) single.emplace(device, monokernel);
    checked.graphs =
        check_known_answers(device, plan, *launcher, single ? &*single : nullptr, checked);
    replayer.emplace(device, plan, *launcher, checked.graphs, checked.warn);
    const bool is_timed = options.monokernel == Use::kAuto;
    if (single)
      replayer->offer(std::move(*single), is_timed, is_timed ? checked.inform : checked.warn);
    stream.synchronise();  // steps may come on a stream that does not wait for this one
  }

  // Readies what the first stages of the bound step launch. Others may use the device while it
  // compiles.
  void meet_demands(const Stream& stream, size_t stage_count,
                    std::unique_lock<std::mutex>& entered) {
    std::vector<Demand> demands;
    std::set<KernelUse> wanted;
    std::set<const Kernel*> unloaded;
    for (size_t stage = 0; stage < stage_count; ++stage) {
      Demand unmet = launcher->demand_of(stream, stage);
      for (KernelUse use : std::exchange(unmet.uses, {})) {
        use.hands_over &= stage_count == plan.stages.size();
        if (!ready.count(use) && wanted.insert(use).second) unmet.uses.push_back(use);
        if (!use.kernel->handle) unloaded.insert(use.kernel);
      }
      if (!unmet.uses.empty()) demands.push_back(std::move(unmet));
    }
    if (demands.empty()) return;
    if (!unloaded.empty()) {
      const Sources sources = plan.sources([&](const Kernel& one) { return unloaded.count(&one); });
      entered.unlock();
      const std::vector<Module> modules = compile(device, sources, checked.warn);
      entered = device.enter();
      launcher->load(modules);
    }
    binder->lend([&] {
      const Use graphs = check_demands(device, plan, *launcher, demands, checked);
      if (graphs != std::exchange(checked.graphs, graphs)) replayer->stop_replaying();
    });
    ready.merge(wanted);
  }

  // A Python logger needs the GIL, which a thread that waits to enter the device may hold.
  Warn deferred(const Warn& log) {
    return [this, &log](const std::string& message) { unlogged.emplace_back(&log, message); };
  }

  void log_deferred() {
    for (const auto& [log, message] : std::exchange(unlogged, {})) (*log)(message);
  }

  // The stages before a refused output let its own name the row at fault. But the caller may send
  // the step again, so they run only if they can be repeated.
  [[noreturn]] void refuse(const Stream& stream, const Refusal& refusal) {
    const size_t stage = refusal.output->first_stage;
    if (can_repeat(plan, stage)) {
      replayer->enqueue_part(stream, stage);
      launcher->wait(stream);
      plan.stages[stage]->explain_refusal(device, *refusal.output);
    }
    throw Error(refusal.message);
  }

  Device& device;
  Subgraph graph;
  ProgramOptions options, checked;  // the second with deferred logs, and the graphs that are safe
  Builder plan;
  std::vector<Owned> constants;
  std::optional<Launcher> launcher;
  std::optional<Binder> binder;
  std::optional<Replayer> replayer;
  std::set<KernelUse> ready;  // of those that demands have named
  std::vector<std::pair<const Warn*, std::string>> unlogged;
};

Program::Program(Device& device, Subgraph graph, ProgramOptions options) : device_(device) {
  auto state = std::make_unique<State>(device, std::move(graph), std::move(options));
  // Neither the monokernel's compile nor the weights' upload waits for the other kernels.
  const auto when = device.compiler().is_concurrent() ? std::launch::async : std::launch::deferred;
  const Sources sources = state->plan.sources(
      [&](const Kernel& kernel) { return state->options.compiles_all || !kernel.is_on_demand; });
  auto compiling = std::async(when, compile, std::cref(device), sources, state->checked.warn);
  const std::string monokernel = compile_monokernel(device, state->plan, state->options);
  state->upload();
  state->load(compiling.get(), monokernel);
  state->log_deferred();
  state_ = std::move(state);
}

Program::~Program() {
  try {
    const auto entered = device_.enter();
    state_.reset();
  } catch (const Error&) {  // At exit the runtime may be gone, and its memory with it.
  }
}

const Builder& Program::plan() const { return state_->plan; }

Program::Enqueued Program::enqueue(const Stream& stream, const std::vector<Tensor>& inputs,
                                   const Allocate& allocate) {
  require(enqueuer_ != std::this_thread::get_id(), "the step before has not been finished");
  std::unique_lock turn(one_at_a_time_);
  State& state = *state_;
  state.binder->bind_inputs(device_, stream, inputs);
  const auto refusal = state.binder->bind_outputs(allocate);
  auto entered = device_.enter();
  if (refusal || !state.replayer->has_seen(stream)) {
    const size_t stages = refusal ? refusal->output->first_stage : state.plan.stages.size();
    state.meet_demands(stream, stages, entered);
  }
  try {
    if (refusal) state.refuse(stream, *refusal);
    state.replayer->enqueue(stream);
  } catch (...) {
    // What was launched must not outlive its buffers, nor fail the next step.
    state.launcher->wait(stream);
    throw;
  }
  return {*this, stream, std::move(turn)};
}

Program::Enqueued::Enqueued(Program& program, Stream stream, std::unique_lock<std::mutex> turn)
    : program_(program), stream_(stream), turn_(std::move(turn)) {
  program_.enqueuer_ = std::this_thread::get_id();
}

Program::Enqueued::~Enqueued() {
  try {
    if (turn_) finish();
  } catch (const std::exception&) {
  }
}

void Program::Enqueued::finish() {
  const std::unique_lock turn = std::move(turn_);
  require(turn.owns_lock(), "the step has been finished already");
  program_.enqueuer_ = std::thread::id();
  State& state = *program_.state_;
  {
    const auto entered = program_.device_.enter();
    state.launcher->wait(stream_);
  }
  state.log_deferred();
}

}  // namespace kvfuse::gpu

#include "runtime/plan/launcher.h"

#include <utility>

#include "runtime/device/blas.h"

namespace kvfuse::gpu {
namespace {

// What comes first in the memory that is zero between steps. The stages share the rest.
struct Flags {
  int failed;
  Progress progress;
};
constexpr int64_t kFlagBytes = aligned(sizeof(Flags));

}  // namespace

Launcher::Launcher(Device& device, Builder& plan, bool use_blas, Warn warn)
    : device_(device),
      plan_(plan),
      use_blas_(use_blas),
      warn_(std::move(warn)),
      fault_(device.allocate_mapped(sizeof(Fault))),
      slots_(device, plan.slot_count) {
  for (const auto& stage : plan.stages)
    zero_bytes_ = std::max(zero_bytes_, kFlagBytes + stage->zero_bytes());
  zeros_ = device.allocate(zero_bytes_);
  device.stream().clear(zeros_.get(), zero_bytes_);
  *verdict().fault = {};
}

void Launcher::load(const std::vector<Module>& modules) {
  for (const Module& module : modules) {
    const Owned& loaded = modules_.emplace_back(device_.load_module(module.binary));
    for (const size_t number : module.kernels) {
      Kernel& kernel = plan_.kernels[number];
      kernel.handle =
          device_.find_kernel(loaded, kernel.name, kernel.shared_bytes, kernel.shared_percent);
    }
  }
}

// A recording has no BLAS, so it holds the kernels that would stand in for one.
Demand Launcher::demand_of(const Stream& stream, size_t stage) {
  std::vector<Recorded> launches;
  Step step = step_into(launches);
  bool wants_blas = false;
  step.blas = [&]() -> Blas* { return wants_blas = true, nullptr; };
  step.is_alone = true;
  plan_.stages[stage]->launch(step);
  Demand demand{stage, 0, {}};
  const auto is_on_demand = [](const Recorded& launch) { return launch.kernel->is_on_demand; };
  if (std::none_of(launches.begin(), launches.end(), is_on_demand) &&
      !plan_.stages[stage]->arranges_for_demand())
    return demand;
  if (wants_blas && blas(stream, stream)) return demand;
  const Shape& input = plan_.operands[plan_.nodes_of_stage[stage][0]->input(0)].shape;
  demand.rows = input.elements() / input.last();
  const bool hands_over = plan_.operands[plan_.result_of(stage)].is_arranged_for_taker();
  for (const Recorded& launch : launches)
    demand.uses.push_back({launch.kernel, launch.path, hands_over});
  return demand;
}

Verdict Launcher::verdict() const {
  return {&static_cast<Flags*>(zeros_.get())->failed, static_cast<Fault*>(fault_.get())};
}

Progress* Launcher::progress() const { return &static_cast<Flags*>(zeros_.get())->progress; }

void Launcher::place(const std::function<void()>& before_moving) {
  workspace_.place(device_, plan_, before_moving);
}

// The BLAS of the stream that will run the step, sending its work to `target`.
Blas* Launcher::blas(const Stream& stream, const Stream& target) {
  if (!use_blas_) return nullptr;
  auto& found = stream.handle() == device_.stream().handle() ? shared_blas_ : own_blas_;
  try {
    if (!found) found = device_.blas(stream);
  } catch (const Error& error) {
    use_blas_ = false;
    warn_(text(error.what(), ", so prompts run on slower kernels"));
    return nullptr;
  }
  found->send_to(target);
  return found.get();
}

Step Launcher::step_on(const Stream& stream, const Stream& target) {
  return {.stream = target,
          .blas = [this, stream, target] { return blas(stream, target); },
          .recorded = nullptr,
          .slots = slots_,
          .repeats = plan_.steps > 1,
          .verdict = verdict(),
          .zeros = static_cast<char*>(zeros_.get()) + kFlagBytes,
          .scratch = nullptr};
}

void Launcher::launch(Step step, size_t stage_count) {
  step.is_whole = stage_count == plan_.stages.size();
  for (size_t stage = 0; stage < stage_count; ++stage) {
    step.scratch = workspace_.scratch(stage);
    plan_.stages[stage]->launch(step);
  }
}

void Launcher::launch(const Stream& stream, size_t stage_count) {
  launch(step_on(stream, stream), stage_count);
}

void Launcher::launch_for(const Stream& stream, const Stream& target) {
  launch(step_on(stream, target), plan_.stages.size());
}

Step Launcher::step_into(std::vector<Recorded>& launches) {
  Step step = step_on(device_.stream(), device_.stream());
  step.blas = [] { return nullptr; };
  step.recorded = &launches;
  return step;
}

std::vector<Recorded> Launcher::record() {
  std::vector<Recorded> launches;
  launch(step_into(launches), plan_.stages.size());
  return launches;
}

void Launcher::reset(const Stream& stream) {
  stream.clear(zeros_.get(), zero_bytes_);
  stream.synchronise();  // the next step may come on another stream
  *verdict().fault = {};
}

void Launcher::wait(const Stream& stream) {
  stream.synchronise();
  const Fault fault = *verdict().fault;
  if (fault.kind == FaultKind::kNone) return;
  reset(stream);
  raise_if(fault);
}

}  // namespace kvfuse::gpu

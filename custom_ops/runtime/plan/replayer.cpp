#include "runtime/plan/replayer.h"

#include <chrono>
#include <utility>

namespace kvfuse::gpu {
namespace {

constexpr size_t kMostRememberedSteps = 128;
constexpr int kTimedReplays = 3;

}  // namespace

void Replayer::offer(Monokernel monokernel, bool is_timed, Warn log) {
  monokernel_.emplace(std::move(monokernel));
  is_timed_ = is_timed;
  log_ = std::move(log);
}

bool Replayer::has_seen(const Stream& stream) { return find_step(stream) != remembered_.end(); }

void Replayer::stop_replaying() {
  graphs_ = Use::kOff;
  remembered_.clear();
}

// If a state's present is another buffer, the steps after the first go on in that one.
void Replayer::enqueue(const Stream& stream) {
  launcher_.slots().upload(stream);
  const auto moves = [](const Operand& past) { return past.next && past.next->data != past.data; };
  if (plan_.steps == 1 || std::none_of(plan_.operands.begin(), plan_.operands.end(), moves))
    return enqueue_steps(stream, plan_.steps);
  enqueue_steps(stream, 1);
  for (Operand& past : plan_.operands) {
    if (!moves(past)) continue;
    require(past.home == Operand::Home::kInput && past.next->home == Operand::Home::kOutput,
            "several steps in one run need ", past.name,
            " as an input, and its present as an output");
    past.data = past.next->data;
  }
  separate_steps(stream);
  enqueue_steps(stream, plan_.steps - 1);
}

// A step is captured the second time that it is seen: most prompts' shapes never come again.
void Replayer::enqueue_steps(const Stream& stream, int64_t count) {
  int64_t done = 0;
  auto known = find_step(stream);
  if (known == remembered_.end()) {
    place();
    launcher_.launch(stream, plan_.stages.size());
    known = remembered_.insert(remembered_.begin(), {key_, nullptr});
    if (remembered_.size() > kMostRememberedSteps) remembered_.pop_back();
    if (++done == count) return;
  }
  remembered_.splice(remembered_.begin(), remembered_, known);
  if (done && is_timed_) {  // Timing starts from the first step's inputs, and ends with them.
    launcher_.wait(stream);
    launcher_.slots().upload(stream);
    done = 0;
  }
  if (!known->work || graphs_ == Use::kOff) place();
  if (!known->work) known->work = prepare(stream);
  for (; done < count; ++done) {
    if (done && graphs_ == Use::kOff) separate_steps(stream);
    known->work(stream);
  }
}

// A kernel trusts the step's inputs before the kernel before it has ended, and the last step's
// final kernel writes them. Kernels do not overlap across a graph's edge, or across a fill.
void Replayer::separate_steps(const Stream& stream) {
  if (device_.properties().overlaps_kernels) stream.clear(launcher_.progress(), sizeof(Progress));
}

void Replayer::enqueue_part(const Stream& stream, size_t stage_count) {
  launcher_.slots().upload(stream);
  place();
  launcher_.launch(stream, stage_count);
}

// By everything that a captured step has baked in. The workspace's addresses follow from the
// shapes, and the BLAS's from the stream.
std::list<Replayer::Remembered>::iterator Replayer::find_step(const Stream& stream) {
  if (std::exchange(reshapings_, plan_.reshapings) != plan_.reshapings) {
    key_.clear();
    for (const Operand& operand : plan_.operands) {
      if (operand.home == Operand::Home::kConstant) continue;
      key_.push_back(operand.shape.rank());
      key_.insert(key_.end(), operand.shape.begin(), operand.shape.end() - operand.is_only_fed());
    }
    shapes_in_key_ = key_.size();
  }
  key_.resize(shapes_in_key_);
  key_.insert(key_.end(), {plan_.steps > 1, reinterpret_cast<intptr_t>(stream.handle())});
  for (const auto* ids : {&plan_.graph().inputs, &plan_.graph().outputs}) {
    for (const ValueId id : *ids) {
      const Operand& operand = plan_.operands[id];
      if (operand.is_addressed) key_.push_back(reinterpret_cast<intptr_t>(operand.data));
    }
  }
  return std::find_if(remembered_.begin(), remembered_.end(),
                      [&](const Remembered& step) { return step.key == key_; });
}

void Replayer::place() {
  launcher_.place([&] {
    for (Remembered& step : remembered_) step.work = nullptr;
  });
}

Work Replayer::prepare(const Stream& stream) {
  Work separate =
      captured([this, stream](const Stream& target) { launcher_.launch_for(stream, target); });
  if (!monokernel_) return separate;
  const std::vector<Recorded> launches = launcher_.record();
  std::string reason = Monokernel::reason_to_decline(launches);
  if (reason.empty()) {
    Work single =
        captured(monokernel_->prepare(stream, launches, launcher_.verdict(), launcher_.progress()));
    if (!is_timed_ || seconds_of(single, stream) < seconds_of(separate, stream)) return single;
    reason = "the separate kernels are faster";
  }
  log_("the monokernel declines a step: " + reason);
  return separate;
}

// The same work as one replay, unless graphs are off or cannot be had.
Work Replayer::captured(const Work& work) {
  if (graphs_ == Use::kOff) return work;
  try {
    const auto graph = std::make_shared<Owned>(device_.capture(work));
    return [graph, owner_of_tables = work](const Stream& stream) { stream.replay(*graph); };
  } catch (const Error& error) {
    if (graphs_ == Use::kOn) throw;
    graphs_ = Use::kOff;
    warn_(
        text("a step could not be captured, so kernels are launched one by one, which is slower: ",
             error.what()));
    return work;
  }
}

double Replayer::seconds_of(const Work& work, const Stream& stream) {
  std::chrono::duration<double> shortest = std::chrono::hours(1);
  for (int replay = 0; replay < kTimedReplays; ++replay) {
    const auto start = std::chrono::steady_clock::now();
    work(stream);
    launcher_.wait(stream);
    shortest = std::min<decltype(shortest)>(shortest, std::chrono::steady_clock::now() - start);
    launcher_.slots().upload(stream);
  }
  return shortest.count();
}

}  // namespace kvfuse::gpu

#include "runtime/trust/check.h"

#include <chrono>
#include <iomanip>
#include <set>

#include "runtime/device/cache_files.h"
#include "runtime/device/kernel_headers.h"
#include "runtime/trust/chain.h"
#include "runtime/trust/kept_verdict.h"
#include "runtime/trust/trial.h"

namespace kvfuse::gpu {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// No question starts later. The next session asks the rest.
constexpr Seconds kTimeLimit(2);
constexpr int kChainReplays = 3;

// Between them they reach every kernel of a stage. Prompts, which load the BLAS, come last.
std::vector<StepShape> step_shapes(const Properties& gpu) {
  const int many = gpu.multiprocessors / 2 + 1;
  return {{1, 1},
          {2, 1},
          {2, 1, true, true},
          {1, 2, false},
          {2, 2},
          {2, 4},
          {1, 16},
          {2, 8},
          {1, 32},
          {1, 40},
          {4, 40},
          {16, 1},
          {64, 1},
          {2, 40},
          {3, 40},
          {16, 40},
          {many, 40},
          {1, 127},
          {many / 4 + 1, 128}};
}

// Smaller questions are quicker. An expert's choices are made up, so it may take more rows.
std::vector<StepShape> shapes_around(int64_t rows) {
  std::set<int64_t> counts{rows};
  for (int64_t count = 2; count < 4 * rows; count += 1 + count / 16) counts.insert(count);
  std::vector<StepShape> shapes;
  for (const int64_t count : counts) shapes.push_back({1, count});
  for (const int64_t count : counts) shapes.push_back({count, 1});
  return shapes;
}

// Null where the runtime cannot capture it; a step then falls back to launches by itself.
Work replay_of(Device& device, const Work& work) {
  try {
    const auto graph = std::make_shared<Owned>(device.capture(work));
    return [graph](const Stream& stream) { stream.replay(*graph); };
  } catch (const Error&) {
    return nullptr;
  }
}

class Check {
 public:
  Check(Device& device, Builder& plan, Launcher& launcher, Monokernel* monokernel,
        const ProgramOptions& options)
      : device_(device),
        plan_(plan),
        launcher_(launcher),
        monokernel_(monokernel),
        options_(options),
        of_replay_(device, "replay"),
        sources_(plan.sources([](const Kernel&) { return true; })) {}

  Use run() {
    std::string code = text(options_.use_blas, bool(monokernel_));
    for (const Definition& kernel : sources_.definitions) code += kernel.text;
    of_kernels_ = verdict_on(code);
    if (tries_replay() && !of_replay_.is_complete) try_chain();
    if (!of_kernels_.is_complete) try_kernels();
    return conclusion();
  }

  // Each use of a kernel has a verdict of its own, as any may come first. Hand-overs come last, as
  // their trials rely on the stages being right alone.
  Use run(const std::vector<Demand>& demands) {
    for (const bool hands_over : {false, true}) {
      for (const Demand& demand : demands) {
        for (const auto& [kernel, path, may_hand_over] : demand.uses) {
          if (hands_over && !may_hand_over) continue;
          of_kernels_ =
              verdict_on(text(hands_over, path, sources_.definitions[kernel->number].text));
          if (!of_kernels_.is_complete) try_kernel({kernel, path, hands_over}, demand);
          if (!of_kernels_.mistake.empty()) return conclusion();
        }
      }
    }
    return conclusion();
  }

 private:
  KeptVerdict verdict_on(const std::string& code) const {
    static const std::string headers = digest(all_kernel_headers());
    return {device_, text(options_.graphs != Use::kOff, sources_.macros, headers, code)};
  }

  Use conclusion() const {
    const std::string gpu = text(device_.properties().name, " with ", device_.backend().release());
    const auto verdict_in = [](const KeptVerdict& kept) {
      return text(". To check again, delete ", kept.path().native());
    };
    require(of_kernels_.mistake.empty(), gpu,
            " fails the known-answer check: ", of_kernels_.mistake,
            ". Please report it with the file from `kvfuse doctor --report FILE`",
            verdict_in(of_kernels_));
    if (options_.graphs == Use::kOff || of_replay_.mistake.empty()) return options_.graphs;
    const std::string problem =
        text("graph replay is wrong on ", gpu, " (", of_replay_.mistake, ")");
    require(options_.graphs != Use::kOn, problem, ", and the option graphs is on",
            verdict_in(of_replay_));
    options_.warn(text(problem, ", so kernels are launched one by one, which is slower",
                       verdict_in(of_replay_)));
    return Use::kOff;
  }

  bool tries_replay() const { return options_.graphs != Use::kOff && of_replay_.mistake.empty(); }

  static void condemn(KeptVerdict& verdict, const std::string& mistake) {
    verdict.mistake = mistake, verdict.is_complete = true;
    verdict.keep();
  }

  // A replay that fails, or makes a kernel refuse what it took when launched, is wrong too.
  template <class Judge>
  bool try_replay(const std::string& what, const Work& work, Judge mistake_of) {
    const Work replay = replay_of(device_, work);
    if (!replay) return false;
    std::string mistake;
    try {
      mistake = mistake_of(replay);
    } catch (const Error& error) {
      mistake = error.what();
    }
    if (!mistake.empty()) condemn(of_replay_, what + mistake);
    launcher_.reset(device_.stream());
    return true;
  }

  void try_chain() {
    Chain chain(device_, plan_);
    const Work work = [&](const Stream& target) { chain.launch(target); };
    if (const std::string mistake = chain.mistake_of(work, 1); !mistake.empty())
      return condemn(of_kernels_, text("the kernel chain is wrong: ", mistake));
    const auto judge = [&](const Work& replay) { return chain.mistake_of(replay, kChainReplays); };
    of_replay_.is_complete = try_replay("", work, judge);
    of_replay_.keep();
  }

  void try_kernels() {
    const std::vector<Operand> untouched = plan_.operands;
    const int passed_before = of_kernels_.passed;
    bool is_late = false;
    for (const StepShape& shape : step_shapes(device_.properties())) {
      for (size_t stage = 0; stage < plan_.stages.size() && !is_late; ++stage) {
        try {
          ask(stages_with(stage, shape), shape);
          if (const size_t giver = giver_to(stage); giver != stage && !of_kernels_.is_complete)
            ask({giver, stage}, shape);
        } catch (const Unfit& reason) {
          unfit_.emplace(stage, reason.what());
        }
        if (of_kernels_.is_complete) return;
        is_late = of_kernels_.passed > passed_before && Clock::now() - start_ > kTimeLimit;
      }
    }
    std::copy(untouched.begin(), untouched.end(), plan_.operands.begin());
    of_kernels_.is_complete = !is_late;
    of_kernels_.keep();
    report(is_late);
  }

  // With the fewest tokens that reach it.
  void try_kernel(const KernelUse& use, const Demand& demand) {
    const auto is_it = [&](const KernelUse& one) {
      return one.kernel == use.kernel && one.path == use.path && one.hands_over >= use.hands_over;
    };
    const auto is_loaded = [](const KernelUse& one) { return one.kernel->handle; };
    std::vector<size_t> stages{demand.stage};
    if (use.hands_over) stages.push_back(plan_.operands[plan_.result_of(demand.stage)].taker());
    std::string reason = "no question reaches it";
    for (const StepShape& shape : shapes_around(demand.rows)) {
      if (right_.count(use)) break;
      try {
        Question question(device_, plan_, nodes_of(stages), shape);
        Trial trial(device_, plan_, launcher_, question, stages);
        const auto own = demanded_by({demand.stage}), all = demanded_by(stages);
        if (std::none_of(own.begin(), own.end(), is_it) ||
            !std::all_of(all.begin(), all.end(), is_loaded))
          continue;
        trial.allocate();
        judge(trial, question.step);
        if (of_kernels_.is_complete) return;
      } catch (const Unfit& unfit) {
        reason = unfit.what();
        break;
      }
    }
    // The others that no such question reaches were checked alone as the session opened.
    const bool is_left_out = !right_.count(use) && (use.kernel->is_on_demand || use.hands_over);
    if (is_left_out)
      options_.inform(text("the known-answer check leaves out ", use.kernel->name, ": ", reason));
    of_kernels_.is_complete = !is_left_out;
    of_kernels_.keep();
  }

  void report(bool is_late) const {
    options_.inform(text("the known-answer check has passed ", of_kernels_.passed, " questions in ",
                         std::fixed, std::setprecision(2), Seconds(Clock::now() - start_).count(),
                         " s", is_late ? "; the next session goes on with it" : ""));
    for (const auto& [stage, reason] : unfit_) {
      const std::string& op = node_of(stage).op;
      if (!asked_stages_.count(stage) && op != "CheckOperands")  // which has no kernel
        options_.inform(text("the known-answer check leaves out a ", op, ": ", reason));
    }
  }

  // Two stages run together where the first may leave work to the second: one token's attention
  // its splits, or a convolution all of its own.
  std::vector<size_t> stages_with(size_t stage, const StepShape& shape) const {
    const auto is_handed_on = [&](ValueId id) {
      const Operand& operand = plan_.operands[id];
      if (operand.offer) return operand.offer->is_taken && shape.is_one_token();
      const Node* reader = plan_.only_reader(id);
      return reader && reader->op == "GatedDelta" && reader->input(0) == id &&
             operand.home == Operand::Home::kWorkspace &&
             node_of(operand.first_stage).op == "ShortConv";
    };
    const Node& node = node_of(stage);
    if (is_handed_on(node.outputs[0])) return {};
    if (is_handed_on(node.input(0))) return {plan_.operands[node.input(0)].first_stage, stage};
    return {stage};
  }

  // The projection that may arrange this stage's input, or else the stage itself. The two run
  // together as well as alone, as only some steps hand over.
  size_t giver_to(size_t stage) const {
    const Operand& input = plan_.operands[node_of(stage).input(0)];
    return stage && input.taker() == stage ? input.first_stage : stage;
  }

  const Node& node_of(size_t stage) const { return *plan_.nodes_of_stage[stage][0]; }

  std::vector<const Node*> nodes_of(const std::vector<size_t>& stages) const {
    std::vector<const Node*> nodes;
    for (const size_t stage : stages)
      nodes.insert(nodes.end(), plan_.nodes_of_stage[stage].begin(),
                   plan_.nodes_of_stage[stage].end());
    return nodes;
  }

  // As they are bound.
  std::vector<KernelUse> demanded_by(const std::vector<size_t>& stages) {
    std::vector<KernelUse> uses;
    for (const size_t stage : stages) {
      const Demand demand = launcher_.demand_of(device_.stream(), stage);
      uses.insert(uses.end(), demand.uses.begin(), demand.uses.end());
    }
    return uses;
  }

  // Only if the stages launch a kernel that no question has reached.
  void ask(const std::vector<size_t>& stages, const StepShape& shape) {
    Question question(device_, plan_, nodes_of(stages), shape);
    Trial trial(device_, plan_, launcher_, question, stages);
    asked_stages_.insert(stages.begin(), stages.end());
    const std::vector<KernelUse> demanded = demanded_by(stages);
    const auto is_on_demand = [](const KernelUse& use) { return use.kernel->is_on_demand; };
    if (std::any_of(demanded.begin(), demanded.end(), is_on_demand)) return;
    const std::vector<Recorded> launches = trial.record();
    if (trial.hands_over() && !plan_.operands[question.handed].is_arranged_for_taker()) return;
    bool is_new = false;
    for (const Recorded& launch : launches) {
      const KernelUse use{launch.kernel, launch.path, trial.hands_over()};
      is_new |= reached_.emplace(use, question.variant, trial.wants_blas()).second;
    }
    if (!is_new || ++asked_ <= of_kernels_.passed) return;
    trial.allocate();
    try {
      judge(trial, shape);
    } catch (const Unfit& reason) {
      options_.inform(
          text("the known-answer check leaves out a ", node_of(stages[0]).op, ": ", reason.what()));
    }
    of_kernels_.passed = asked_;
  }

  void judge(Trial& trial, const StepShape& shape) {
    std::vector<KernelUse> launched;
    const auto notice = [&](KernelUse use) {
      launched.push_back({use.kernel, use.path, trial.hands_over()});
    };
    std::string mistake;
    try {
      mistake = trial.mistake_of([&](const Stream& target) { trial.launch(target, notice); });
    } catch (const Unfit&) {
      throw;
    } catch (const Error& error) {  // It may pass, as a lack of memory does, so it is not kept.
      throw Error(text(suspects(launched), " failed in the known-answer check: ", error.what()));
    }
    if (!mistake.empty())
      return condemn(of_kernels_, text(suspects(launched), " is wrong: ", mistake));
    if (tries_replay()) {
      try_replay(
          names_of(launched) + ": ", [&](const Stream& target) { trial.launch(target); },
          [&](const Work& replay) { return trial.mistake_of(replay); });
    }
    if (monokernel_ && shape.is_one_token()) try_monokernel(trial, names_of(launched));
    right_.insert(launched.begin(), launched.end());
  }

  void try_monokernel(Trial& trial, const std::string& names) {
    const std::vector<Recorded> launches = trial.record();
    if (!Monokernel::reason_to_decline(launches).empty()) return;
    const std::string mistake = trial.mistake_of(monokernel_->prepare(
        device_.stream(), launches, launcher_.verdict(), launcher_.progress()));
    if (!mistake.empty())
      condemn(of_kernels_, text("the monokernel, which monokernel=off avoids, is wrong in ", names,
                                ": ", mistake));
  }

  static std::string names_of(const std::vector<KernelUse>& uses) {
    std::string names;
    for (const KernelUse& use : uses) {
      const std::string name =
          use.kernel ? use.kernel->name : "the BLAS's gemm (which blas=off avoids)";
      if (names.find(name) == names.npos) names += (names.empty() ? "" : " or ") + name;
    }
    return names;
  }

  // Those that have not given a right answer yet.
  std::string suspects(const std::vector<KernelUse>& launched) const {
    std::vector<KernelUse> unproven;
    std::copy_if(launched.begin(), launched.end(), std::back_inserter(unproven),
                 [&](const KernelUse& use) { return !right_.count(use); });
    return "the kernel " + names_of(unproven.empty() ? launched : unproven);
  }

  const Clock::time_point start_ = Clock::now();
  Device& device_;
  Builder& plan_;
  Launcher& launcher_;
  Monokernel* monokernel_;
  const ProgramOptions& options_;
  KeptVerdict of_replay_, of_kernels_;
  const Sources sources_;
  int asked_ = 0;
  // With the question's variant, and whether the BLAS would take its place.
  std::set<std::tuple<KernelUse, int, bool>> reached_;
  std::set<KernelUse> right_;
  std::set<size_t> asked_stages_;
  std::map<size_t, std::string> unfit_;
};

}  // namespace

Use check_known_answers(Device& device, Builder& plan, Launcher& launcher, Monokernel* monokernel,
                        const ProgramOptions& options) {
  if (!options.checks) return options.graphs;
  return Check(device, plan, launcher, monokernel, options).run();
}

Use check_demands(Device& device, Builder& plan, Launcher& launcher,
                  const std::vector<Demand>& demands, const ProgramOptions& options) {
  if (!options.checks) return options.graphs;
  return Check(device, plan, launcher, nullptr, options).run(demands);
}

}  // namespace kvfuse::gpu

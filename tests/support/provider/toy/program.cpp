// The real runtime around a plan whose step adds to a total, so that running one twice shows.
// tests/provider/test_program.py drives it.
#include "runtime/plan/program.h"

#include "runtime/device/inventory.h"
#include "runtime/trust/check.h"

namespace kvfuse {

void raise_if(const Fault& fault) { require(fault.kind == FaultKind::kNone, "a negative amount"); }

namespace gpu {

// The toy's op has no known answers.
Use check_known_answers(Device&, Builder&, Launcher&, Monokernel*, const ProgramOptions& options) {
  return options.graphs;
}
Use check_demands(Device&, Builder&, Launcher&, const std::vector<Demand>&,
                  const ProgramOptions& options) {
  return options.graphs;
}

namespace {

struct Settings {
  int is_repeatable, monokernel, threads, shared_bytes;
} settings;

struct Shared {
  long long total, amount;
}* shared;

constexpr ValueId kAmount = 1, kResult = 2;

// The amount's width is the number of steps.
class Count : public Stage {
 public:
  explicit Count(Builder& builder)
      : amount_(builder.feed(kAmount)),
        kernel_(builder.kernel(settings.shared_bytes ? "count_threads" : "count", "CountParams")) {
    kernel_->threads = settings.threads, kernel_->shared_bytes = settings.shared_bytes;
  }

  void infer() override {}
  int64_t steps() const override { return amount_.shape.last(); }
  bool is_repeatable() const override { return settings.is_repeatable || Stage::is_repeatable(); }

  void launch(const Step& step) const override {
    struct {
      Feed amount;
      long long* total;
      Verdict verdict;
    } params{step.feed(amount_), &shared->total, step.verdict};
    step.launch(kernel_, {1}, params);
  }

 private:
  const Operand& amount_;
  Kernel* kernel_;
};

class Result : public RepeatableStage {
 public:
  explicit Result(Builder& builder) { builder.write(kResult); }
  void infer() override {}
  void launch(const Step&) const override {}
  void explain_refusal(Device&, const Operand&) const override { throw Error("explained"); }
};

// With enough multiprocessors for `auto` to try the monokernel.
Device& device() {
  static Device* const made = [] {
    Device* const found = inventory().devices.at(0);
    Properties properties = found->properties();
    properties.multiprocessors = 16;
    const auto borrowed = [](auto& part) {
      auto* const pointer = const_cast<std::decay_t<decltype(part)>*>(&part);
      return std::shared_ptr<std::decay_t<decltype(part)>>(pointer, [](auto*) {});
    };
    return new Device(borrowed(found->backend()), borrowed(found->compiler()), properties);
  }();
  return *made;
}

std::unique_ptr<Program> program;
std::unique_ptr<Program::Enqueued> enqueued;
std::string logged;

template <class Body>
const char* error_of(Body body) {
  static std::string message;
  try {
    body();
    return nullptr;
  } catch (const Error& error) {
    return (message = error.what()).c_str();
  }
}

}  // namespace

void plan(Builder& builder) {
  builder.stages.push_back(std::make_unique<Count>(builder));
  builder.stages.push_back(std::make_unique<Result>(builder));
  builder.nodes_of_stage = {{&builder.graph().nodes[0]}, {}};
}

#pragma GCC visibility push(default)
extern "C" {

const char* toy_open(int is_repeatable, int monokernel, int threads, int shared_bytes) {
  return error_of([&] {
    settings = {is_repeatable, monokernel, threads, shared_bytes};
    if (!shared) {
      const auto entered = device().enter();
      shared = static_cast<Shared*>(device().allocate_mapped(sizeof *shared).release());
    }
    *shared = {}, logged.clear();
    Subgraph graph;
    for (const char* name : {"amount", "result"})
      graph.values.push_back({name, {DType::kInt64, {}}});
    graph.inputs = {kAmount}, graph.outputs = {kResult};
    graph.nodes.emplace_back().inputs = {kAmount};
    const Warn log = [](const std::string& message) { logged += message + '\n'; };
    ProgramOptions options;
    options.monokernel = Use(monokernel), options.warn = options.inform = log;
    program = std::make_unique<Program>(device(), graph, options);
  });
}

const char* toy_enqueue(Handle stream, int amount, int steps, int refuses) {
  return error_of([&] {
    shared->amount = amount;
    const Allocate allocate = [&](size_t, const Shape&) -> void* {
      if (refuses) throw OutputRefused("refused");
      return nullptr;
    };
    const Tensor input{DType::kInt64, {steps}, &shared->amount};
    enqueued.reset(new auto(program->enqueue(device().stream(stream), {input}, allocate)));
  });
}

const char* toy_finish() {
  return error_of([] { enqueued->finish(); });
}

// As ORT's allocator does.
void toy_enter_device() { device().enter().unlock(); }
void toy_drop_step() { enqueued.reset(); }
void toy_close() { enqueued.reset(), program.reset(); }
int toy_total() { return int(shared->total); }
const char* toy_log() { return logged.c_str(); }
}
#pragma GCC visibility pop

}  // namespace gpu
}  // namespace kvfuse

// A stage is one op, or a few fused ones: it works out its shapes and launches its kernels.
#pragma once

#include "runtime/plan/feed_slots.h"
#include "runtime/plan/kernel.h"
#include "runtime/plan/operand.h"

namespace kvfuse::gpu {

// What a stage may use while it launches.
struct Step {
  template <class Params>
  void launch(const Kernel* kernel, Grid grid, Params params, int path = 0) const {
    static_assert(sizeof params <= sizeof Launch::argument);
    if (notice) notice({kernel, path});
    if (!recorded) return stream.launch(kernel->handle, grid, kernel->block(), &params);
    recorded->push_back(
        {kernel, grid, {reinterpret_cast<const char*>(&params), sizeof params}, path});
  }

  Feed feed(const Operand& operand) const {
    return operand.slot < 0 ? Feed{nullptr, slot_of(operand)} : Feed{slots.live(operand.slot), {}};
  }
  static FeedSlot slot_of(const Operand& operand) {
    return {operand.data, operand.needs_host_value ? operand.host_value : operand.shape.last()};
  }

  // Whether the stages that make and take it both run, so that the first may arrange it.
  bool hands_over(const Operand& operand) const { return is_whole || &operand == handed; }

  // Whether it is stored in the order of the projection that reads it.
  bool is_in_order(const Operand& operand) const {
    return operand.order_offer && hands_over(operand) && operand.order_offer->holds();
  }

  // Of the run so far, if it makes several.
  const long long* steps_done() const { return repeats ? slots.steps_done() : nullptr; }

  Stream stream;
  std::function<Blas*()> blas;      // opens it on first use; null means our own tiles
  std::vector<Recorded>* recorded;  // if not null, launches only go there
  const FeedSlots& slots;
  bool repeats;
  Verdict verdict;
  char* zeros;                                      // the stage must leave them zero
  char* scratch;                                    // the stage's own, until the next stage
  std::function<void(KernelUse)> notice = nullptr;  // hears of each launch
  bool is_whole = false;                            // all stages run
  const Operand* handed = nullptr;  // in a trial of two stages, from the first to the second
  bool is_alone = false;            // the stages before have not run
};

class Stage {
 public:
  virtual ~Stage() = default;

  // Checks the inputs' shapes, and sets the outputs'.
  virtual void infer() = 0;
  virtual int64_t scratch_bytes() const { return 0; }
  // A later stage that still reads the scratch, or 0.
  virtual size_t last_scratch_reader() const { return 0; }
  virtual int64_t zero_bytes() const { return 0; }  // whatever the shapes
  // How often the whole step runs. A stage that asks for more keeps its scratch throughout.
  virtual int64_t steps() const { return 1; }
  virtual void launch(const Step& step) const = 0;
  virtual bool is_repeatable() const { return false; }
  // Whether it arranges the input of a kernel on demand, so that the two can be checked only then.
  virtual bool arranges_for_demand() const { return false; }

  // Throws a better message for an output that ORT refused, if there is one. Earlier stages have
  // run.
  virtual void explain_refusal(Device&, const Operand&) const {}
};

// One that only writes the same again if its step runs twice. Storing keys at their positions
// does; advancing a state in place does not, so the runtime never tries out such a step.
class RepeatableStage : public Stage {
 public:
  bool is_repeatable() const final { return true; }
};

}  // namespace kvfuse::gpu

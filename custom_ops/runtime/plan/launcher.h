// A plan's kernels, and the memory that its steps work in. Every call needs the device entered.
#pragma once

#include "runtime/device/kernel_cache.h"
#include "runtime/plan/workspace.h"

namespace kvfuse::gpu {

class Launcher {
 public:
  // Its memory is ready once the device's stream has been waited for.
  Launcher(Device& device, Builder& plan, bool use_blas, Warn warn);

  void load(const std::vector<Module>& modules);
  // Of a stage as it is bound, in a step on `stream`. It is empty unless it has or feeds a kernel
  // on demand.
  Demand demand_of(const Stream& stream, size_t stage);

  FeedSlots& slots() { return slots_; }
  Verdict verdict() const;
  Progress* progress() const;

  // Comes before each of the three below. `before_moving` is as in Workspace.
  void place(const std::function<void()>& before_moving);
  // Launches the first stages of one step.
  void launch(const Stream& stream, size_t stage_count);
  // Launches one step on `target`, which is `stream` or is being captured for a replay there.
  void launch_for(const Stream& stream, const Stream& target);
  std::vector<Recorded> record();

  // For whoever launches stages itself, and gives them their scratch. The second only records.
  Step step_on(const Stream& stream, const Stream& target);
  Step step_into(std::vector<Recorded>& launches);

  // Waits for the stream, and throws what the steps' checks have found.
  void wait(const Stream& stream);
  // Forgets whatever a step that went wrong has left behind.
  void reset(const Stream& stream);

 private:
  Blas* blas(const Stream& stream, const Stream& target);
  void launch(Step step, size_t stage_count);

  Device& device_;
  Builder& plan_;
  bool use_blas_;
  Warn warn_;
  std::shared_ptr<Blas> shared_blas_, own_blas_;  // for the device's stream, and for any other
  int64_t zero_bytes_ = 0;
  std::vector<Owned> modules_;
  Owned zeros_, fault_;
  FeedSlots slots_;
  Workspace workspace_;
};

}  // namespace kvfuse::gpu

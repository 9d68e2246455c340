// Remembers steps, and replays one that it has seen before. Every call needs the device entered.
#pragma once

#include <list>
#include <optional>

#include "runtime/plan/launcher.h"
#include "runtime/plan/monokernel.h"
#include "runtime/plan/options.h"

namespace kvfuse::gpu {

class Replayer {
 public:
  // `warn` hears of a capture that has failed, after which steps are launched.
  Replayer(Device& device, Builder& plan, Launcher& launcher, Use graphs, Warn warn)
      : device_(device),
        plan_(plan),
        launcher_(launcher),
        graphs_(graphs),
        warn_(std::move(warn)) {}

  // If `is_timed`, a step runs several times in both forms, so every stage must be repeatable.
  // `log` hears why a step does not take the monokernel.
  void offer(Monokernel monokernel, bool is_timed, Warn log);

  // Whether the plan has been launched as it is bound now.
  bool has_seen(const Stream& stream);
  // From now on, steps are launched.
  void stop_replaying();

  // Enqueues all the steps of the plan as it is bound.
  void enqueue(const Stream& stream);
  // Launches only the first stages of one step.
  void enqueue_part(const Stream& stream, size_t stage_count);

 private:
  struct Remembered {
    std::vector<int64_t> key;
    Work work;
  };

  void enqueue_steps(const Stream& stream, int64_t count);
  std::list<Remembered>::iterator find_step(const Stream& stream);
  void separate_steps(const Stream& stream);
  void place();
  Work prepare(const Stream& stream);
  Work captured(const Work& work);
  double seconds_of(const Work& work, const Stream& stream);

  Device& device_;
  Builder& plan_;
  Launcher& launcher_;
  Use graphs_;
  Warn warn_;
  std::optional<Monokernel> monokernel_;
  bool is_timed_ = false;
  Warn log_;
  std::vector<int64_t> key_;  // the shapes, as of `reshapings_`, and then the addresses
  size_t shapes_in_key_ = 0;
  int64_t reshapings_ = 0;
  std::list<Remembered> remembered_;  // the latest first
};

}  // namespace kvfuse::gpu

// Remembers steps, and replays one that it has seen before. Every call needs the device entered.
#pragma once

#include <list>
#include <optional>

#include "runtime/plan/launcher.h"
#include "runtime/plan/monokernel.h"

namespace kvfuse::gpu {

class Replayer {
 public:
  Replayer(const Builder& plan, Launcher& launcher) : plan_(plan), launcher_(launcher) {}

  // If `is_timed`, a step runs several times in both forms, so every stage must be repeatable.
  // `log` hears why a step does not take the monokernel.
  void offer(Monokernel monokernel, bool is_timed, Warn log);

  // Enqueues all the steps of the plan as it is bound.
  void enqueue(const Stream& stream);
  // Launches only the first stages of one step.
  void enqueue_part(const Stream& stream, size_t stage_count);

 private:
  struct Remembered {
    std::vector<int64_t> key;
    Owned graph;
  };

  void describe_step(const Stream& stream);
  void place();
  Owned capture(const Stream& stream);
  double seconds_of(const Owned& graph, const Stream& stream);

  const Builder& plan_;
  Launcher& launcher_;
  std::optional<Monokernel> monokernel_;
  bool is_timed_ = false;
  Warn log_;
  std::vector<int64_t> key_;
  std::list<Remembered> remembered_;  // the latest first
};

}  // namespace kvfuse::gpu

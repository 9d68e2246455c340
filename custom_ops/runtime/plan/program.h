// A claimed subgraph, compiled: it enqueues a step on a stream, and finishes it.
#pragma once

#include <atomic>
#include <thread>

#include "runtime/plan/binding.h"
#include "runtime/plan/options.h"

namespace kvfuse::gpu {

class Program {
 public:
  // A step on its way. Until it ends, which it must on the thread that enqueued it, the program
  // takes no other step. The device is free meanwhile.
  class [[nodiscard]] Enqueued {
   public:
    Enqueued(const Enqueued&) = delete;
    ~Enqueued();  // Waits for a step that was not finished, and drops its error.

    // Waits for the step, and throws what its checks have found.
    void finish();

   private:
    friend Program;
    Enqueued(Program& program, Stream stream, std::unique_lock<std::mutex> turn);

    Program& program_;
    Stream stream_;
    std::unique_lock<std::mutex> turn_;
  };

  // Uploads the constants, and compiles and checks every kernel that is not on demand.
  Program(Device& device, Subgraph graph, ProgramOptions options);
  ~Program();

  // Tensors are on the device, in the subgraph's order, and must stay until the step has ended. If
  // it throws, nothing is left on the stream. It waits for the stream only to read a bare
  // total_sequence_length, to time the monokernel, or to check a kernel that is on demand.
  Enqueued enqueue(const Stream& stream, const std::vector<Tensor>& inputs,
                   const Allocate& allocate);

  // Its operands are those of the latest step.
  const Builder& plan() const;

 private:
  struct State;

  Device& device_;
  std::mutex one_at_a_time_;
  std::atomic<std::thread::id> enqueuer_{};  // of the step that has not ended
  std::unique_ptr<State> state_;
};

}  // namespace kvfuse::gpu

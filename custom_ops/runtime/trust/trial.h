// A question put to a plan's stages on the device. It overwrites the plan's operands.
#pragma once

#include "runtime/plan/launcher.h"
#include "runtime/plan/monokernel.h"
#include "runtime/trust/question.h"

namespace kvfuse::gpu {

class Trial {
 public:
  // Throws Unfit if the stages refuse the question's shapes. It takes no memory yet.
  Trial(Device& device, Builder& plan, Launcher& launcher, Question& question,
        std::vector<size_t> stages);
  ~Trial();

  std::vector<Recorded> record();
  // After `record`, which gives them none.
  bool wants_blas() const { return wants_blas_; }
  // Whether one projection is to arrange the other's input.
  bool hands_over() const { return question_.handed != kOmitted; }
  // `notice` hears of each kernel that is launched, and of a null one for the BLAS.
  void launch(const Stream& target, const std::function<void(KernelUse)>& notice = nullptr);

  // Comes before all below.
  void allocate();
  // Runs `work` on fresh buffers, and says where its result is wrong; empty if it is right. Throws
  // Unfit if a kernel has refused the inputs.
  std::string mistake_of(const Work& work);

 private:
  int64_t place(char* memory);
  void launch_first(size_t count, Step step) const;
  void fetch_handed();
  void refresh();
  std::string mistake_in(ValueId id, const Question::Answer& answer);

  Device& device_;
  Builder& plan_;
  Launcher& launcher_;
  Question& question_;
  std::vector<size_t> stages_;
  bool wants_blas_ = false;
  int64_t bytes_ = 0;
  std::vector<char*> scratches_;  // one for each stage, as the second may read the first's
  Owned memory_;
};

}  // namespace kvfuse::gpu

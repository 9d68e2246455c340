// The known-answer check: a GPU earns trust before it answers. docs/gpus.md describes it.
#pragma once

#include "runtime/plan/launcher.h"
#include "runtime/plan/monokernel.h"
#include "runtime/plan/options.h"

namespace kvfuse::gpu {

// Both try a plan's own compiled kernels, unless their verdict is kept, and throw if one is wrong.
// They return the use of graphs that is safe, and need the device entered.

// Before any step. It leaves out what launches a kernel that is on demand.
Use check_known_answers(Device& device, Builder& plan, Launcher& launcher, Monokernel* monokernel,
                        const ProgramOptions& options);

// Before a step, whose kernels are loaded. It overwrites the operands.
Use check_demands(Device& device, Builder& plan, Launcher& launcher,
                  const std::vector<Demand>& demands, const ProgramOptions& options);

}  // namespace kvfuse::gpu

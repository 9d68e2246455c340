// The known-answer check: a GPU earns trust before it answers. docs/gpus.md describes it.
#pragma once

#include "runtime/plan/launcher.h"
#include "runtime/plan/monokernel.h"
#include "runtime/plan/options.h"

namespace kvfuse::gpu {

// Tries a plan's own compiled kernels, unless their verdict is kept. Throws if one is wrong.
// Returns the use of graphs that is safe. It needs the device entered, and comes before any step.
Use check_known_answers(Device& device, Builder& plan, Launcher& launcher, Monokernel* monokernel,
                        const ProgramOptions& options);

}  // namespace kvfuse::gpu

// Runs a block's threads as fibres.
#pragma once

#include <random>

#include "abi.h"

namespace simulator {

constexpr unsigned kMostThreads = 1024;

using Random = std::minstd_rand;

extern Machine machine;

// Runs the block that `machine` names. Throws if its threads diverge at a shuffle or a barrier.
void run_block(const Entry& entry, const void* argument, unsigned wave_size, Random& random);

}  // namespace simulator

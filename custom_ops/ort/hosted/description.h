// A kernel cannot see the graph, so a Program node describes its nodes in an attribute, which
// kvfuse/format/programs.py writes.
#pragma once

#include <istream>

#include "runtime/plan/subgraph.h"

namespace kvfuse::ort {

// Reads the next one. Its constants have shapes and no data. Throws if it is damaged.
gpu::Subgraph read_description(std::istream& words);

}  // namespace kvfuse::ort

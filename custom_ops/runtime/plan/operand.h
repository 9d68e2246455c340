// The tensors that stages read and write.
#pragma once

#include <functional>
#include <vector>

#include "hip/attention/params.h"
#include "shared/tensor.h"

namespace kvfuse::gpu {

class Builder;
struct Kernel;

// Attention's, to the one node that reads it: to leave the splits of a single token unmerged.
struct UnmergedOffer {
  void take(Builder& taker) { is_taken = true, on_taking(taker); }

  int heads, size;
  std::function<void(Builder&)> on_taking;
  bool is_taken = false;
  Unmerged launched{};
};

// A gate's or attention's, to the projection that alone reads it: to store the result in that one's
// order. The orders depend on the weights' format, and on the step's rows.
struct OrderOffer {
  bool holds() const { return wanted && wanted() == made() && made() != InputOrder::kAsDeclared; }

  int bits, run_chunks;  // if zero, the taker sets them
  std::function<InputOrder()> made, wanted;
  size_t stage = 0;  // of the taker
};

// A projection's, to a later one that normalises its output: to arrange that one's input as it adds
// its stripes up.
struct LinesOffer {
  std::string cell;  // the kernels' Cell
  // From the taker.
  const Kernel* kernel = nullptr;
  size_t stage = 0;
  int64_t row_bytes = 0;
  int fewest_rows = 0, most_rows = 0;  // of a step in which it reads lines
  std::function<NormInputs()> norm = nullptr;
  // From the last launch; null unless they were made.
  void* lines = nullptr;
};

// A tensor of the current step, and what the plan knows about it.
struct Operand : Tensor {
  // Then kernels find the size of its last axis on the device.
  bool is_only_fed() const { return slot >= 0 && !is_addressed && shape.rank(); }

  // The stage that has taken its OrderOffer or its LinesOffer, or 0.
  size_t taker() const {
    return order_offer ? order_offer->stage : lines_offer ? lines_offer->stage : 0;
  }
  // Whether a whole step makes that one's input, with the shapes of its own stage's last launch.
  bool is_arranged_for_taker() const {
    return order_offer ? order_offer->holds() : lines_offer && lines_offer->lines;
  }

  enum class Home { kWorkspace, kInput, kOutput, kConstant } home = Home::kWorkspace;
  std::string name;
  bool is_addressed = false;  // a kernel's argument holds its address
  int slot = -1;              // or a kernel finds its address in this FeedSlot
  int64_t host_value = 0;     // of a scalar that decides a shape
  bool needs_host_value = false;
  bool is_settled = false;  // its kernel ends before any later one starts
  size_t first_stage = 0, last_stage = 0;
  int64_t least_bytes = 0;  // of its place in the workspace
  // Of a present that is its past's buffer: the spans of all that this step writes to it.
  const Operand* written_spans = nullptr;
  const Operand* next = nullptr;  // of a state: its present, where a run's later steps find it
  UnmergedOffer* offer = nullptr;
  OrderOffer* order_offer = nullptr;
  LinesOffer* lines_offer = nullptr;
};

inline std::vector<Tensor> tensors(const std::vector<const Operand*>& operands) {
  std::vector<Tensor> result;
  result.reserve(operands.size());
  for (const Operand* operand : operands) result.push_back(*operand);
  return result;
}

constexpr int64_t aligned(int64_t bytes) { return ceil_div(bytes, 256) * 256; }

}  // namespace kvfuse::gpu

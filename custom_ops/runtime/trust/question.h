// Made-up inputs for some nodes of a plan, and what the nodes must make of them. The weights are
// the model's own. Nothing is computed or copied until it is asked for.
#pragma once

#include <map>
#include <set>

#include "runtime/plan/builder.h"
#include "runtime/trust/approximate.h"

namespace kvfuse::gpu {

// The nodes cannot take the made-up inputs, which says nothing of their kernels.
struct Unfit : Error {
  using Error::Error;
};

struct StepShape {
  int64_t batch, tokens;
  bool is_in_place = true;
  bool picks_rows = false;  // of larger caches, for the ops that locate a step

  bool is_one_token() const { return batch * tokens == 1; }
};

using Fill = std::function<double(int64_t index)>;

// Even about zero, with this standard deviation.
Fill noise(ValueId seed, double spread = 1);
inline Fill all(double number) {
  return [number](int64_t) { return number; };
}

class Question {
 public:
  struct Input {
    Shape shape;
    std::function<const std::vector<char>&()> bytes;  // null if only its shape is read
  };
  struct Answer {
    Shape shape;
    Elements elements;
    ValueId buffer;  // the input that it overwrites, or kOmitted
  };

  // Throws Unfit, also for an op or an input that the answers do not know.
  Question(Device& device, const Builder& plan, const std::vector<const Node*>& nodes,
           StepShape shape);
  Question(const Question&) = delete;

  const Builder& plan() const { return plan_; }
  const Operand& operand(ValueId id) const { return plan_.operands[id]; }
  const std::map<ValueId, Input>& inputs() const { return inputs_; }
  const std::map<ValueId, Answer>& answers() const { return answers_; }

  // A paged cache takes all the tokens in one row.
  Shape tokens_of_width(int64_t width) const {
    return is_paged_ ? Shape{1, step.batch * step.tokens, width}
                     : Shape{step.batch, step.tokens, width};
  }
  // Null if it is neither a constant, nor given or answered yet.
  const Shape* shape_of(ValueId id) const;

  // Each returns null for an omitted input. If its numbers are settled already, as a constant's
  // are, `numbers` returns those, and `indices` throws Unfit.
  Elements numbers(ValueId id, const Shape& shape, Fill fill);
  Elements numbers(ValueId id, const Shape& shape) { return numbers(id, shape, noise(id)); }
  Elements indices(ValueId id, const Shape& shape, Fill fill);
  void only_shape(ValueId id, const Shape& shape);
  Elements constant(ValueId id);
  std::vector<double> read_constant(ValueId id, int64_t first, int64_t count) const;

  void expect(ValueId id, const Shape& shape, Elements elements, ValueId buffer = kOmitted);

  const StepShape step;
  Rounding rounded;
  int variant = 0;  // a kernel is asked one question of each
  // What one projection hands to another would take all of the first's weights to work out. So the
  // second's answer starts from the device's own, as the first makes it alone in a Trial.
  ValueId handed = kOmitted;
  std::vector<char> handed_bytes;

 private:
  Device& device_;
  const Builder& plan_;
  bool is_paged_ = false;
  std::map<ValueId, Input> inputs_;
  std::map<ValueId, Answer> answers_;
  std::map<ValueId, Elements> known_;
  std::set<ValueId> considered_;  // by the latest node's answer
};

}  // namespace kvfuse::gpu

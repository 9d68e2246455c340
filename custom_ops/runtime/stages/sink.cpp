#include "runtime/stages/sink.h"

#include <cstring>

#include "shared/formula.h"

namespace kvfuse::gpu {
namespace {

static_assert(kMostPointwiseInputs <= kMostOperands);
constexpr int kMostSteps = 256;

std::string spell_argument(const FormulaStep::Argument& argument) {
  if (argument.source == argument.kInput) return Builder::instance("Term", argument.index);
  if (argument.source == argument.kStep)
    return Builder::instance("Term", kMostOperands + argument.index);
  int bits = 0;
  std::memcpy(&bits, &argument.number, sizeof bits);
  return Builder::instance("Number", bits);
}

// Nothing of the model's text reaches the source but the steps' known names, and numbers.
std::string spell_formula(const std::string& formula, int operand_count) {
  std::vector<std::string> steps;
  for (const FormulaStep& step : parse_formula(formula, operand_count)) {
    std::vector<std::string> words{text("steps::", step.name())};
    for (const auto& argument : step.arguments) words.push_back(spell_argument(argument));
    steps.push_back(Builder::instance("Step", words));
  }
  require(steps.size() <= kMostSteps, "its formula has ", steps.size(), " steps; the limit is ",
          kMostSteps);
  return Builder::instance("Formula", steps);
}

bool is_per_channel(const Operand& operand) {
  return operand.home == Operand::Home::kConstant && operand.shape.rank() == 1;
}

Operand& result(Builder& builder, ValueId id, bool is_stored) {
  return is_stored ? builder.write_activation(id) : builder.operands[id];
}

}  // namespace

Sink::Sink(Builder& builder, const std::vector<ValueId>& made, const Node* tail, bool is_stored)
    : output_(result(builder, tail ? tail->outputs[0] : made.at(0), is_stored)),
      form_(converting_to(output_.type)) {
  if (!tail) return;
  std::vector<std::string> sources;
  for (ValueId id : tail->inputs) {
    const int side = static_cast<int>(std::find(made.begin(), made.end(), id) - made.begin());
    const Operand* operand = size_t(side) < made.size() ? nullptr : &builder.read(id);
    operands_.push_back(operand);
    sources.push_back(operand ? Builder::instance("Loaded", operand->type, is_per_channel(*operand))
                              : Builder::instance("Made", side));
  }
  form_ = Builder::instance(
      "Sink", output_.type,
      spell_formula(tail->string("formula"), static_cast<int>(sources.size())), sources);
}

std::string Sink::converting_to(DType type) {
  return Builder::instance("Sink", type, text("Formula<>, Made<0>"));
}

void Sink::infer(const Shape& shape) {
  output_.shape = shape;
  for (const Operand* operand : operands_) {
    if (operand)
      expect_shape(operand->name.c_str(), *operand,
                   is_per_channel(*operand) ? Shape{shape.last()} : shape);
  }
}

SinkParams Sink::params() const {
  SinkParams params{output_.data, {}};
  for (size_t index = 0; index < operands_.size(); ++index)
    params.operands[index] = operands_[index] ? operands_[index]->data : nullptr;
  return params;
}

}  // namespace kvfuse::gpu

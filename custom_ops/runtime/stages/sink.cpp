#include "runtime/stages/sink.h"

#include <charconv>
#include <cstring>
#include <set>

namespace kvfuse::gpu {
namespace {

static_assert(kMostPointwiseInputs <= kMostOperands);
constexpr int kMostSteps = 256;

const std::set<std::string> kStepsByArity[] = {
    {},
    {"Identity", "Neg", "Abs", "Relu", "Sigmoid", "Tanh", "Erf", "Exp", "Log", "Sqrt", "Reciprocal",
     "Softplus"},
    {"Add", "Sub", "Mul", "Div", "Min", "Max", "Pow"}};

std::vector<std::string> split(const std::string& line, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(line);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

// Nothing of the model's text reaches the source but names from the lists above, and numbers.
std::string spell_formula(const std::string& formula, int operand_count) {
  std::map<std::string, int> terms;
  for (int index = 0; index < operand_count; ++index) terms[text('x', index)] = index;
  const auto spell_argument = [&](const std::string& word) {
    if (terms.count(word)) return Builder::instance("Term", terms[word]);
    float number = 0;
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
    require(error == std::errc() && end == word.data() + word.size(), "its formula has no term ",
            word);
    int bits = 0;
    std::memcpy(&bits, &number, sizeof bits);
    return Builder::instance("Number", bits);
  };
  std::vector<std::string> steps;
  for (const std::string& step : split(formula, ';')) {
    std::vector<std::string> words = split(step, ' ');
    const size_t arity = words.size() - 1;
    require(arity < std::size(kStepsByArity) && kStepsByArity[arity].count(words[0]),
            "its formula has the unknown step ", step);
    words[0] = "steps::" + words[0];
    std::transform(words.begin() + 1, words.end(), words.begin() + 1, spell_argument);
    terms[text('t', steps.size())] = kMostOperands + static_cast<int>(steps.size());
    steps.push_back(Builder::instance("Step", words));
  }
  require(!steps.empty() && steps.size() <= kMostSteps, "its formula has ", steps.size(),
          " steps; the limit is ", kMostSteps);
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

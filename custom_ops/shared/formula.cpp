#include "shared/formula.h"

#include <charconv>
#include <map>

#include "shared/tensor.h"

namespace kvfuse {
namespace {

using Argument = FormulaStep::Argument;

constexpr const char* kNames[] = {
    "Identity",   "Neg",      "Abs", "Relu", "Sigmoid", "Tanh", "Erf", "Exp", "Log", "Sqrt",
    "Reciprocal", "Softplus", "Add", "Sub",  "Mul",     "Div",  "Min", "Max", "Pow"};
static_assert(std::size(kNames) == FormulaStep::kPow + 1);

std::vector<std::string> split(const std::string& line, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(line);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

Argument number_in(const std::string& word) {
  float number = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
  require(error == std::errc() && end == word.data() + word.size(), "its formula has no term ",
          word);
  return {Argument::kNumber, 0, number};
}

}  // namespace

const char* FormulaStep::name() const { return kNames[kind]; }

std::vector<FormulaStep> parse_formula(const std::string& formula, int inputs) {
  std::map<std::string, Argument> terms;
  for (int index = 0; index < inputs; ++index)
    terms['x' + std::to_string(index)] = {Argument::kInput, index, 0};
  std::vector<FormulaStep> steps;
  for (const std::string& line : split(formula, ';')) {
    const std::vector<std::string> words = split(line, ' ');
    const auto name =
        std::find(std::begin(kNames), std::end(kNames), words.empty() ? "" : words[0]);
    require(name != std::end(kNames) && words.size() == (name - kNames < FormulaStep::kAdd ? 2 : 3),
            "its formula has the unknown step ", line);
    FormulaStep step{static_cast<FormulaStep::Kind>(name - kNames), {}};
    for (auto word = words.begin() + 1; word != words.end(); ++word)
      step.arguments.push_back(terms.count(*word) ? terms[*word] : number_in(*word));
    const int index = static_cast<int>(steps.size());
    terms['t' + std::to_string(index)] = {Argument::kStep, index, 0};
    steps.push_back(std::move(step));
  }
  require(!steps.empty(), "its formula has 0 steps");
  return steps;
}

}  // namespace kvfuse

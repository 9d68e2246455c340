// The formula of a Pointwise node, read and checked.
#pragma once

#include <string>
#include <vector>

namespace kvfuse {

struct FormulaStep {
  // In the order of their names in formula.cpp. Those from kAdd on take two arguments.
  enum Kind {
    kIdentity,
    kNeg,
    kAbs,
    kRelu,
    kSigmoid,
    kTanh,
    kErf,
    kExp,
    kLog,
    kSqrt,
    kReciprocal,
    kSoftplus,
    kAdd,
    kSub,
    kMul,
    kDiv,
    kMin,
    kMax,
    kPow,
  };
  struct Argument {
    enum { kInput, kStep, kNumber } source;
    int index;
    float number;
  };

  const char* name() const;

  Kind kind;
  std::vector<Argument> arguments;
};

std::vector<FormulaStep> parse_formula(const std::string& formula, int inputs);

}  // namespace kvfuse

// Embed, Norm, Project and Pointwise.
#include "runtime/trust/answers.h"
#include "runtime/trust/elements.h"
#include "shared/formula.h"

namespace kvfuse::gpu {
namespace {

using In = ops::Project;  // Embed's weight lies in the same places

constexpr int64_t kFreeWidth = 72;  // of a Pointwise that nothing else gives one

Row dense_row(const Question& question, const Node& node, int64_t row, int64_t width) {
  Row weights;
  for (const double weight : question.read_constant(node.input(In::kWeight), row * width, width))
    weights.push_back(question.rounded({weight}));
  return weights;
}

Row quantised_row(const Question& question, const Node& node, int64_t row, int64_t rows,
                  int64_t width) {
  const auto part = [&](int input) {
    const ValueId id = node.input(input);
    if (id == kOmitted) return std::vector<double>();
    const int64_t count = question.operand(id).shape.elements() / rows;
    return question.read_constant(id, row * count, count);
  };
  const auto codes = part(In::kWeight), scales = part(In::kScales), zeros = part(In::kZeroPoints);
  const int64_t bits = node.integer("bits"), block_size = node.integer("block_size");
  const auto code_in = [&](const std::vector<double>& bytes, int64_t index) {
    return bits == 8 ? unsigned(bytes[index]) : unsigned(bytes[index / 2]) >> index % 2 * 4 & 15;
  };
  const std::string format = node.attributes.count("format") ? node.string("format") : "int";
  const bool is_integer = format == "int", has_powers = format == "mxfp4";
  const bool zeros_are_codes = question.operand(node.input(In::kZeroPoints)).type == DType::kUint8;
  Row weights(width);
  for (int64_t first = 0, block = 0; first < width; first += block_size, ++block) {
    const Approximate scale =
        question.rounded({has_powers ? std::exp2(scales[block] - 127) : scales[block]});
    const double middle = 1 << (bits - 1);
    const double zero = zeros.empty()     ? middle
                        : zeros_are_codes ? code_in(zeros, block)
                                          : zeros[block];
    for (int64_t at = first; at < std::min(first + block_size, width); ++at) {
      const unsigned code = code_in(codes, at);
      // A kernel may scale the code and the zero point apart.
      const Approximate number =
          is_integer ? Approximate{code - zero, middle / 2 * question.rounded.precision}
                     : Approximate{(has_powers ? kFp4Format : kFp8Format).decode(code)};
      weights[at] = question.rounded(number * scale);
    }
  }
  return weights;
}

double step_of(FormulaStep::Kind kind, double a, double b) {
  switch (kind) {
    case FormulaStep::kIdentity: return a;
    case FormulaStep::kNeg: return -a;
    case FormulaStep::kAbs: return std::abs(a);
    case FormulaStep::kRelu: return std::max(a, 0.0);
    case FormulaStep::kSigmoid: return 1 / (1 + std::exp(-a));
    case FormulaStep::kTanh: return std::tanh(a);
    case FormulaStep::kErf: return std::erf(a);
    case FormulaStep::kExp: return std::exp(a);
    case FormulaStep::kLog: return std::log(a);
    case FormulaStep::kSqrt: return std::sqrt(a);
    case FormulaStep::kReciprocal: return 1 / a;
    case FormulaStep::kSoftplus: return std::log1p(std::exp(a));
    case FormulaStep::kAdd: return a + b;
    case FormulaStep::kSub: return a - b;
    case FormulaStep::kMul: return a * b;
    case FormulaStep::kDiv: return a / b;
    case FormulaStep::kMin: return std::min(a, b);
    case FormulaStep::kMax: return std::max(a, b);
    case FormulaStep::kPow: return std::pow(a, b);
  }
  return NAN;
}

Approximate take_step(FormulaStep::Kind kind, Approximate a, Approximate b) {
  const auto is_near_zero = [](Approximate x) { return std::abs(x.value) <= 2 * x.error; };
  const bool inverts =
      kind == FormulaStep::kReciprocal || (kind == FormulaStep::kPow && b.value < 0);
  if (kind == FormulaStep::kDiv ? is_near_zero(b) : inverts && is_near_zero(a)) return kAnything;
  return apply_to([kind](double x, double y) { return step_of(kind, x, y); }, a, b);
}

Approximate evaluate(const std::vector<FormulaStep>& steps, const Row& inputs, Rounding rounded) {
  using Argument = FormulaStep::Argument;
  Row results;
  const auto term = [&](const Argument& argument) {
    if (argument.source == Argument::kNumber) return Approximate{argument.number};
    return (argument.source == Argument::kInput ? inputs : results)[argument.index];
  };
  for (const auto& [kind, arguments] : steps)
    results.push_back(rounded(take_step(kind, term(arguments.front()), term(arguments.back()))));
  return results.back();
}

}  // namespace

std::function<const Row&(int64_t)> weight_rows(Question& question, const Node& node,
                                               int64_t stacked) {
  for (const int part : {In::kWeight, In::kScales, In::kZeroPoints})
    question.constant(node.input(part));
  const int64_t width = node.integer("in_features"), rows = stacked * node.integer("out_features");
  return remembered([=, &question, &node](int64_t row) {
    return node.input(In::kScales) ? quantised_row(question, node, row, rows, width)
                                   : dense_row(question, node, row, width);
  });
}

std::function<Row(int64_t)> input_rows(Question& question, const Node& node, int weight,
                                       int64_t width) {
  const Elements x = question.numbers(node.input(0), question.tokens_of_width(width));
  const Elements gain = question.constant(node.input(weight));
  const Elements bias = question.constant(node.input(weight + 1));
  return [=, &node, rounded = question.rounded](int64_t index) {
    Row row = row_of(x, index * width, width);
    for (Approximate& number : row) number = rounded(number);
    if (!gain) return row;
    return normalised(row, gain, bias, node.string("norm") == "layer", node.real("epsilon"),
                      rounded);
  };
}

Row normalised(Row x, const Elements& weight, const Elements& bias, bool is_centred, double epsilon,
               Rounding rounded) {
  Sum total;
  for (const Approximate number : x) total.add(number);
  const Approximate share{1.0 / x.size()};
  const Approximate mean = is_centred ? total.result() * share : Approximate{};
  Sum squares;
  for (Approximate& number : x) number = number - mean, squares.add(number * number);
  const auto inverse_root = [&](double square, double) { return 1 / std::sqrt(square + epsilon); };
  const Approximate scale = apply_to(inverse_root, squares.result() * share);
  for (size_t at = 0; at < x.size(); ++at)
    x[at] = rounded(x[at] * scale * weight(at)) + (bias ? rounded(bias(at)) : Approximate{});
  return x;
}

void pose_embed(Question& question, const Node& node) {
  const int64_t width = node.integer("in_features"), offset = node.integer("offset");
  const int64_t rows = node.integer("out_features");
  const auto row_of_token = [=](int64_t token) { return rows - 1 - token * 7919 % rows; };
  question.indices(node.input(ops::Embed::kIds), {question.step.batch, question.step.tokens},
                   [=](int64_t token) { return row_of_token(token) - offset; });
  question.expect(node.outputs[0], question.tokens_of_width(width),
                  [=, weights = weight_rows(question, node)](int64_t at) {
                    return weights(row_of_token(at / width))[at % width];
                  });
}

void pose_norm(Question& question, const Node& node) {
  const int64_t width = question.operand(node.input(ops::Norm::kWeight)).shape.last();
  question.expect(node.outputs[0], question.tokens_of_width(width),
                  by_rows(width, input_rows(question, node, ops::Norm::kWeight, width)));
}

void pose_permute(Question& question, const Node& node) {
  const ValueId order_id = node.input(ops::Permute::kOrder);
  const int64_t width = question.operand(order_id).shape.elements();
  const Elements x =
      question.numbers(node.input(ops::Permute::kX), question.tokens_of_width(width));
  question.expect(node.outputs[0], question.tokens_of_width(width),
                  [=, order = question.constant(order_id)](int64_t at) {
                    const int64_t from = int64_t(order(at % width).value);
                    return from >= 0 && from < width ? x(at - at % width + from) : kAnything;
                  });
}

void pose_project(Question& question, const Node& node) {
  const auto x =
      remembered(input_rows(question, node, In::kNormWeight, node.integer("in_features")));
  const auto weights = weight_rows(question, node);
  const Elements bias = question.constant(node.input(In::kBias));
  const std::vector<int64_t> widths = node.integers("widths");
  const Rounding rounded = question.rounded;
  int64_t first = 0;
  for (size_t part = 0; part < widths.size(); first += widths[part++]) {
    const int64_t width = widths[part];
    question.expect(node.outputs[part], question.tokens_of_width(width), [=](int64_t at) {
      const int64_t column = first + at % width;
      const Approximate product = rounded(dot(x(at / width), weights(column)));
      return bias ? rounded(product + bias(column)) : product;
    });
  }
}

void pose_pointwise(Question& question, const Node& node) {
  Shape shape = question.tokens_of_width(kFreeWidth);
  for (const ValueId id : node.inputs) {
    const Shape* known = question.shape_of(id);
    if (known) shape = known->rank() == 1 ? shape.with(shape.rank() - 1, known->last()) : *known;
  }
  std::vector<Elements> inputs;
  for (const ValueId id : node.inputs) {
    if (question.plan().value(id).is_constant && question.operand(id).shape.rank() == 1) {
      inputs.push_back([channels = question.constant(id), width = shape.last()](int64_t at) {
        return channels(at % width);
      });
    } else {
      inputs.push_back(question.numbers(id, shape));
    }
  }
  const auto steps = parse_formula(node.string("formula"), static_cast<int>(inputs.size()));
  question.expect(node.outputs[0], shape, [inputs, steps, rounded = question.rounded](int64_t at) {
    Row terms;
    for (const Elements& input : inputs) terms.push_back(input(at));
    return evaluate(steps, terms, rounded);
  });
}

}  // namespace kvfuse::gpu

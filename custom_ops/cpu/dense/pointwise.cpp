#include "cpu/dense/ops.h"

namespace kvfuse::cpu {
namespace {

using Argument = FormulaStep::Argument;

constexpr int64_t kPiece = 512;  // elements, so that every step's result stays in the nearest cache

// An input that is smaller than the result repeats.
void read_repeating(const Tensor& input, int64_t first, int64_t count, float* to,
                    const DenseLoops& loops) {
  const int64_t period = input.shape.elements();
  for (int64_t at = first % period, taken; count > 0; count -= taken, to += taken, at = 0) {
    taken = std::min(count, period - at);
    loops.to_float(input.type, element(input, at), to, taken);
  }
}

}  // namespace

void pointwise(const std::vector<FormulaStep>& steps, const Inputs& inputs, const Tensor& output,
               const DenseLoops& loops, const ParallelFor& parallel_for) {
  for (const Tensor& input : inputs) {
    require(input.shape == output.shape || input.shape == Shape{output.shape.last()},
            "an input of Pointwise has shape ", input.shape, ", and the first ", output.shape);
  }
  const int64_t elements = output.shape.elements();
  each_range(ceil_div(elements, kPiece), kPiece, parallel_for, [&](int64_t piece, int64_t end) {
    float* const read = thread_scratch((inputs.size() + steps.size() + 2) * kPiece);
    float* const results = read + inputs.size() * kPiece;
    float* const numbers = results + steps.size() * kPiece;
    for (; piece < end; ++piece) {
      const int64_t first = piece * kPiece, count = std::min(kPiece, elements - first);
      for (size_t index = 0; index < inputs.size(); ++index)
        read_repeating(inputs[index], first, count, read + index * kPiece, loops);
      float* result = results;
      for (const FormulaStep& step : steps) {
        const float* arguments[2] = {};
        for (size_t side = 0; side < step.arguments.size(); ++side) {
          const auto [source, index, number] = step.arguments[side];
          if (source == Argument::kNumber) std::fill_n(numbers + side * kPiece, kPiece, number);
          arguments[side] = source == Argument::kNumber
                                ? numbers + side * kPiece
                                : (source == Argument::kInput ? read : results) + index * kPiece;
        }
        loops.apply(step.kind, arguments[0], arguments[1], result, count);
        result += kPiece;
      }
      loops.from_float(output.type, result - kPiece, element(output, first), count);
    }
  });
}

}  // namespace kvfuse::cpu

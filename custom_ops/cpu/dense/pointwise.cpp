#include "cpu/dense/ops.h"

namespace kvfuse::cpu {
namespace {

using Argument = FormulaStep::Argument;

constexpr int64_t kPiece = 512;  // elements, so that every step's result stays in the nearest cache

// The floats of a piece of an input: its own, or else in `room`. One that is smaller than the
// result repeats.
const float* read_piece(const Tensor& input, int64_t first, int64_t count, float* room,
                        const DenseLoops& loops) {
  const int64_t period = input.shape.elements();
  if (input.type == DType::kFloat && first + kPiece <= period) return input.as<float>() + first;
  for (int64_t at = first % period, done = 0, taken; done < count; done += taken, at = 0) {
    taken = std::min(count - done, period - at);
    loops.to_float(input.type, element(input, at), room + done, taken);
  }
  return room;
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
      const float* pieces[kMostPointwiseInputs];
      for (size_t index = 0; index < inputs.size(); ++index)
        pieces[index] = read_piece(inputs[index], first, count, read + index * kPiece, loops);
      float* result = results;
      for (const FormulaStep& step : steps) {
        const float* arguments[2] = {};
        for (size_t side = 0; side < step.arguments.size(); ++side) {
          const auto [source, index, number] = step.arguments[side];
          if (source == Argument::kNumber) std::fill_n(numbers + side * kPiece, kPiece, number);
          arguments[side] = source == Argument::kNumber  ? numbers + side * kPiece
                            : source == Argument::kInput ? pieces[index]
                                                         : results + index * kPiece;
        }
        loops.apply(step.kind, arguments[0], arguments[1], result, count);
        result += kPiece;
      }
      loops.from_float(output.type, result - kPiece, element(output, first), count);
    }
  });
}

}  // namespace kvfuse::cpu

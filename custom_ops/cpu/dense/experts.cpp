// ProjectExperts and MixExperts: each chosen expert multiplies its own tokens, and is read once.
#include <memory>
#include <numeric>

#include "cpu/dense/ops.h"
#include "shared/expert_contracts.h"

namespace kvfuse::cpu {
namespace {

constexpr int64_t kMostUnmixedFloats = 8 << 20;

Tensor rows_of(const Tensor& tensor, int64_t first, int64_t count) {
  const int64_t width = tensor.shape.last();
  return {tensor.type, {count, width}, element(tensor, first * width)};
}

Tensor of_expert(const char* name, const Tensor& stacked, int expert, int count) {
  if (!stacked) return {};
  require(stacked.shape.rank() && stacked.shape[0] == count, name, " has shape ", stacked.shape,
          " for ", count, " experts");
  const Shape shape(stacked.shape.begin() + 1, stacked.shape.rank() - 1);
  return {stacked.type, shape, element(stacked, expert * shape.elements())};
}

}  // namespace

Experts::Experts(const MatrixSettings& settings, const Inputs& inputs, Precision precision)
    : settings_(settings),
      inputs_(inputs),
      precision_(precision),
      count_(expert_count(inputs[ops::MixExperts::kWeight])) {
  group(0, nullptr, 0);  // checks the shapes
}

TokenGroup Experts::group(int expert, const int32_t* places, int64_t tokens) const {
  using In = ops::MixExperts;  // ProjectExperts' lie in the same places
  const auto part = [&](const char* name, int index) {
    return of_expert(name, inputs_[index], expert, count_);
  };
  const Matrix matrix = settings_.check(part("weight", In::kWeight), part("scales", In::kScales),
                                        part("zero_points", In::kZeroPoints));
  const Tensor bias = part("bias", In::kBias);
  expect_shape("an expert's bias", bias, {matrix.rows});
  return {matrix, bias, precision_, tokens, places};
}

void Experts::check(const Tensor& chosen) const {
  for (int64_t place = 0, end = chosen.shape.elements(); place < end; ++place) {
    const int32_t expert = chosen.as<int32_t>()[place];
    if (expert < 0 || expert >= count_)
      raise_if({FaultKind::kExpertOutside, static_cast<int>(place / chosen.shape.last()), expert,
                count_, 0});
  }
}

void Experts::project(const NormedRows& x, int places_a_row, const Tensor& chosen,
                      const std::vector<Tensor>& outputs, const DenseLoops& loops,
                      const ParallelFor& parallel_for) const {
  const int32_t* experts = chosen.as<int32_t>();
  std::vector<int32_t> places(chosen.shape.elements());
  std::iota(places.begin(), places.end(), 0);
  std::stable_sort(places.begin(), places.end(),
                   [&](int a, int b) { return experts[a] < experts[b]; });
  std::vector<TokenGroup> groups;
  for (size_t index = 0; index < places.size(); ++index) {
    const int32_t expert = experts[places[index]];
    if (!index || expert != experts[places[index - 1]])
      groups.push_back(group(expert, &places[index], 0));
    ++groups.back().tokens;
  }
  cpu::project(x, places_a_row, groups, outputs, loops, parallel_for);
}

void Experts::mix(const Tensor& x, const Tensor& chosen, const Tensor& shares, const Tensor& output,
                  const DenseLoops& loops, const ParallelFor& parallel_for) const {
  const int64_t k = chosen.shape.last(), tokens = chosen.shape.elements() / k;
  const int64_t depth = x.shape.last(), width = output.shape.last();
  const int64_t at_once = std::min(tokens, ceil_div(kMostUnmixedFloats, k * width));
  const std::unique_ptr<float[]> unmixed(new float[at_once * k * width]);
  for (int64_t first = 0; first < tokens; first += at_once) {
    const int64_t count = std::min(at_once, tokens - first);
    const Tensor some = rows_of(x, first * k, count * k);
    project(NormedRows(some, depth, {}, {}, false, 0, loops), 1, rows_of(chosen, first, count),
            {{DType::kFloat, {count * k, width}, unmixed.get()}}, loops, parallel_for);
    each_range(count, k * width, parallel_for, [&](int64_t token, int64_t end) {
      float* sums = thread_scratch(width);
      for (; token < end; ++token) {
        std::fill_n(sums, width, 0.f);
        for (int64_t place = token * k; place < (token + 1) * k; ++place) {
          const float share = shares.as<float>()[first * k + place], *row = &unmixed[place * width];
          for (int64_t column = 0; column < width; ++column) sums[column] += share * row[column];
        }
        loops.from_float(output.type, sums, element(output, (first + token) * width), width);
      }
    });
  }
}

}  // namespace kvfuse::cpu

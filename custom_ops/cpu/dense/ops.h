// Project, the experts' products, Embed, Norm and Pointwise.
#pragma once

#include "cpu/dense/loops.h"
#include "cpu/kernels.h"

namespace kvfuse::cpu {

// Reads the rows of a tensor as floats, through a norm if it has a weight.
class NormedRows {
 public:
  NormedRows(const Tensor& x, int64_t width, const Tensor& weight, const Tensor& bias,
             bool is_centred, float epsilon, const DenseLoops& loops);

  int64_t count() const { return x_.shape.elements() / width_; }
  int64_t stride() const { return ceil_div(width_, kRowStep) * kRowStep; }
  // Zeros follow the row, up to the stride.
  void read(int64_t row, float* to) const;

 private:
  const Tensor& x_;
  int64_t width_;
  std::vector<float> gain_, shift_;
  bool is_centred_;
  float epsilon_;
  const DenseLoops& loops_;
};

// The tokens that one matrix multiplies.
struct TokenGroup {
  Matrix matrix;
  Tensor bias;
  Precision precision;
  int64_t tokens;
  const int32_t* places;  // their rows in the outputs; null if those are in order
};

// The outputs lie side by side, and together have a column for each row of a matrix. Each row of
// `x` serves `places_a_row` rows of theirs.
void project(const NormedRows& x, int places_a_row, const std::vector<TokenGroup>& groups,
             const std::vector<Tensor>& outputs, const DenseLoops& loops,
             const ParallelFor& parallel_for);
void embed(const Tensor& ids, int64_t offset, const Matrix& matrix, const Tensor& output,
           const DenseLoops& loops, const ParallelFor& parallel_for);
void norm(const NormedRows& x, const Tensor& output, const DenseLoops& loops,
          const ParallelFor& parallel_for);
void pointwise(const std::vector<FormulaStep>& steps, const Inputs& inputs, const Tensor& output,
               const DenseLoops& loops, const ParallelFor& parallel_for);

// The weights and biases among the inputs of a ProjectExperts or a MixExperts.
class Experts {
 public:
  Experts(const MatrixSettings& settings, const Inputs& inputs, Precision precision);

  // Throws unless all of them exist, which the other two assume.
  void check(const Tensor& chosen) const;
  void project(const NormedRows& x, int places_a_row, const Tensor& chosen,
               const std::vector<Tensor>& outputs, const DenseLoops& loops,
               const ParallelFor& parallel_for) const;
  void mix(const Tensor& x, const Tensor& chosen, const Tensor& shares, const Tensor& output,
           const DenseLoops& loops, const ParallelFor& parallel_for) const;

 private:
  TokenGroup group(int expert, const int32_t* places, int64_t tokens) const;

  const MatrixSettings& settings_;
  const Inputs& inputs_;
  Precision precision_;
  int count_;
};

// Calls visit(first, end) over `count` items of `size` elements, in ranges that are worth a thread.
template <class Visit>
void each_range(int64_t count, int64_t size, const ParallelFor& parallel_for, Visit visit) {
  const int64_t step = ceil_div(16384, size);
  parallel_for(ceil_div(count, step),
               [&](int64_t task) { visit(task * step, std::min(count, (task + 1) * step)); });
}

}  // namespace kvfuse::cpu

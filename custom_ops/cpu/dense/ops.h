// Project, Embed, Norm and Pointwise. Each checks its inputs' shapes against its outputs'.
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

// The outputs lie side by side, and together have a column for each row of the matrix.
void project(const NormedRows& x, const Matrix& matrix, const Tensor& bias,
             const std::vector<Tensor>& outputs, const DenseLoops& loops,
             const ParallelFor& parallel_for);
void embed(const Tensor& ids, int64_t offset, const Matrix& matrix, const Tensor& output,
           const DenseLoops& loops, const ParallelFor& parallel_for);
void norm(const NormedRows& x, const Tensor& output, const DenseLoops& loops,
          const ParallelFor& parallel_for);
void pointwise(const std::vector<FormulaStep>& steps, const Inputs& inputs, const Tensor& output,
               const DenseLoops& loops, const ParallelFor& parallel_for);

// Calls visit(first, end) over `count` items of `size` elements, in ranges that are worth a thread.
template <class Visit>
void each_range(int64_t count, int64_t size, const ParallelFor& parallel_for, Visit visit) {
  const int64_t step = ceil_div(16384, size);
  parallel_for(ceil_div(count, step),
               [&](int64_t task) { visit(task * step, std::min(count, (task + 1) * step)); });
}

}  // namespace kvfuse::cpu

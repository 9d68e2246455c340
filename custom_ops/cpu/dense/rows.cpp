// Embed and Norm.
#include "cpu/dense/ops.h"

namespace kvfuse::cpu {

NormedRows::NormedRows(const Tensor& x, int64_t width, const Tensor& weight, const Tensor& bias,
                       bool is_centred, float epsilon, const DenseLoops& loops)
    : x_(x), width_(width), is_centred_(is_centred), epsilon_(epsilon), loops_(loops) {
  require(width > 0 && width <= kMostFeatures, "x is ", width, " wide, not 1 to ", kMostFeatures);
  require(x.shape.rank() && x.shape.last() == width, "x has shape ", x.shape, ", but is not ",
          width, " wide");
  require(weight || !bias, "a norm's bias goes with its weight");
  for (auto [tensor, floats] : {std::pair{&weight, &gain_}, {&bias, &shift_}}) {
    if (!*tensor) continue;
    expect_shape("a norm's weight or bias", *tensor, {width});
    floats->resize(stride());
    loops.to_float(tensor->type, tensor->data, floats->data(), width);
  }
}

void NormedRows::read(int64_t row, float* to) const {
  loops_.to_float(x_.type, element(x_, row * width_), to, width_);
  if (!gain_.empty())
    loops_.normalise(to, width_, gain_.data(), shift_.empty() ? nullptr : shift_.data(),
                     is_centred_, epsilon_);
  std::fill(to + width_, to + stride(), 0.f);
}

void norm(const NormedRows& x, const Tensor& output, const DenseLoops& loops,
          const ParallelFor& parallel_for) {
  const int64_t width = output.shape.last();
  each_range(x.count(), width, parallel_for, [&](int64_t row, int64_t end) {
    float* floats = thread_scratch(x.stride());
    for (; row < end; ++row) {
      x.read(row, floats);
      loops.from_float(output.type, floats, element(output, row * width), width);
    }
  });
}

void embed(const Tensor& ids, int64_t offset, const Matrix& matrix, const Tensor& output,
           const DenseLoops& loops, const ParallelFor& parallel_for) {
  // As in Gather, a negative row counts from the end.
  std::vector<int64_t> rows(ids.shape.elements());
  for (size_t index = 0; index < rows.size(); ++index) {
    const int64_t id = ids.as<int64_t>()[index];
    int64_t& row = rows[index];
    if (__builtin_add_overflow(id, offset, &row) || row < -matrix.rows || row >= matrix.rows)
      raise_if({FaultKind::kTokenOutside, static_cast<int>(index), id, matrix.rows - offset, 0});
    if (row < 0) row += matrix.rows;
  }
  each_range(rows.size(), matrix.width, parallel_for, [&](int64_t index, int64_t end) {
    float* floats = thread_scratch(matrix.width + kMostLanes);
    for (; index < end; ++index) {
      loops.unpack(matrix, rows[index], 0, matrix.width, floats);
      loops.from_float(output.type, floats, element(output, index * matrix.width), matrix.width);
    }
  });
}

}  // namespace kvfuse::cpu

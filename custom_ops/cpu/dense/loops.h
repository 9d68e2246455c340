// The inner loops of the dense ops, which simd_loops.cpp compiles once for each instruction set.
#pragma once

#include "cpu/dense/matrix.h"
#include "cpu/isa.h"
#include "shared/formula.h"

namespace kvfuse::cpu {

// Some tokens times some rows of a matrix.
struct ProductTask {
  const Matrix* matrix;
  const char* strips;  // as `Method::arrange` wrote them, `strip_bytes` apart
  int64_t strip_bytes;
  int tokens, first_row, rows;
  float* sums;  // out, [tokens][stride], with room for whole strips and vectors
  int stride;
  float* scratch;
};

// One way to multiply. Its tokens are arranged once, a strip at a time, for all of its tasks.
struct Method {
  int strip_tokens;
  int64_t strip_bytes;
  int task_tokens, task_rows;  // the most of each
  int64_t scratch_floats;
  // `x` is [tokens][stride], with zeros from the matrix's width to a multiple of kRowStep.
  void (*arrange)(const Matrix&, const float* x, int64_t stride, int tokens, void* strip);
  void (*multiply)(const ProductTask&);
};

// What the tokens must keep when they meet integer codes.
enum class Precision { kFull, kSixteenBits };

constexpr int kRowStep = 128;

struct DenseLoops {
  // These two take any count.
  void (*to_float)(DType, const void* from, float* to, int64_t count);
  void (*from_float)(DType, const float* from, void* to, int64_t count);
  // The arrays of the others must reach to a multiple of kMostLanes.
  void (*unpack)(const Matrix&, int64_t row, int first, int count, float* to);
  void (*normalise)(float* row, int width, const float* gain, const float* shift, bool is_centred,
                    float epsilon);
  void (*apply)(FormulaStep::Kind, const float* a, const float* b, float* to, int count);
  Method (*method)(const Matrix&, int64_t tokens, Precision);
};

const DenseLoops& select_dense_loops(IsaLevel level);

extern const DenseLoops kPortableDense, kAvx2Dense, kAvx512Dense, kAvx512VnniDense;

}  // namespace kvfuse::cpu

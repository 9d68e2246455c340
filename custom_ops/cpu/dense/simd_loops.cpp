// Compiled once for each instruction set; KVFUSE_ISA names the table that it defines.
#include "cpu/dense/elementwise.h"
#include "cpu/dense/float_dots.h"
#include "cpu/dense/float_panel.h"
#include "cpu/dense/integer_dots.h"
#include "cpu/dense/integer_panel.h"

namespace kvfuse::cpu {
namespace {

// With more, a strip of tokens is full enough to pay for unpacking the weights.
constexpr int kFewTokens = 2 * kTokensAtOnce;

template <int kFine>
Method integer_dots(const Matrix& matrix, int tokens) {
  return matrix.bits == 4 ? integer_dots<4, kFine>(matrix, tokens)
                          : integer_dots<8, kFine>(matrix, tokens);
}

Method method(const Matrix& matrix, int64_t tokens, Precision precision) {
  const bool is_full = precision == Precision::kFull, needs_no_unpacking = matrix.bits == 32;
  if (tokens > (needs_no_unpacking ? kTokensAtOnce : kFewTokens)) {
    return takes_integer_panel(matrix) && !is_full ? panel_method<IntegerPanel>(matrix)
                                                   : panel_method<FloatPanel>(matrix);
  }
  if (!takes_integer_dots(matrix)) return float_dots(matrix, tokens);
  return is_full ? integer_dots<kFineBits>(matrix, tokens) : integer_dots<0>(matrix, tokens);
}

}  // namespace

const DenseLoops KVFUSE_ISA = {to_float, from_float, unpack, normalise, apply, method};

}  // namespace kvfuse::cpu

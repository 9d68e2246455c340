// Norms, and the steps of Pointwise. Part of simd_loops.cpp.
#pragma once

#include "cpu/dense/unpack.h"

namespace kvfuse::cpu {
namespace {

// Of term(x) over a row.
template <class Term>
inline float mean(const float* row, int width, Term term) {
  Floats sums = {};
  for (int at = 0; at < width; at += kLanes)
    sums += lane_numbers(kEachLane) + at < width ? term(load(row + at)) : Floats{};
  return sum_of_lanes(sums) / width;
}

void normalise(float* row, int width, const float* gain, const float* shift, bool is_centred,
               float epsilon) {
  const float centre = is_centred ? mean(row, width, [](Floats x) { return x; }) : 0;
  const float variance = mean(row, width, [=](Floats x) { return (x - centre) * (x - centre); });
  const float factor = 1 / __builtin_sqrtf(variance + epsilon);
  for (int at = 0; at < width; at += kLanes) {
    const Floats y = (load(row + at) - centre) * factor * load(gain + at);
    store(row + at, shift ? y + load(shift + at) : y);
  }
}

inline Floats with_sign_of(Floats x, Floats size) {
  return (Floats)((Words)size | ((Words)x & 0x80000000));
}

template <int kCount>
inline Floats polynomial(Floats x, const float (&highest_first)[kCount]) {
  Floats sum = splat(highest_first[0]);
  for (int i = 1; i < kCount; ++i) sum = sum * x + highest_first[i];
  return sum;
}

inline Floats sigmoid(Floats x) {
  const Floats e = exp_nonpositive(-magnitude(x));
  return (x < 0 ? e : splat(1)) / (1 + e);
}

// Near zero, these two use their Taylor series: the other form would cancel there.
inline Floats tanh(Floats x) {
  const Floats e = exp_nonpositive(-2 * magnitude(x));
  const Floats near = x * polynomial(x * x, {62 / 2835.f, -17 / 315.f, 2 / 15.f, -1 / 3.f, 1.f});
  return magnitude(x) < 0.3f ? near : with_sign_of(x, (1 - e) / (1 + e));
}

// Further out, it is Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
inline Floats erf(Floats x) {
  const Floats t = 1 / (1 + 0.3275911f * magnitude(x));
  const Floats tail =
      t * polynomial(t, {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f});
  const Floats series =
      polynomial(x * x, {-1 / 1320.f, 1 / 216.f, -1 / 42.f, 1 / 10.f, -1 / 3.f, 1.f});
  return magnitude(x) < 0.5f ? 1.12837917f * x * series
                             : with_sign_of(x, 1 - tail * exp_nonpositive(-x * x));
}

template <class Function>
inline Floats each_lane(Floats x, Floats y, Function function) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = function(x[lane], y[lane]);
  return x;
}

inline Floats power(Floats x, Floats y) {
  if (sum_of_lanes(magnitude(y - 2)) == 0) return x * x;
  if (sum_of_lanes(magnitude(y - 3)) == 0) return x * x * x;
  return each_lane(x, y, [](float a, float b) { return __builtin_powf(a, b); });
}

inline float softplus(float x) {
  return (x > 0 ? x : 0) + __builtin_log1pf(__builtin_expf(-__builtin_fabsf(x)));
}

// A step with one argument ignores `b`. A NaN stays one in every step.
void apply(FormulaStep::Kind kind, const float* a, const float* b, float* to, int count) {
  const auto binary = [=](auto step) {
    for (int at = 0; at < count; at += kLanes) store(to + at, step(load(a + at), load(b + at)));
  };
  const auto unary = [=](auto step) {
    for (int at = 0; at < count; at += kLanes) store(to + at, step(load(a + at)));
  };
  const auto scalar = [=](auto step) {
    for (int at = 0; at < count; ++at) to[at] = step(a[at]);
  };
  using Step = FormulaStep;
  switch (kind) {
    case Step::kIdentity: return unary([](Floats x) { return x; });
    case Step::kNeg: return unary([](Floats x) { return -x; });
    case Step::kAbs: return unary([](Floats x) { return magnitude(x); });
    case Step::kRelu: return unary([](Floats x) { return larger(Floats{}, x); });
    case Step::kSigmoid: return unary([](Floats x) { return sigmoid(x); });
    case Step::kTanh: return unary([](Floats x) { return tanh(x); });
    case Step::kErf: return unary([](Floats x) { return erf(x); });
    case Step::kExp: return scalar([](float x) { return __builtin_expf(x); });
    case Step::kLog: return scalar([](float x) { return __builtin_logf(x); });
    case Step::kSqrt: return scalar([](float x) { return __builtin_sqrtf(x); });
    case Step::kReciprocal: return unary([](Floats x) { return 1 / x; });
    case Step::kSoftplus: return scalar([](float x) { return softplus(x); });
    case Step::kAdd: return binary([](Floats x, Floats y) { return x + y; });
    case Step::kSub: return binary([](Floats x, Floats y) { return x - y; });
    case Step::kMul: return binary([](Floats x, Floats y) { return x * y; });
    case Step::kDiv: return binary([](Floats x, Floats y) { return x / y; });
    case Step::kMin: return binary([](Floats x, Floats y) { return (x < y) | (x != x) ? x : y; });
    case Step::kMax: return binary([](Floats x, Floats y) { return (x > y) | (x != x) ? x : y; });
    case Step::kPow: return binary([](Floats x, Floats y) { return power(x, y); });
  }
}

}  // namespace
}  // namespace kvfuse::cpu

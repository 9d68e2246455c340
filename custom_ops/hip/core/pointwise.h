// Pointwise formulas. A Sink applies one to whatever a kernel makes, just before the store.
#pragma once

#include "hip/core/common.h"

namespace kvfuse {

// The steps, named as in a formula. All take two numbers. NaN passes through, as in ONNX.
namespace steps {
#define KVFUSE_STEP(Name, result)                                                       \
  struct Name {                                                                         \
    static KVFUSE_DEVICE float of(float a, [[maybe_unused]] float b) { return result; } \
  }
KVFUSE_STEP(Add, a + b);
KVFUSE_STEP(Sub, a - b);
KVFUSE_STEP(Mul, (a * b));
KVFUSE_STEP(Div, a / b);
KVFUSE_STEP(Min, a < b || a != a ? a : b);
KVFUSE_STEP(Max, a > b || a != a ? a : b);
KVFUSE_STEP(Pow, b == 2 ? a * a : b == 3 ? a * a * a : powf(a, b));
KVFUSE_STEP(Identity, a);
KVFUSE_STEP(Neg, -a);
KVFUSE_STEP(Abs, fabsf(a));
KVFUSE_STEP(Relu, a < 0 ? 0 : a);
KVFUSE_STEP(Sigmoid, sigmoid(a));
KVFUSE_STEP(Tanh, tanhf(a));
KVFUSE_STEP(Erf, erff(a));
KVFUSE_STEP(Exp, expf(a));
KVFUSE_STEP(Log, logf(a));
KVFUSE_STEP(Sqrt, sqrtf(a));
KVFUSE_STEP(Reciprocal, 1 / a);
KVFUSE_STEP(Softplus, most(a, 0.0f) + log1pf(expf(-fabsf(a))));
}  // namespace steps

// The terms are the operands, and from kMostOperands on the results of the steps.
template <int kIndex>
struct Term {
  static KVFUSE_DEVICE float in(const float* terms) { return terms[kIndex]; }
};
template <int kBits>
struct Number {
  static KVFUSE_DEVICE float in(const float*) { return __uint_as_float(unsigned(kBits)); }
};
template <class Function, class A, class B = A>
struct Step {
  static KVFUSE_DEVICE float in(const float* terms) {
    return Function::of(A::in(terms), B::in(terms));
  }
};

template <class... Steps>
struct Formula {
  static constexpr int kTerms = kMostOperands + sizeof...(Steps);

  static KVFUSE_DEVICE float in(float (&terms)[kTerms]) {
    int next = kMostOperands;
    ((terms[next] = Steps::in(terms), ++next), ...);
    return terms[sizeof...(Steps) ? kTerms - 1 : 0];
  }
};

// Where an operand comes from: memory, or one of the two results that the kernel has `made`.
template <class T, bool kPerChannel>
struct Loaded {
  template <int kCount>
  static KVFUSE_DEVICE void fetch(float (&to)[kCount], const void* array, Index element,
                                  int channel) {
    load_run<T>(array, kPerChannel ? channel : element, to);
  }
  static KVFUSE_DEVICE void prefetch(const void* array, Index element, int count) {
    for (int at = 0; !kPerChannel && at < count; at += 128 / sizeof(T))
      kvfuse::prefetch(static_cast<const T*>(array) + element + at);
  }
  static KVFUSE_DEVICE float pick(float fetched, const float (&)[2]) { return fetched; }
};
template <int kSide>
struct Made {
  template <int kCount>
  static KVFUSE_DEVICE void fetch(float (&)[kCount], const void*, Index, int) {}
  static KVFUSE_DEVICE void prefetch(const void*, Index, int) {}
  static KVFUSE_DEVICE float pick(float, const float (&made)[2]) { return made[kSide]; }
};

// For kCount adjacent elements, the first of which is a multiple of that.
template <int kCount = 1>
struct Fetched {
  float operands[kMostOperands][kCount];
};

// `fetch` is apart from `result`, so that its loads can overlap the kernel's work.
template <class OutputType, class Formula, class... Sources>
struct Sink {
  using Output = OutputType;

  template <int kCount>
  static KVFUSE_DEVICE void fetch(Fetched<kCount>& to, const SinkParams& p, Index element,
                                  int channel) {
    int i = 0;
    ((Sources::fetch(to.operands[i], p.operands[i], element, channel), ++i), ...);
  }

  // Into L2, for `count` adjacent elements.
  static KVFUSE_DEVICE void prefetch(const SinkParams& p, Index element, int count) {
    int i = 0;
    ((Sources::prefetch(p.operands[i], element, count), ++i), ...);
  }

  template <int kCount>
  static KVFUSE_DEVICE float result(const Fetched<kCount>& fetched, int n, float first,
                                    float second = 0) {
    float terms[Formula::kTerms];
    const float made[2] = {first, second};
    int i = 0;
    ((terms[i] = Sources::pick(fetched.operands[i][n], made), ++i), ...);
    return Formula::in(terms);
  }

  static KVFUSE_DEVICE float result(const SinkParams& p, Index element, int channel, float made) {
    Fetched<> fetched{};
    fetch(fetched, p, element, channel);
    return result(fetched, 0, made);
  }
};

// For a formula that has no producer to fold into. One thread an element.
template <class Sink>
KVFUSE_DEVICE void pointwise(const PointwiseParams& p) {
  start_next_kernel();
  await_inputs();
  const Index at = global_thread();
  if (at < p.elements)
    store<typename Sink::Output>(p.sink.output, at, Sink::result(p.sink, at, int(at % p.width), 0));
}

}  // namespace kvfuse

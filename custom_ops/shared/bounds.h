// The bounds rule. The CPU and the GPU compile this same code, so it includes nothing.
#pragma once

namespace kvfuse {

enum class FaultKind : int {
  kNone,
  kNegativeLength,
  kAboveCapacity,
  kAbovePrompt,
  kBelowNewTokens,
  kBeyondPast,
  kPositionOutside,
  kMaskNotRightPadded,
  kTokenOutside,
  kSpanOutside,
};

struct Fault {
  FaultKind kind;
  int row;
  long long value;  // seqlens_k, or the token id
  long long limit;
  long long position;
};

// A row's new tokens go to the slots from `start` on; afterwards it holds `total` tokens.
struct Span {
  int start;
  int total;
};

struct StepSizes {
  long long tokens;
  long long past_length;
  long long total_length;  // total_sequence_length, or the mask's width

  constexpr bool is_prompt() const { return tokens == total_length; }
  constexpr long long capacity() const {
    return past_length > total_length ? past_length : total_length;
  }
  constexpr long long start(long long total) const { return is_prompt() ? 0 : total - tokens; }

  // As in GroupQueryAttention, a prompt's right padding is at position 1.
  constexpr long long position(long long total, long long token) const {
    return start(total) + token < total ? start(total) + token : 1;
  }
};

constexpr Fault check_length(const StepSizes& step, int row, long long total) {
  const long long value = total - 1;
  if (value < 0) return {FaultKind::kNegativeLength, row, value, 0, 0};
  if (total > step.capacity()) return {FaultKind::kAboveCapacity, row, value, step.capacity(), 0};
  if (step.is_prompt() && total > step.tokens)
    return {FaultKind::kAbovePrompt, row, value, step.tokens, 0};
  if (step.start(total) < 0) return {FaultKind::kBelowNewTokens, row, value, step.tokens, 0};
  if (step.start(total) > step.past_length)
    return {FaultKind::kBeyondPast, row, value, step.past_length, step.start(total)};
  return {};
}

// A length counted from a mask is right only if the row's tokens fill the slots from 0 on.
// Gaps are fine after the prompt: they stand for its right padding, which is overwritten.
constexpr Fault check_counted_mask(const StepSizes& step, int row, long long ones,
                                   bool starts_with_one, long long end_of_ones) {
  if (starts_with_one && (!step.is_prompt() || end_of_ones == ones)) return {};
  return {FaultKind::kMaskNotRightPadded, row, ones - 1, 0, 0};
}

constexpr Fault check_position(int row, long long total, long long position, long long limit) {
  if (position >= 0 && position < limit) return {};
  return {FaultKind::kPositionOutside, row, total - 1, limit, position};
}

// Append and Attention can be given spans that no Locate made.
constexpr Fault check_span(int row, Span span, long long tokens, long long capacity) {
  if (span.start >= 0 && span.start + tokens <= capacity && span.total >= 0 &&
      span.total <= span.start + tokens)
    return {};
  return {FaultKind::kSpanOutside, row, span.total - 1LL, capacity, span.start};
}

}  // namespace kvfuse

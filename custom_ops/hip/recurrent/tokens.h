// Which of a row's tokens a state takes in.
#pragma once

#include "hip/core/common.h"
#include "hip/recurrent/params.h"

namespace kvfuse {

// After a fault, none.
struct RealTokens {
  const bool* occupied;
  int count;    // from here on, all are padding
  bool failed;  // threads may disagree on it while another block reports a fault

  KVFUSE_DEVICE RealTokens(const TokenParams& p, int row) {
    const Span span = p.spans[row];
    failed = *p.verdict.failed;
    const bool is_bad = report(p.verdict, check_span(row, span, p.count, p.capacity));
    occupied = p.occupied + Index(row) * p.capacity + (is_bad ? 0 : span.start);
    count = is_bad ? 0 : span.total - span.start;
  }

  KVFUSE_DEVICE bool has(int token) const { return token < count && occupied[token] && !failed; }
};

// The same as bits, for a few tokens. It guesses the span, so that no load waits for another.
template <int kTokens>
class FewRealTokens {
 public:
  KVFUSE_DEVICE FewRealTokens(const TokenParams& p, int row) : p_(p), row_(row) {
    const int start = int(load_guess(reinterpret_cast<const unsigned long long*>(p.spans + row)));
    guess_ = p.occupied + Index(row) * p.capacity + most(least(start, p.capacity - p.count), 0);
  }

  // Once the inputs are there.
  KVFUSE_DEVICE unsigned bits() const {
    unsigned found = p_.count <= p_.capacity ? marks(guess_) : 0;
    const RealTokens real(p_, row_);
    if (real.count <= 0 || real.failed) return 0;
    if (real.occupied != guess_) found = marks(real.occupied);
    return found & ((1u << real.count) - 1);
  }

 private:
  KVFUSE_DEVICE unsigned marks(const bool* occupied) const {
    const auto* bytes = reinterpret_cast<const unsigned char*>(occupied);
    unsigned found = 0;
#pragma unroll
    for (int token = 0; token < kTokens; ++token)
      found |= (bytes[least(token, p_.count - 1)] & 1u) << token;
    return found;
  }

  const TokenParams& p_;
  int row_;
  const bool* guess_;
};

}  // namespace kvfuse

// What Locate, Append and Attention demand of their attributes and shapes, on every back end.
#pragma once

#include <vector>

#include "shared/bounds.h"
#include "shared/tensor.h"

namespace kvfuse {

constexpr int64_t kLongestCache = int64_t{1} << 24;
constexpr int64_t kLargestHeadSize = 512;
constexpr int64_t kMostHeads = 4096;

// A node's attributes. The passes write all of them, so a missing one is an error.
class Attributes {
 public:
  virtual ~Attributes() = default;
  virtual int64_t integer(const char* name) const = 0;
  virtual float real(const char* name) const = 0;
};

int bounded(const Attributes& attributes, const char* name, int64_t lowest, int64_t highest);
void expect_per_row(const char* name, const Tensor& tensor, int64_t batch);
void check_version(int64_t version);
void raise_if(const Fault& fault);

// For a bound present that turned out shorter than the step needs.
[[noreturn]] void raise_overflow(const std::vector<Span>& spans, int64_t needed, int64_t capacity);

struct CheckOperandsInputs {
  enum {
    kTokens,
    kBias,
    kLocatedBias,
    kSinks,
    kQueryNorm,
    kKeyNorm,
    kKeyScale,
    kValueScale,
    kCount
  };
};
struct LocateInputs {
  enum {
    kTokens,
    kMask,
    kSeqlens,
    kTotalLength,
    kPositionIds,
    kPositionLimit,
    kQuerySeqlens,
    kWriteIndices,
    kNonpadLengths,
    kBias,
    kFirstCache
  };
};
struct LocatePagesInputs {
  enum { kTokens, kOffsets, kPastLengths, kPages, kPositionLimit, kFirstCache };
};
struct AppendInputs {
  enum {
    kQuery,
    kKey,
    kValue,
    kPastKey,
    kPastValue,
    kSpans,
    kOccupied,
    kCos,
    kSin,
    kQueryNorm,
    kKeyNorm,
    kKeyScale,
    kValueScale,
    kPages,
    kOffsets,
    kKeyOffset,
    kCount
  };
};
struct AttentionInputs {
  enum {
    kQuery,
    kKeys,
    kValues,
    kSpans,
    kOccupied,
    kBias,
    kSinks,
    kKeyScale,
    kValueScale,
    kPages,
    kOffsets,
    kKeyOffset,
    kCount
  };
};

// `total_length` points to the value of total_sequence_length, if that is an input.
StepSizes check_locate(const std::vector<Tensor>& inputs, const int32_t* total_length,
                       bool mask_counts);
PagedSizes check_locate_pages(const std::vector<Tensor>& inputs, int64_t token_axis);

inline Broadcast broadcast_of(const Tensor& tensor) {
  return {tensor.shape[0] == 1 ? 0 : tensor.shape[1], tensor.shape[1] == 1 ? 0 : 1};
}

// Of a paged Append or Attention whose shapes have been checked.
PagedSizes paged_sizes(const Tensor& query, const Tensor& cache, const Tensor& pages);

struct Heads {
  explicit Heads(const Attributes& attributes);
  int64_t query_width() const { return int64_t{queries} * size; }
  int64_t kv_width() const { return int64_t{kv} * size; }
  int group() const { return queries / kv; }

  int queries, kv, size;
};

void check_operands(const std::vector<Tensor>& inputs, const Heads& heads);

struct AppendSettings {
  explicit AppendSettings(const Attributes& attributes);
  void check(const std::vector<Tensor>& inputs) const;

  Heads heads;
  int rotary_size;
  bool interleaved;
  float q_epsilon, k_epsilon;
};

struct AttentionSettings {
  explicit AttentionSettings(const Attributes& attributes, bool of_lists = false);
  void check(const std::vector<Tensor>& inputs) const;

  Heads heads;
  float scale, softcap;
  int window;
  bool causal;
};

}  // namespace kvfuse

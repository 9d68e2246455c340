// Each kernel's one argument. The host compiles this file too, so it includes no other library.
#pragma once

#include "shared/bounds.h"

namespace kvfuse {

constexpr int kThreads = 256;
constexpr int kChunk = 8;      // elements that a thread loads at once: 16 bytes of a 16-bit type
constexpr int kTileSide = 64;  // of the output of one block of project_tiles

// An input whose address or width changes from token to token, though the step is replayed.
// The host writes those into `slot`, in memory that the device maps.
struct FeedSlot {
  const void* data;
  long long width;
};
struct Feed {
  const FeedSlot* slot;  // if null, `fixed` holds
  FeedSlot fixed;
};

// The first failed check sets `failed`, which gates every store to a cache, and leaves its
// details in mapped memory, where the host finds them after the step's one synchronisation.
struct Verdict {
  int* failed;
  Fault* fault;
};

struct LocateParams {
  Feed mask, seqlens, total_length, position_ids;  // total_length is in the width
  Feed query_seqlens, write_indices, nonpad_kv_seqlen, bias;
  const long long* position_limit;
  long long tokens, past_length;
  Span* spans;
  long long* positions;
  bool* occupied;     // null if only its shape is used
  bool clear_to_end;  // of `occupied`; attention stops at the total
  Verdict verdict;
};

struct LocatePagesParams {
  Feed offsets, past_lengths, pages;
  const long long* position_limit;
  PagedSizes sizes;  // pages_per_row is the width of `pages`
  Span* spans;
  long long* positions;
  Verdict verdict;
};

struct RotarySource {
  const void *cos, *sin;  // the tables; or the frequencies, twice
  long long rows;
  float amplitude;
};

struct RotaryParams {
  Feed positions, length;  // the length is in the width
  RotarySource usual, beyond;
  long long switch_above, tokens;
  int pairs;
  float *cos, *sin;
  Verdict verdict;
};

struct WeightParams {
  const void* data;
  const void* scales;
  const unsigned char* zero_points;
};

struct EmbedParams {
  Feed ids;  // if empty, row i is `first_row + i`
  WeightParams weights;
  long long first_row, rows;
  void* output;
  Verdict verdict;
};

struct NormParams {
  const void *x, *weight;
  float epsilon;
  void* output;
};

struct CacheParams {
  void *query, *keys, *values;
  const Span* spans;
  const float *cos, *sin;
  int tokens;
  long long capacity;
  Verdict verdict;
};

struct ProjectParams {
  const void *x, *norm_weight;
  float epsilon;
  WeightParams weights;
  const void *bias, *residual;
  int rows;
  float* sums;  // [rows][out_features], between a matrix product and its epilogue
  void* output;
  CacheParams cache;
};

struct AppendParams {
  const void *query, *key, *value;  // the last two are null if packed into the first
  long long rows;
  CacheParams cache;
};

struct GrowParams {
  const void* past;
  void* present;
  long long heads, past_words, present_words;  // 16-byte words a head
};

struct AttentionParams {
  const void *query, *keys, *values;
  const Span* spans;
  const bool* occupied;
  float scale, softcap;
  int window, tokens;
  long long capacity;
  float* partials;     // [blocks][splits][heads of a block][head size + 2]
  unsigned* arrivals;  // [blocks], zero between launches
  void* output;
  Verdict verdict;
};

}  // namespace kvfuse

// Each kernel's one argument. The host compiles this file too, so it includes no other library.
#pragma once

#include "shared/selection.h"

namespace kvfuse {

constexpr int kThreads = 256;
constexpr int kChunk = 8;      // elements that a thread loads at once: 16 bytes of a 16-bit type
constexpr int kTileSide = 64;  // of the output of one block of project_tiles

constexpr int kMostOperands = 8;   // of a Pointwise
constexpr int kMostParts = 3;      // the outputs of a Project
constexpr int kWidestSlice = 128;  // of a head's values, in one block of attention

constexpr int kMostLargeSharedBytes = 42 << 10;  // of a stage, so that any GPU has room
constexpr int kFinishedRows = 4;                 // by one thread of project_finish

constexpr int parts_of(int whole, int part) { return (whole + part - 1) / part; }

// The chunks of quantised weights that a lane loads at once: up to 16 bytes, within one block.
constexpr int run_chunks(int in_features, int bits, int block) {
  int chunks = 16 / bits;
  while (block % (chunks * kChunk) || in_features % (chunks * kChunk)) chunks /= 2;
  return chunks;
}

// How `rows` rows of an attention tile are shared among the heads of a group and a row's tokens.
struct QueryTile {
  int head_tiles, heads, tokens;

  constexpr QueryTile(int group, int rows)
      : head_tiles(parts_of(group, rows)),
        heads(parts_of(group, head_tiles)),
        tokens(rows / heads) {}
};

// An input whose address or width changes from token to token, though the step is replayed.
// The host writes those into `slot`.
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
  Broadcast of_position_ids;
  const long long* position_limit;
  long long tokens, past_length;
  Span* spans;
  long long* positions;
  bool* occupied;          // null if only its shape is used
  bool clear_to_end;       // of `occupied`; attention stops at the total
  bool lengths_are_input;  // of the step, so that no stage makes the mask or seqlens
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
  const void* zero_points;
};

struct SinkParams {
  void* output;
  const void* operands[kMostOperands];
};

struct PointwiseParams {
  SinkParams sink;
  long long elements, width;
};

struct EmbedParams {
  Feed ids;  // counted from `first_row`; if empty, they are 0, 1, 2, ...
  WeightParams weights;
  long long first_row, rows;
  SinkParams sink;
  Verdict verdict;
  bool ids_are_input = false;  // of the step, so that no stage makes them
};

struct NormInputs {
  const void *x, *weight, *bias;
  float epsilon;
};

struct NormParams {
  NormInputs in;
  SinkParams sink;
};

// Divides a number below 2^31 exactly, with one multiplication.
struct Divisor {
  unsigned factor = 0;
  int shift = 31;

  constexpr Divisor() = default;
  constexpr explicit Divisor(long long divisor) {
    while (1LL << (shift - 31) < divisor) ++shift;
    factor = unsigned(((1LL << shift) + divisor - 1) / divisor);
  }
  constexpr int divide(int x) const {
    return int(static_cast<unsigned long long>(unsigned(x)) * factor >> shift);
  }
};

// A plain cache counts as one page a row, and its `tokens` are those of one row.
struct Slots {
  PagedSizes sizes;
  const Span* spans;
  const int *pages, *offsets;
  Divisor page_size;
};

// Of an 8-bit cache.
struct Scale {
  const float* data;
  bool per_channel;
};

struct CacheParams {
  void *query, *keys, *values;
  Slots slots;
  const float *cos, *sin;
  Scale key_scale, value_scale;
  const float* key_offset;  // or null
  Verdict verdict;
};

// Weights that a projection brings into L2 for a later one: `bytes` of each piece.
constexpr int kPrefetchPieces = 256;
struct Prefetch {
  const char* first;
  int stride, bytes;
};
struct Prefetches {
  Prefetch waiting, working[2];  // before it has its input, and after
};

// One token's attention with its splits not yet merged: the projection that reads it does that.
// Each split has a row of sums, and then a maximum and a total for each head.
struct Unmerged {
  static constexpr int kChannelsEach = 4, kSplitsAtOnce = 16;  // of a thread

  static constexpr bool suits(int heads, int size) {
    return size % (kChannelsEach * kSplitsAtOnce) == 0 && heads * size <= kChannelsEach * kThreads;
  }
  static constexpr int floats_of_split(int heads, int size) {
    return heads * size + parts_of(2 * heads, 32) * 32;
  }

  unsigned long long* splits;  // how many have slots; if null, attention merges them itself
  int most_splits;
};

struct ProjectParams {
  NormInputs in;
  WeightParams weights;
  const void* bias;
  int rows;
  void* arranged;  // the input, as project_batch reads it
  void* sums;      // [rows][out_features], between a matrix product and its epilogue
  SinkParams sinks[kMostParts];
  CacheParams cache;
  Prefetches prefetches;
  Unmerged unmerged;
};

struct AppendParams {
  const void *query, *key, *value;  // the last two are null if packed into the first
  const void *query_norm, *key_norm;
  float query_epsilon, key_epsilon;
  long long rows;
  CacheParams cache;
};

struct GrowParams {
  const void* past;
  void* present;
  long long heads, past_words, present_words;  // of a head
};

struct AttentionParams {
  const void *query, *keys, *values;
  Slots slots;
  const bool* occupied;
  Scale key_scale, value_scale;
  const float* key_offset;  // or null
  Feed bias;
  long long bias_row_stride, bias_head_stride;  // in rows of the bias
  const void* sinks;
  float scale, softcap;
  int window;
  bool causal;
  bool past_is_settled;  // this step writes no slot before a span's start
  // Both are zero between launches.
  unsigned* starts;           // [jobs]
  unsigned long long* boxes;  // [jobs][rows][waves a row][splits][lanes + 1]
  void* output;
  Unmerged unmerged;
  Verdict verdict;
};

struct LastTokenParams {
  const void* x;
  void* output;
  long long tokens, width;
};

struct Sampling {
  float temperature, top_k, top_p;
};

// Sample summarises a row's logits in groups, which kGroupLanes lanes read together.
constexpr int kGroupLanes = 8, kMostLogitGroups = 2048, kSummaryBytes = 20 * kMostLogitGroups;

struct LogitGroups {
  int chunks, count;  // of a group, and of a row

  constexpr explicit LogitGroups(int vocabulary)
      : chunks(kGroupLanes * parts_of(vocabulary, kChunk * kGroupLanes * kMostLogitGroups)),
        count(parts_of(vocabulary, chunks * kChunk)) {}
};

// One that Sample writes anew for the next step, at `next`.
struct MovingInput {
  const FeedSlot* given;
  FeedSlot* slot;
  long long* next;
};

struct SampleParams {
  const void* logits;
  int vocabulary;
  Feed seeds, settings, tokens;  // the width of the seeds is the number of steps
  MovingInput ids, positions, mask;
  void* summaries;
  long long* steps_done;
  unsigned* arrivals;  // zero between launches
};

constexpr int kSelectRun = 32;  // columns of a thread
constexpr int kSelectPiece = kThreads * kSelectRun;
constexpr int kMostSelected = kSelectPiece / 2;  // so that each round halves a row

// How many columns are left after each piece has kept its k best.
constexpr int survivors(int columns, int k) {
  const int rest = columns % kSelectPiece;
  return columns / kSelectPiece * k + (rest < k ? rest : k);
}

struct SelectParams {
  const void* scores;
  const int* labels;
  int stride;  // of the rows of those two; in score_blocks, of `values`
  Feed ends;
  int columns, block_size;  // of the op's input, to which the ends refer
  int k, round;
  bool drops_lowest;
  void *values, *ids;  // [rows][pieces][k]
  Verdict verdict;
};

struct FedTable {
  Feed pages;  // if given, its width is the table's
  PageTable sizes;
};

struct SlotLists {
  int width;  // the most slots of a row
  int *slots, *counts, *offsets;
};

struct PackParams {
  const long long* indices;
  Feed requests, valid;
  FedTable table;
  int* counted;  // [rows], by count_slots; or null
  SlotLists lists;
  Verdict verdict;
};

struct WindowParams {
  Feed requests, valid, positions, replay_starts, spans;
  FedTable table;
  int draft_tokens;
  SlotLists lists;
  int* dense;
  Verdict verdict;
};

struct JoinParams {
  RaggedSlots selected, window;
  int slot_count;
  Span* spans;  // these three are the decode kernel's
  int *pages, *offsets;
  Verdict verdict;
};

struct IndexerParams {
  const void *query, *weights, *keys;
  const float* scales;
  bool has_scale_a_key;
  Feed ends, requests;
  FedTable table;
  const int* candidates;
  int block_size, width;
  float* logits;
  int* tokens;
  Verdict verdict;
};

struct MarkovParams {
  const void *base, *embedding, *projection;
  Feed anchors, temperatures, seeds, positions;
  int batch, steps, vocabulary, step;
  long long* tokens;
  void* logits;
  Entry* winners;      // [batch][blocks]
  unsigned* arrivals;  // zero between launches
  Verdict verdict;
};

struct BlockPlace {
  unsigned x, y;
};

// A kernel's launch, as the monokernel reads it.
struct alignas(16) Launch {
  int kernel;
  unsigned first_ticket;
  BlockPlace grid;
  char argument[544];
};

// Zero between launches. The counts of tickets lie in cache lines of their own.
struct Progress {
  alignas(128) unsigned long long taken;
  alignas(128) unsigned long long ended;
  unsigned long long left;  // blocks
};

struct MonokernelParams {
  const Launch* launches;
  const int* launch_of_ticket;
  unsigned tickets;
  Progress* progress;
  Verdict verdict;
};

}  // namespace kvfuse

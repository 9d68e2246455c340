// The arguments of attention's kernels. The host compiles this file too.
#pragma once

#include "hip/cache/params.h"

namespace kvfuse {

constexpr int kWidestSlice = 128;  // of a head's values, in one block of attention

// How `rows` rows of an attention tile are shared among the heads of a group and a row's tokens.
struct QueryTile {
  int head_tiles, heads, tokens;

  constexpr QueryTile(int group, int rows)
      : head_tiles(parts_of(group, rows)),
        heads(parts_of(group, head_tiles)),
        tokens(rows / heads) {}
};

// A block of prefill_pipelined: a group of four waves that loads, and two that have 64 rows each.
struct PipelineShape {
  static constexpr int kGroupWaves = 4, kGroupThreads = 128, kThreads = 3 * kGroupThreads;
  static constexpr int kRows = 128, kLineChannels = kLineChunks * kChunk;
  static constexpr int kLineBytes = 2 * kLineChannels, kControlBytes = 1024;
  int lines, slots;  // of a key or a value, whichever is longer; and of a tile
  int query_buffers, tile_buffers = 5;

  static constexpr bool suits(int head_size) {
    return head_size >= kLineChannels && head_size <= 4 * kLineChannels && head_size % 16 == 0;
  }

  constexpr explicit PipelineShape(int head_size)
      : lines(parts_of(head_size, kLineChannels)),
        slots(lines <= 2 ? 128 : 64),
        query_buffers(lines <= 3 ? 2 : 1) {}

  constexpr int shared_bytes() const {
    return kLinesAlignment + (query_buffers * kRows + tile_buffers * slots) * lines * kLineBytes +
           kControlBytes;
  }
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

// An entry of a work list: a run of tokens, and one of the splits of its slots. Each of the run's
// jobs has a block for it.
struct alignas(8) WorkItem {
  TokenRun run;  // with no tokens, if the list has ended
  int split, splits;
  int first_item;  // of the run
  Span span;
};

struct WorkListParams {
  // Runs that are split come first, and have at most so many items for each that fits the GPU.
  static constexpr int kSplitItemsEach = 4;

  Slots slots;
  int window, run_tokens;
  int most_tokens;  // of a row. Longer ones are left out.
  int at_once;      // items that the GPU runs together
  int size;
  WorkItem* items;
};

struct AttentionParams {
  const void *query, *keys, *values;
  Slots slots;
  const bool* occupied;
  Scale key_scale, value_scale;
  const float* key_offset;  // or null
  Feed bias;
  long long bias_row_stride, bias_head_stride;  // in rows of the bias
  const void *sinks, *gate;
  float scale, softcap;
  int window;
  bool causal;
  bool past_is_settled;  // this step writes no slot before a span's start
  // For packed rows of different sizes: decode's work list, and the tokens up to which a row is on
  // it.
  const WorkItem* items;
  int listed_tokens;
  // Of decode, if there are more jobs than multiprocessors: those of the full rounds, which are not
  // split, and the splits of each other one.
  unsigned whole_jobs, last_splits;
  unsigned jobs;  // of prefill_pipelined, whose blocks draw them with `starts`
  // Both are zero between launches.
  unsigned* starts;                     // [jobs][splits], of which each job uses the first
  unsigned long long* boxes;            // [jobs][rows][waves a row][splits][lanes + 1]
  const void *next_keys, *next_values;  // if not null, of a later layer with the same places
  void* output;
  Arrangement arrangement;  // of decode's output
  Unmerged unmerged;
  Verdict verdict;
};

}  // namespace kvfuse

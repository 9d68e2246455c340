// Pauses, thresholds and tile choices: a column for each family of chips. No result depends on
// them beyond rounding. Hopper's were measured on an H100. The others repeat those, with zero for
// what needs kernels to overlap. The host compiles this file too.
#pragma once

namespace kvfuse {

enum class Family { kHopperAndLater, kOlderNvidia, kCdna, kRdna };

class Tuning {
  Family family_;

  constexpr int of(int hopper, int older_nvidia, int cdna, int rdna) const {
    const int columns[] = {hopper, older_nvidia, cdna, rdna};
    return columns[static_cast<int>(family_)];
  }

 public:
  static constexpr int kKiB = 1 << 10, kMiB = 1 << 20, kAlways = 0x7fffffff;

  constexpr explicit Tuning(Family family) : family_(family) {}

  // clang-format off
  //                                    Hopper  NVIDIA  CDNA  RDNA
  // Rows of an operand that a wave's lanes span. The matrix instructions fix it.
  int row_lanes                    = of(     8,      8,   16,   16);

  // Cycles for which a new block holds its loads back, so that the stage before gets its input.
  int attention_pause              = of(  1500,      0,    0,    0);
  int projection_pause             = of(  1000,      0,    0,    0);
  int deep_projection_pause        = of(   400,      0,    0,    0);

  // The weights that a multiprocessor reads in the time that it waits for its input anyway.
  int light_bytes_each             = of(    56,      0,    0,    0) * kKiB;
  // Later weights that a projection brings into L2: as it hands over to their reader, and then at
  // most one part in so many; as it hands over to attention; and as it waits for attention.
  int hand_over_prefetch_bytes     = of(     4,      0,    0,    0) * kMiB;
  int hand_over_prefetch_parts     = of(     8,      8,    8,    8);
  int pre_attention_prefetch_bytes = of(     4,      0,    0,    0) * kMiB;
  int attention_prefetch_bytes     = of(     8,      0,    0,    0) * kMiB;
  int most_prefetched_percent      = of(    50,     50,   50,   50);

  // project_rows: a lane's bytes in flight, and its bytes if attention's splits need registers too.
  int rows_bytes_in_flight         = of(   128,    128,  128,  128);
  int merging_bytes_in_flight      = of(    64,     64,   64,   64);
  // Its blocks on a multiprocessor for one row: if they stream weights, and if they hold them all.
  int streaming_blocks_each        = of(     4,      4,    4,    4);
  int small_blocks_each            = of(     2,      2,    2,    2);


  // A WeightStream: its blocks on a multiprocessor, and the threads of one that is there alone.
  int stream_blocks_each           = of(     2,      2,    2,    2);
  int lone_block_threads           = of(   512,    256,  256,  256);
  // The tiles of several blocks, in percent of a lone one's, above which it takes their place.
  int uneven_percent               = of(   105,    105,  105,  105);
  // A lane's runs in flight for one row: of weights of 4, 8 and 16 bits.
  int one_row_runs                 = of(     8,      8,    6,    6);
  int one_row_byte_runs            = of(    12,      8,    6,    6);
  int dense_runs                   = of(    16,     16,    8,    8);
  // For more rows, whose inputs are in flight too: of codes, or of 16-bit weights for 16 rows.
  int batch_runs                   = of(     8,      8,    4,    4);
  // The pieces whose loads start together.
  int burst_pieces                 = of(     4,      4,    2,    2);
  // The shared memory for its waves' sums, if a lane has up to four.
  int stream_shares_bytes          = of(    24,     24,   24,   24) * kKiB;

  // project_staged: its tallest tile, and the least height of each, in percent of the next.
  int most_tile_rows               = of(   128,     64,   64,   64);
  int tile_rows_percent            = of(   100,    200,  400,  400);
  // Tall tiles are bound by arithmetic. They are wide too, so that L2 keeps up with their inputs.
  int tall_tile_rows               = of(    96,     64,   64,   64);
  int tall_wave_tiles              = of(     2,      2,    2,    2);
  // Threads that only load, beside the usual ones.
  int loader_threads               = of(   128,      0,    0,    0);
  // A column's weights in a step, and the chunks of them that a lane unpacks at once.
  int tall_step_bytes              = of(    64,     64,   64,   64);
  int short_step_bytes             = of(   128,    128,  128,  128);
  int unpacked_chunks              = of(     2,      1,    1,    1);
  // The steps in shared memory: the fewest, and the weights in the most. More would hold up the
  // small kernels before it, whose loads queue behind these.
  int fewest_staged_slots          = of(     4,      2,    2,    2);
  int staged_weight_bytes          = of(   100,    100,    0,    0) * kKiB;
  // The steps before a tile's end at which what its epilogue reads starts to come into L2.
  int epilogue_lead_steps          = of(    10,      0,    0,    0);
  // The bytes that a multiprocessor could read while it unpacks 100 weights.
  int unpacking_percent            = of(    40,     40,   40,   40);
  // A multiprocessor's products in the time of a byte, and its bytes in that of adding stripes up.
  int products_for_each_byte       = of(   165,    100,  100,   50);
  int stripes_cost_bytes           = of(    39,     56,   56,   56) * kKiB;
  int most_stripes                 = of(    16,     16,   16,   16);  // of a tile
  // The widest row whose stripes one block adds up and normalises sooner than two kernels do.
  int widest_finished_row          = of(  2048,   8192, 8192, 8192);
  // The rows above which the BLAS wins: with 16-bit weights, and though it needs them unpacked.
  int staged_dense_rows            = of(    32,     64,   64,   64);
  int staged_quantised_rows        = of(kAlways,    512,  512,  512);
  int staged_slow_codes_rows       = of(  1024,    512,  512,  512);  // see Weights::unpacks_fast
  // Quantised weights that are unpacked for it at once.
  int unpacked_bytes               = of(    64,     64,   64,   64) * kMiB;

  // Experts: the weights that a multiprocessor could read in the time that grouping tokens costs.
  int grouping_cost_bytes          = of(   500,    500,  500,  500) * kKiB;
  // The shared experts' weights that come into L2 during latent attention.
  int shared_expert_prefetch_bytes = of(    16,      0,    0,    0) * kMiB;
  // The most tokens whose choices' blocks are sized to fill the GPU together.
  int choosing_tokens              = of(     5,      4,    4,    4);

  // decode: the tokens a row that it takes even when it has more jobs than multiprocessors.
  int decoded_tokens               = of(     8,      8,    8,    8);
  // The part of a multiprocessor's memory that may be shared while it runs; see Kernel.
  int decode_shared_percent        = of(    25,      0,    0,    0);
  // One row's first tiles of the next layer come into L2, unless so many weights lie in between.
  int next_layer_weight_bytes      = of(    80,      0,    0,    0) * kMiB;
  // The longest key of which a wave prefetches a second tile.
  int twice_prefetched_key_bytes   = of(   256,    256,    0,    0);
  // The widest head whose values one block sums, and the keys a multiprocessor from which that pays.
  // Otherwise the block of each slice reads all the keys, but the splits are fewer to merge.
  int widest_whole_head            = of(   256,    256,  256,    0);
  int whole_head_key_bytes_each    = of(   128,    128,  128,  128) * kKiB;
  // A lane's queries, on a chip with few registers. More go to shared memory.
  int held_query_bytes             = of(   128,    128,  128,  128);

  // prefill: its tiles in shared memory, and the longest query of which two blocks fit together.
  int prefill_shared_bytes         = of(    40,     40,   40,   40) * kKiB;
  int paired_prefill_query_bytes   = of(   128,    128,  128,  128);
  // With such a query, the narrowest window and the fewest tokens a row of prefill_pipelined.
  int pipelined_window             = of(   512,      0,    0,    0);
  int pipelined_tokens             = of(   128,      0,    0,    0);

  // latent_attention: the most blocks of 16 queries on a multiprocessor, and the most tiles of keys
  // that one has in shared memory.
  int latent_blocks_each           = of(     2,      2,    2,    2);
  int latent_stages                = of(     5,      4,    1,    1);

  // delta_relate: its blocks on a multiprocessor.
  int relating_blocks_each         = of(     2,      2,    2,    1);

  // The monokernel: its blocks on a multiprocessor, so that one loads while another waits, and the
  // fewest multiprocessors on which it is worth a try.
  int monokernel_blocks_each       = of(     2,      2,    2,    2);
  int monokernel_multiprocessors   = of(    16,     16,   16,   16);
  // The waves that the kernels of sparse attention count on a multiprocessor to hold.
  int sparse_waves_each            = of(     8,      8,    8,    8);
  // clang-format on

  // Such a projection hides no prefetch behind its work, and gains nothing from one.
  constexpr bool is_light(long long weight_bytes, int multiprocessors) const {
    return weight_bytes < static_cast<long long>(light_bytes_each) * multiprocessors;
  }

  // Memory must stay busy while the reader finds weights in L2, so only some of them may be there.
  constexpr long long prefetch_across_attention(long long weight_bytes, int bytes) const {
    const long long most = weight_bytes * most_prefetched_percent / 100;
    const int all =
        pre_attention_prefetch_bytes + attention_prefetch_bytes + hand_over_prefetch_bytes;
    return most < all ? bytes * most / all : bytes;
  }

  constexpr long long prefetch_at_hand_over(long long weight_bytes) const {
    const long long part = weight_bytes / hand_over_prefetch_parts;
    return part < hand_over_prefetch_bytes ? part : hand_over_prefetch_bytes;
  }

  // A projection whose input takes most of a block's waves ends an MLP. It gets its place last, and
  // has little time to spare.
  constexpr int pause_of_projection(int busy_waves, int waves) const {
    return busy_waves > waves / 2 ? deep_projection_pause : projection_pause;
  }

  // Then one's softmax overlaps the other's products. Float32 operands leave no room for that.
  constexpr int prefill_blocks_each(int head_size, int operand_bytes) const {
    return operand_bytes == 2 && head_size * operand_bytes <= paired_prefill_query_bytes ? 2 : 1;
  }
};

}  // namespace kvfuse

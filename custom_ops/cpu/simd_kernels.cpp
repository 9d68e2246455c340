// Compiled once for each instruction set; KVFUSE_ISA names the table that it defines.
#include "cpu/decode.h"
#include "cpu/delta_rule.h"
#include "cpu/dots.h"
#include "cpu/prefill.h"

namespace kvfuse::cpu {
namespace {

constexpr int kFewRows = kLanes + kLanes / 4;

void attend(const AttentionTask& task) {
  if (task.rows > kFewRows * task.kv_heads) return attend_many(task);
  with_cache_type(task.cache_type, [&](auto element) { attend_few<decltype(element)>(task); });
}

void to_float(DType type, const void* from, float* to, int count) {
  with_float_type(
      type, [&](auto element) { convert(static_cast<const decltype(element)*>(from), to, count); });
}

void from_float(DType type, const float* from, void* to, int count) {
  with_cache_type(type,
                  [&](auto element) { convert(from, static_cast<decltype(element)*>(to), count); });
}

}  // namespace

const Isa KVFUSE_ISA = {kLanes,   kFewRows,   kStripRows, kMostStrips,   attend,
                        to_float, from_float, index_keys, multiply_rows, advance_state};

}  // namespace kvfuse::cpu

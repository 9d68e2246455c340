// The keys of an AttentionTask, a block at a time. Part of simd_kernels.cpp.
#pragma once

#include "cpu/isa.h"
#include "cpu/simd.h"

namespace kvfuse::cpu {
namespace {

constexpr int kCacheLine = 64;
constexpr float kHidden = -__builtin_inff();

// The next slots that hold a token. Others are never read: they may hold NaN. A short block is
// filled up with its first slot.
struct KeyBlock {
  int slots[kKeysPerBlock];
  int64_t places[kKeysPerBlock];  // in elements, the same in both caches
  int count;

  void fill(const AttentionTask& task, int& next) {
    const int first = next, end = task.end;
    const SlotMap map = task.map;
    const bool is_full = end - first >= kKeysPerBlock &&
                         !(task.occupied && std::memchr(task.occupied + first, 0, kKeysPerBlock));
    if (is_full) {
      for (int i = 0; i < kKeysPerBlock; ++i) slots[i] = first + i;
      count = kKeysPerBlock;
      next += kKeysPerBlock;
    } else {
      for (count = 0; next < end && count < kKeysPerBlock; ++next) {
        slots[count] = next;
        count += !task.occupied || task.occupied[next];
      }
      if (!count) return;
      for (int i = count; i < kKeysPerBlock; ++i) slots[i] = slots[0];
    }
    if (map.pages) {
      for (int i = 0; i < kKeysPerBlock; ++i) {
        const bool follows = i && slots[i] == slots[i - 1] + 1 && --left_in_page_;
        places[i] = follows ? places[i - 1] + map.stride : map.place(slots[i]);
        if (!follows) left_in_page_ = map.page_size - slots[i] % map.page_size;
      }
    } else {
      const auto stride = static_cast<uint32_t>(map.stride);
      for (int i = 0; i < kKeysPerBlock; ++i)
        places[i] = map.first + int64_t{stride} * static_cast<uint32_t>(slots[i]);
    }
  }

  bool is_within(int first, int last) const {
    return count == kKeysPerBlock && slots[0] >= first && slots[kKeysPerBlock - 1] <= last;
  }

 private:
  int left_in_page_;
};

// Calls visit(block, next). After the last block, `next` is that block again.
template <class Visit>
inline void for_each_block(const AttentionTask& task, Visit visit) {
  KeyBlock blocks[2];
  int slot = task.begin;
  blocks[0].fill(task, slot);
  for (int now = 0; blocks[now].count; now ^= 1) {
    KeyBlock& next = blocks[now ^ 1];
    next.fill(task, slot);
    visit(blocks[now], next.count ? next : blocks[now]);
  }
}

inline void prefetch(const void* from, int bytes) {
  for (int offset = 0; offset < bytes; offset += kCacheLine)
    __builtin_prefetch(static_cast<const char*>(from) + offset, 0, 2);
}

template <class From, class To>
inline void convert(const From* from, To* to, int count) {
  for (int i = 0; i < count; i += kLanes) store(to + i, load(from + i));
}

template <class Function>
inline void with_float_type(DType type, Function function) {
  if (type == DType::kHalf) return function(Half{});
  if (type == DType::kBFloat) return function(BFloat{});
  function(float{});
}

template <class Function>
inline void with_cache_type(DType type, Function function) {
  if (type == DType::kFloat8) return function(Float8{});
  if (type == DType::kInt8) return function(int8_t{});
  with_float_type(type, function);
}

// One row's bias for each slot of the block.
void read_bias(const AttentionTask& task, const KeyBlock& block, int row, float* to) {
  with_float_type(task.bias_type, [&](auto element) {
    const auto* from = static_cast<const decltype(element)*>(task.bias[row]);
    if (block.is_within(0, block.slots[0] + kKeysPerBlock - 1))
      return convert(from + block.slots[0], to, kKeysPerBlock);
    decltype(element) gathered[kKeysPerBlock];
    for (int i = 0; i < kKeysPerBlock; ++i) gathered[i] = from[block.slots[i]];
    convert(gathered, to, kKeysPerBlock);
  });
}

}  // namespace
}  // namespace kvfuse::cpu

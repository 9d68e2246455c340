#include "shared/contracts.h"

namespace kvfuse {
namespace {

constexpr int64_t kMostHeads = 4096;

int bounded(const Attributes& attributes, const char* name, int64_t lowest, int64_t highest) {
  const int64_t value = attributes.integer(name);
  require(value >= lowest && value <= highest, name, " is ", value, ", outside ", lowest, " to ",
          highest);
  return static_cast<int>(value);
}

void expect_rank(const char* name, const Tensor& tensor, size_t rank) {
  require(tensor && tensor.shape.rank() == rank, name, " has shape ", tensor.shape, ", not ", rank,
          " axes");
}

std::string describe(const Fault& fault) {
  const std::string length = text("seqlens_k is ", fault.value, " in row ", fault.row, ": ");
  const long long total = fault.value + 1;
  switch (fault.kind) {
    case FaultKind::kNegativeLength: return text(length, "it must be at least 0");
    case FaultKind::kAboveCapacity:
      return text(length, total, " tokens exceed the cache's capacity of ", fault.limit);
    case FaultKind::kAbovePrompt:
      return text(length, total, " tokens exceed the total_sequence_length of ", fault.limit);
    case FaultKind::kBelowNewTokens:
      return text(length, "a total of ", total, " is below the step's ", fault.limit,
                  " new tokens");
    case FaultKind::kBeyondPast:
      return text(length, "that needs ", fault.position, " earlier tokens, and the past holds ",
                  fault.limit);
    case FaultKind::kPositionOutside:
      return text(length, "position ", fault.position, " is outside the rotary table of ",
                  fault.limit, " rows");
    case FaultKind::kMaskNotRightPadded:
      return text(length, "this model counts the ones in attention_mask, so its padding must be ",
                  "on the right; kvfuse.KVCache takes any padding");
    case FaultKind::kTokenOutside:
      return text("token id ", fault.value, " at index ", fault.row,
                  " is outside the vocabulary of ", fault.limit);
    default:
      return text(length, "the slots from ", fault.position, " on do not fit the capacity of ",
                  fault.limit);
  }
}

}  // namespace

void check_version(int64_t version) {
  require(version <= kFormatVersion, "the model uses ", kDomain, " version ", version,
          ", and this kvfuse reads up to ", kFormatVersion, "; upgrade kvfuse");
}

void raise_if(const Fault& fault) {
  if (fault.kind != FaultKind::kNone) throw Error(describe(fault));
}

void raise_overflow(const std::vector<Span>& spans, int64_t needed, int64_t capacity) {
  for (size_t row = 0; row < spans.size(); ++row) {
    if (spans[row].total > capacity)
      raise_if(
          {FaultKind::kAboveCapacity, static_cast<int>(row), spans[row].total - 1, capacity, 0});
  }
  throw Error(text("seqlens_k fits, but a total_sequence_length of ", needed,
                   " exceeds the cache's capacity of ", capacity));
}

StepSizes check_locate(const std::vector<Tensor>& inputs, const int32_t* total_length) {
  using In = LocateInputs;
  require(inputs.size() > In::kFirstCache, "Locate needs a cache");
  const Shape& tokens = inputs[In::kTokens].shape;
  require(tokens.rank() >= 2 && tokens[0] > 0 && tokens[1] > 0,
          "a step needs at least one row and one token; its shape is ", tokens);
  const int64_t batch = tokens[0];
  const Tensor &mask = inputs[In::kMask], &seqlens = inputs[In::kSeqlens];
  StepSizes step{tokens[1], inputs[In::kFirstCache].shape[2], 0};
  if (mask) {
    step.total_length = mask.shape[1];
    expect_shape("attention_mask", mask, {batch, step.total_length});
  } else {
    require(seqlens && seqlens.shape.elements() == batch, "seqlens_k has shape ", seqlens.shape,
            " for a batch of ", batch);
    require(total_length, "total_sequence_length must hold one number");
    step.total_length = *total_length;
  }
  require(step.total_length >= step.tokens,
          "seqlens_k cannot fit: ", mask ? "the width of attention_mask" : "total_sequence_length",
          " is ", step.total_length, ", below the step's ", step.tokens, " new tokens");
  require(step.capacity() <= kLongestCache, "seqlens_k cannot fit: a cache of ", step.capacity(),
          " slots exceeds the limit of ", kLongestCache);
  expect_shape("position_ids", inputs[In::kPositionIds], {batch, step.tokens});
  const Tensor& limit = inputs[In::kPositionLimit];
  require(!limit || limit.shape.elements() == 1, "position_limit must hold one number");
  for (size_t index = In::kFirstCache; index < inputs.size(); ++index) {
    const Shape& cache = inputs[index].shape;
    require(cache.rank() == 4 && cache[0] == batch && cache[2] == step.past_length,
            "a past has shape ", cache, ", but the batch is ", batch, " and the first past holds ",
            step.past_length, " slots");
  }
  return step;
}

Heads::Heads(const Attributes& attributes)
    : queries(bounded(attributes, "num_heads", 1, kMostHeads)),
      kv(bounded(attributes, "kv_num_heads", 1, kMostHeads)),
      size(bounded(attributes, "head_size", 8, kLargestHeadSize)) {
  require(queries % kv == 0, "num_heads is not a multiple of kv_num_heads");
  require(size % 8 == 0, "head_size is ", size, ", not a multiple of 8");
}

AppendSettings::AppendSettings(const Attributes& attributes)
    : heads(attributes),
      rotary_size(bounded(attributes, "rotary_size", 0, heads.size)),
      interleaved(attributes.integer("interleaved") != 0) {
  require(rotary_size % 2 == 0, "rotary_size is odd");
}

void AppendSettings::check(const std::vector<Tensor>& inputs) const {
  using In = AppendInputs;
  const Tensor &query = inputs[In::kQuery], &key = inputs[In::kKey], &past = inputs[In::kPastKey];
  expect_rank("query", query, 3);
  const int64_t batch = query.shape[0], tokens = query.shape[1];
  require(bool(key) == bool(inputs[In::kValue]), "key and value must come together");
  expect_shape("query", query,
               {batch, tokens, heads.query_width() + (key ? 0 : 2 * heads.kv_width())});
  expect_shape("key", key, {batch, tokens, heads.kv_width()});
  expect_shape("value", inputs[In::kValue], {batch, tokens, heads.kv_width()});
  expect_shape("past_key", past, {batch, heads.kv, past.shape[2], heads.size});
  expect_shape("past_value", inputs[In::kPastValue], past.shape);
  expect_shape("spans", inputs[In::kSpans], {batch, 2});
  const Tensor& occupied = inputs[In::kOccupied];
  expect_shape("occupied", occupied, {batch, std::max(occupied.shape[1], past.shape[2])});
  for (int index : {In::kCos, In::kSin}) {
    require(bool(inputs[index]) == (rotary_size > 0), "cos and sin go with a rotary_size");
    expect_shape("cos or sin", inputs[index], {batch, tokens, rotary_size / 2});
  }
}

AttentionSettings::AttentionSettings(const Attributes& attributes)
    : heads(attributes),
      scale(attributes.real("scale")),
      softcap(attributes.real("softcap")),
      window(bounded(attributes, "window", 0, INT32_MAX)) {}

void AttentionSettings::check(const std::vector<Tensor>& inputs) const {
  using In = AttentionInputs;
  const Tensor &query = inputs[In::kQuery], &keys = inputs[In::kKeys];
  const int64_t batch = query.shape[0], capacity = keys.shape[2];
  expect_shape("query", query, {batch, query.shape[1], heads.query_width()});
  expect_shape("key_cache", keys, {batch, heads.kv, capacity, heads.size});
  expect_shape("value_cache", inputs[In::kValues], keys.shape);
  expect_shape("spans", inputs[In::kSpans], {batch, 2});
  expect_shape("occupied", inputs[In::kOccupied], {batch, capacity});
  require(capacity <= kLongestCache, "the cache exceeds the limit of ", kLongestCache, " slots");
}

}  // namespace kvfuse

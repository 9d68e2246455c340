#include "shared/sparse_contracts.h"

namespace kvfuse {
namespace {

constexpr int64_t kWidestRow = int64_t{1} << 28, kMostRows = int64_t{1} << 30;
constexpr int64_t kMostDraftSteps = 1024;

PageTable paged_table(const Tensor& table, const Tensor& cache) {
  require(table && table.shape.rank() == 2 && table.shape.elements() > 0, "block_table has shape ",
          table.shape, ", not [requests,pages]");
  require(cache && cache.shape.rank() >= 2 && cache.shape[1] > 0, "the cache has shape ",
          cache.shape, ", not [pages,page size,...]");
  require(table.shape[1] <= kLongestCache / cache.shape[1], "block_table exceeds the limit of ",
          kLongestCache, " slots a row");
  require(cache.shape[0] <= INT32_MAX / cache.shape[1] && table.shape[0] <= kMostRows,
          "the cache exceeds the limit of ", INT32_MAX, " slots");
  return {table.as<int>(), int(table.shape[0]), int(table.shape[1]), int(cache.shape[1]),
          int(cache.shape[0])};
}

RaggedSlots ragged(const Tensor& slots, const Tensor& offsets, int rows) {
  require(bool(slots) == bool(offsets), "a list's slots and offsets must come together");
  if (!slots) return {};
  expect_shape("offsets", offsets, {rows + 1});
  require(slots.shape.rank() == 1 && slots.shape[0] >= rows && slots.shape[0] <= kMostRows,
          "slots has shape ", slots.shape, ", not one axis of ", rows, " to ", kMostRows);
  return {slots.as<int>(), offsets.as<int>(), int(slots.shape[0]), int(slots.shape[0] / rows)};
}

}  // namespace

int rows_of(const Tensor& tensor) {
  require(tensor && tensor.shape.rank() > 0, "an input is omitted, or has no axis");
  const int64_t rows = with_last(tensor, 1).elements();
  require(rows <= kMostRows && tensor.shape.last() <= kWidestRow, "shape ", tensor.shape,
          " exceeds the limit of ", kMostRows, " rows of ", kWidestRow);
  return int(rows);
}

SelectSettings::SelectSettings(const Attributes& attributes, bool of_blocks)
    : k(bounded(attributes, of_blocks ? "count" : "k", 1, kWidestRow)),
      block_size(of_blocks ? bounded(attributes, "block_size", 1, kLongestCache) : 1),
      sorted(!of_blocks && attributes.integer("sorted")) {}

void SelectSettings::check(const std::vector<Tensor>& inputs) const {
  const Tensor& scores = inputs[kScores];
  expect_per_row("ends", inputs[kEnds], rows_of(scores));
  if (inputs.size() > kLabels) expect_shape("labels", inputs[kLabels], scores.shape);
  require(inputs[kEnds] || k <= scores.shape.last(), "k is ", k, ", greater than the ",
          scores.shape.last(), " columns");
}

PageTable PackSettings::check(const std::vector<Tensor>& inputs) {
  const int rows = rows_of(inputs[kIndices]);
  require(inputs[kRequests] && inputs[kIndices].shape.elements() <= kMostRows,
          "PackSlots needs requests, and at most ", kMostRows, " indices");
  expect_per_row("requests", inputs[kRequests], rows);
  expect_per_row("valid", inputs[kValid], rows);
  return paged_table(inputs[kTable], inputs[kCache]);
}

WindowSettings::WindowSettings(const Attributes& attributes)
    : window(bounded(attributes, "window", 1, kLongestCache)),
      draft_tokens(bounded(attributes, "draft_tokens", 0, kLongestCache)) {}

PageTable WindowSettings::check(const std::vector<Tensor>& inputs) const {
  const int64_t rows = inputs[kRequests].shape.elements();
  require(inputs[kRequests] && rows <= kMostRows / width(),
          "WindowSlots needs requests, and at most ", kMostRows, " slots");
  require(draft_tokens ? inputs[kSpans] && !inputs[kPositions] && !inputs[kReplayStarts]
                       : inputs[kPositions] && !inputs[kSpans],
          "WindowSlots takes positions, or spans and draft_tokens");
  const PageTable table = paged_table(inputs[kTable], inputs[kCache]);
  expect_per_row("valid", inputs[kValid], rows);
  expect_per_row("positions", inputs[kPositions], rows);
  expect_per_row("replay_starts", inputs[kReplayStarts], table.requests);
  expect_shape("spans", inputs[kSpans], {table.requests, 2});
  return table;
}

SlotAttentionSettings::Lists SlotAttentionSettings::check(const std::vector<Tensor>& inputs) const {
  const Tensor &query = inputs[kQuery], &keys = inputs[kKeys];
  const Heads& heads = attention.heads;
  const int rows = rows_of(query);
  require(rows > 0 && inputs[kSlots], "SlotAttention needs a row, and slots");
  require((is_float(keys.type) || is_quantised(keys.type)) && inputs[kValues].type == keys.type,
          "the caches must be of one type: a float type, fp8 or int8");
  const bool is_dense = heads.kv == 1 && keys.shape[1] == 1;
  expect_shape("the key cache", keys,
               {keys.shape[0], keys.shape[1], is_dense ? keys.shape[2] : heads.kv, heads.size});
  expect_shape("the value cache", inputs[kValues], keys.shape);
  const int64_t slots = keys.shape.elements() / heads.kv_width();
  require(slots > 0 && slots <= INT32_MAX, "a paged cache has ", slots, " slots, not 1 to ",
          INT32_MAX);
  const Lists lists{ragged(inputs[kSlots], inputs[kOffsets], rows),
                    ragged(inputs[kWindowSlots], inputs[kWindowOffsets], rows), rows, int(slots)};
  require(lists.selected.width <= kLongestCache - lists.window.width,
          "the lists exceed the limit of ", kLongestCache, " slots a row");
  attention.check(as_paged(inputs, lists));
  return lists;
}

std::vector<Tensor> SlotAttentionSettings::as_paged(const std::vector<Tensor>& inputs,
                                                    const Lists& lists) const {
  using To = AttentionInputs;
  const Tensor &query = inputs[kQuery], &keys = inputs[kKeys];
  const Shape cache{lists.slot_count, 1, attention.heads.kv, attention.heads.size};
  std::vector<Tensor> paged(To::kCount);
  paged[To::kQuery] = {query.type, {lists.rows, query.shape.last()}, query.data};
  paged[To::kKeys] = {keys.type, cache, keys.data};
  paged[To::kValues] = {keys.type, cache, inputs[kValues].data};
  paged[To::kSpans] = {DType::kInt32, {lists.rows, 2}, nullptr};
  paged[To::kPages] = {DType::kInt32, {lists.rows, lists.width()}, nullptr};
  paged[To::kOffsets] = {DType::kInt32, {lists.rows + 1}, nullptr};
  paged[To::kSinks] = inputs[kSinks];
  paged[To::kKeyScale] = inputs[kKeyScale], paged[To::kValueScale] = inputs[kValueScale];
  return paged;
}

IndexerSettings::IndexerSettings(const Attributes& attributes, bool of_candidates)
    : heads(bounded(attributes, "num_heads", 1, kMostHeads)),
      size(bounded(attributes, "head_size", 1, kLargestHeadSize)),
      block_size(of_candidates ? bounded(attributes, "block_size", 1, kLongestCache) : 0) {}

PageTable IndexerSettings::check(const std::vector<Tensor>& inputs) const {
  const Tensor &query = inputs[kQuery], &keys = inputs[kKeys], &scale = inputs[kKeyScale];
  const int rows = rows_of(query);
  require(is_float(query.type) && is_float(inputs[kWeights].type) &&
              (is_float(keys.type) || keys.type == DType::kFloat8),
          "the indexer needs a query and weights of a float type, and keys of one or fp8");
  expect_shape("query", query, with_last(query, heads * size));
  expect_shape("weights", inputs[kWeights], with_last(query, heads));
  expect_per_row("ends", inputs[kEnds], rows);
  expect_per_row("requests", inputs[kRequests], rows);
  if (block_size) {
    const Tensor& candidates = inputs[kCandidates];
    require(candidates && candidates.shape.last() <= kWidestRow / block_size,
            "CandidateLogits needs candidates, of at most ", kWidestRow, " tokens");
    expect_shape("candidates", candidates, with_last(query, candidates.shape.last()));
  }

  PageTable table{};
  if (inputs[kTable]) {
    expect_shape("keys", keys, {keys.shape[0], keys.shape[1], 1, size});
    table = paged_table(inputs[kTable], keys);
  } else {
    expect_shape("keys", keys, {keys.shape[0], 1, keys.shape[2], size});
    table = paged_table({DType::kInt32, {keys.shape[0], 1}, nullptr},
                        {keys.type, {keys.shape[0], keys.shape[2]}, nullptr});
  }
  const int64_t slots = keys.shape.elements() / size, scales = scale.shape.elements();
  require(!scale || scales == 1 || scales == slots, "key_scale must hold 1 or ", slots,
          " numbers; its shape is ", scale.shape);
  require(inputs[kRequests] || rows % table.requests == 0, rows, " rows do not divide among ",
          table.requests, " requests");
  return table;
}

Shape IndexerSettings::output_shape(const std::vector<Tensor>& inputs,
                                    const PageTable& table) const {
  return with_last(inputs[kQuery],
                   block_size ? inputs[kCandidates].shape.last() * block_size : table.capacity());
}

MarkovSettings::MarkovSettings(const Attributes& attributes)
    : steps(bounded(attributes, "steps", 1, kMostDraftSteps)) {}

void MarkovSettings::check_matrices(const Tensor& embedding, const Tensor& projection) {
  require(is_float(projection.type) && embedding.type == projection.type &&
              projection.shape.rank() == 2 && projection.shape.elements() > 0 &&
              projection.shape[0] <= kLongestCache && projection.shape[1] <= kLongestCache,
          "the embedding and the projection must be matrices of one float type");
  expect_shape("the embedding", embedding, projection.shape);
}

void MarkovSettings::check(const std::vector<Tensor>& inputs) const {
  for (const Tensor& input : inputs) require(bool(input), "MarkovSample lacks an input");
  check_matrices(inputs[kEmbedding], inputs[kProjection]);
  const int64_t batch = inputs[kBase].shape[0];
  expect_shape("base", inputs[kBase], {batch, steps, inputs[kProjection].shape[0]});
  require(rows_of(inputs[kBase]) > 0, "a step needs at least one row");
  expect_per_row("anchors", inputs[kAnchors], batch);
  expect_per_row("temperatures", inputs[kTemperatures], batch);
  expect_per_row("seeds", inputs[kSeeds], batch);
  expect_per_row("positions", inputs[kPositions], batch);
}

}  // namespace kvfuse

#include "runtime/cache_store.h"

namespace kvfuse::gpu {

using In = AppendInputs;

CacheStore::CacheStore(Builder& builder, const Node& append)
    : settings(append),
      query_(builder.write_activation(append.outputs[0])),
      keys_(builder.write(append.outputs[1])),
      values_(builder.write(append.outputs[2])),
      layout_(Builder::instance("CacheLayout", query_.type, keys_.type, settings.heads.queries,
                                settings.heads.kv, settings.heads.size, settings.rotary_size,
                                settings.interleaved)),
      grow_(builder.kernel("grow", "GrowParams")) {
  for (int index = 0; index < In::kCount; ++index) {
    const ValueId id = append.input(index);
    const bool only_shape = index <= In::kValue || index == In::kOccupied;
    inputs_.push_back(only_shape ? &builder.shape_of(id) : &builder.read(id));
  }
  for (int index : {In::kQuery, In::kPastKey, In::kPastValue, In::kSpans, In::kOccupied})
    require(bool(input(index)), "Append lacks input ", index);
  for (ValueId id : {append.input(In::kPastKey), append.input(In::kPastValue), append.outputs[2]})
    expect_type(builder.value(id), keys_.type);
  for (int index : {In::kCos, In::kSin})
    expect_type(builder.value(append.input(index)), DType::kFloat);
  expect_type(builder.value(append.input(In::kSpans)), DType::kInt32);
}

void CacheStore::infer() {
  settings.check(tensors(inputs_));
  query_.shape = input(In::kQuery).shape.with(2, settings.heads.query_width());
  keys_.shape = values_.shape = input(In::kPastKey).shape.with(2, input(In::kOccupied).shape[1]);
}

CacheParams CacheStore::prepare(const Step& step) const {
  const int64_t heads = keys_.shape[0] * keys_.shape[1];
  const int64_t slot_words = settings.heads.size * size_of(keys_.type) / 16;
  for (const auto& [past, present] :
       {std::pair(&input(In::kPastKey), &keys_), {&input(In::kPastValue), &values_}}) {
    if (past->data == present->data) continue;
    const GrowParams params{past->data, present->data, heads, past->shape[2] * slot_words,
                            present->shape[2] * slot_words};
    step.launch(grow_, grid_for(heads * params.present_words), params);
  }
  return {query_.data,
          keys_.data,
          values_.data,
          input(In::kSpans).as<Span>(),
          input(In::kCos).as<float>(),
          input(In::kSin).as<float>(),
          static_cast<int>(query_.shape[1]),
          keys_.shape[2],
          step.verdict};
}

// ORT shows a full shared buffer only by refusing a longer present.
void CacheStore::explain_refusal(Device& device, const Operand& output) const {
  const int64_t capacity = input(In::kPastKey).shape[2];
  if (&output == &query_ || keys_.shape[2] == capacity) return;
  std::vector<Span> spans(keys_.shape[0]);
  device.download(spans.data(), input(In::kSpans).data, spans.size() * sizeof(Span));
  raise_overflow(spans, keys_.shape[2], capacity);
}

namespace {

class Append : public Stage {
 public:
  Append(Builder& builder, const Node& node)
      : store_(builder, node),
        query_(builder.read(node.input(In::kQuery))),
        key_(builder.read(node.input(In::kKey))),
        value_(builder.read(node.input(In::kValue))),
        kernel_(builder.kernel("append", "AppendParams", store_.layout(), query_.type, key_.type,
                               value_.type)) {}

  void infer() override { store_.infer(); }

  void launch(const Step& step) const override {
    const Heads& heads = store_.settings.heads;
    const int64_t rows = query_.shape[0] * query_.shape[1];
    step.launch(kernel_, grid_for(rows * (heads.query_width() + 2 * heads.kv_width()) / kChunk),
                AppendParams{query_.data, key_.data, value_.data, rows, store_.prepare(step)});
  }

  void explain_refusal(Device& device, const Operand& output) const override {
    store_.explain_refusal(device, output);
  }

 private:
  CacheStore store_;
  const Operand &query_, &key_, &value_;
  const Kernel* kernel_;
};

}  // namespace

std::unique_ptr<Stage> make_append(Builder& builder, const Node& node) {
  return std::make_unique<Append>(builder, node);
}

}  // namespace kvfuse::gpu

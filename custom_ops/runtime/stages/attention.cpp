// Attention: the decode kernel for a few tokens a row, and the prefill kernel for more.
// SlotAttention: the decode kernel, on a block table that a kernel before it makes.
#include "hip/attention/params.h"
#include "hip/sparse/params.h"
#include "runtime/stages/cache_store.h"
#include "shared/sparse_contracts.h"

namespace kvfuse::gpu {
namespace {

constexpr int kTileRows = 16, kNarrowTileRows = 8;
constexpr int kMostDecodedTokens = 8;

bool is_read_once(const Builder& builder, ValueId id) {
  int64_t reads = 0;
  for (const Node& node : builder.graph().nodes)
    reads += std::count(node.inputs.begin(), node.inputs.end(), id);
  return reads == 1 && !builder.is_output(id);
}

// What the two share. Tensors are in the order of Attention's inputs.
class Attending : public Stage {
 public:
  int64_t zero_bytes() const override {
    return starts_bytes() + most_split_blocks() * kTileRows * (kWidestSlice / 2 + 2) * 8;
  }

 protected:
  using In = AttentionInputs;
  struct Variant {
    Kernel* kernel;
    int rows;
  };

  Attending(Builder& builder, const Node& node, const AttentionSettings& settings)
      : settings_(settings),
        output_(builder.write_activation(node.outputs[0])),
        multiprocessors_(builder.properties().multiprocessors),
        waves_(kThreads / builder.properties().wave_size) {
    builder.prefetch_plan.add_attention();
  }

  std::string form(DType query, DType cache, DType bias, DType sinks, bool paged, bool masked,
                   bool shifted) const {
    const Heads& heads = settings_.heads;
    return Builder::instance("AttentionForm", query, cache, output_.type, bias, sinks,
                             heads.queries, heads.kv, heads.size, paged, masked,
                             settings_.softcap > 0, shifted);
  }

  bool has_narrow_tile(const Builder& builder) const {
    return builder.properties().vendor == Vendor::kNvidia &&
           settings_.heads.group() <= kNarrowTileRows;
  }

  int64_t jobs(const Slots& slots, const Variant& variant) const {
    const Heads& heads = settings_.heads;
    const QueryTile tile(heads.group(), variant.rows);
    const int64_t batch = slots.sizes.batch, tokens = slots.sizes.tokens;
    const int64_t runs = slots.pages ? (tokens + batch * (tile.tokens - 1)) / tile.tokens
                                     : batch * ceil_div(tokens, tile.tokens);
    return tokens ? runs * heads.kv * tile.head_tiles * ceil_div(heads.size, kWidestSlice) : 0;
  }

  // A split has a tile of slots for each wave, so a small cache has work for few.
  Grid split(int64_t jobs, const Slots& slots) const {
    int64_t splits = multiprocessors_ / std::max<int64_t>(jobs, 1);
    if (!slots.pages)
      splits = std::min(splits, ceil_div(slots.sizes.page_size, kTileRows * waves_));
    return {jobs, std::max<int64_t>(splits, 1)};
  }

  AttentionParams params(const Step& step, const std::vector<Tensor>& in, const Slots& slots,
                         Feed bias) const {
    const Shape& shape = in[In::kBias].shape;
    return {in[In::kQuery].data,
            in[In::kKeys].data,
            in[In::kValues].data,
            slots,
            in[In::kOccupied].as<bool>(),
            scale_of(in[In::kKeyScale]),
            scale_of(in[In::kValueScale]),
            in[In::kKeyOffset].as<float>(),
            bias,
            shape[0] == 1 ? 0 : shape[1] * shape[2],
            shape[1] == 1 ? 0 : shape[2],
            in[In::kSinks].data,
            settings_.scale,
            settings_.softcap,
            settings_.window,
            settings_.causal,
            false,
            reinterpret_cast<unsigned*>(step.zeros),
            reinterpret_cast<unsigned long long*>(step.zeros + starts_bytes()),
            output_.data,
            {},
            step.verdict};
  }

  AttentionSettings settings_;
  std::vector<const Operand*> inputs_;  // in the node's order
  Operand& output_;
  int multiprocessors_, waves_;

 private:
  int64_t most_split_blocks() const { return multiprocessors_; }
  int64_t starts_bytes() const { return aligned(most_split_blocks() * sizeof(unsigned)); }
};

class Attention : public Attending {
 public:
  Attention(Builder& builder, const Node& node)
      : Attending(builder, node, AttentionSettings(node)) {
    for (int index = 0; index < In::kCount; ++index) {
      const ValueId id = node.input(index);
      inputs_.push_back(index == In::kBias ? &builder.feed(id) : &builder.read(id));
      require(index > In::kSpans || input(index), "Attention lacks input ", index);
    }
    const auto value = [&](int index) -> const Value& { return builder.value(node.input(index)); };
    const DType cache = input(In::kKeys).type;
    expect_type(value(In::kValues), cache);
    expect_type(value(In::kOccupied), DType::kBool);
    for (int index : {In::kSpans, In::kPages, In::kOffsets})
      expect_type(value(index), DType::kInt32);
    for (int index : {In::kQuery, In::kBias, In::kSinks}) expect_float(value(index));

    const std::string type =
        form(input(In::kQuery).type, cache, input(In::kBias).type, input(In::kSinks).type,
             bool(input(In::kPages)), bool(input(In::kOccupied)), bool(input(In::kKeyOffset)));
    const auto add_decoder = [&](int rows) {
      decoders_.push_back({builder.bulk_kernel("decode", "AttentionParams", type, rows), rows});
    };
    if (has_narrow_tile(builder)) add_decoder(kNarrowTileRows);
    add_decoder(kTileRows);
    decoders_.front().kernel->is_in_monokernel = true;
    prefill_ = {builder.bulk_kernel("prefill", "AttentionParams", type), kTileRows * waves_};
    // Where two blocks fit, one's softmax overlaps the other's products.
    if (settings_.heads.size <= 64 && cache != DType::kFloat) prefill_.kernel->resident = 2;
    const Heads& heads = settings_.heads;
    offer_ = {heads.queries, heads.size, [this, type](Builder& taker) {
                unmerged_ =
                    taker.kernel("decode", "AttentionParams", type, decoders_.front().rows, false);
              }};
    if (Unmerged::suits(heads.queries, heads.size) && is_read_once(builder, node.outputs[0]))
      output_.offer = &offer_;
  }

  void infer() override {
    settings_.check(tensors(inputs_));
    output_.shape = input(In::kQuery).shape;
    if (unmerged_)
      output_.least_bytes = ceil_div(multiprocessors_, settings_.heads.kv) *
                                Unmerged::floats_of_split(offer_.heads, offer_.size) *
                                sizeof(float) +
                            sizeof *Unmerged::splits;
  }

  void launch(const Step& step) const override {
    const Slots slots = slots_of(input(In::kQuery), input(In::kKeys), input(In::kSpans),
                                 input(In::kPages), input(In::kOffsets));
    auto [kernel, grid] = choose(slots);
    AttentionParams launched = params(step, tensors(inputs_), slots, step.feed(input(In::kBias)));
    launched.past_is_settled = input(In::kKeys).written_spans == &input(In::kSpans) &&
                               input(In::kValues).written_spans == &input(In::kSpans);
    if (unmerged_ && output_.shape.elements() == settings_.heads.query_width()) {
      // At the far end, the layer before's count is likely to be still there, as a first guess.
      auto* end = reinterpret_cast<unsigned long long*>(output_.as<char>() + output_.least_bytes);
      output_.offer->launched = launched.unmerged = {end - 1, static_cast<int>(grid.y)};
      kernel = unmerged_;
    }
    step.launch(kernel, grid, launched);
  }

 private:
  const Operand& input(int index) const { return *inputs_[index]; }

  // Nothing here depends on the length, so a captured step serves every length.
  std::pair<const Kernel*, Grid> choose(const Slots& slots) const {
    const int64_t tokens =
        slots.pages ? ceil_div(slots.sizes.tokens, slots.sizes.batch) : slots.sizes.tokens;
    const bool fits_narrow = tokens * settings_.heads.group() <= decoders_.front().rows;
    const Variant& decode = fits_narrow ? decoders_.front() : decoders_.back();
    const int64_t count = jobs(slots, decode);
    if (tokens > kMostDecodedTokens && count > multiprocessors_)
      return {prefill_.kernel, {jobs(slots, prefill_)}};
    return {decode.kernel, split(count, slots)};
  }

  std::vector<Variant> decoders_;  // the narrowest first
  Variant prefill_;
  UnmergedOffer offer_;
  const Kernel* unmerged_ = nullptr;
};

class SlotAttention : public Attending {
  using Own = SlotAttentionSettings;

 public:
  SlotAttention(Builder& builder, const Node& node)
      : Attending(builder, node, Own(node).attention),
        own_(node),
        join_(builder.bulk_kernel("join_slots", "JoinParams", 0)) {
    for (int index = 0; index <= Own::kValueScale; ++index) {
      inputs_.push_back(&builder.read(node.input(index)));
      require(index > Own::kOffsets || *inputs_.back(), "SlotAttention lacks input ", index);
    }
    const auto value = [&](int index) -> const Value& { return builder.value(node.input(index)); };
    const DType cache = inputs_[Own::kKeys]->type;
    expect_type(value(Own::kValues), cache);
    for (int index = Own::kSlots; index <= Own::kWindowOffsets; ++index)
      expect_type(value(index), DType::kInt32);
    for (int index : {Own::kQuery, Own::kSinks}) expect_float(value(index));
    const std::string type = form(inputs_[Own::kQuery]->type, cache, DType::kUndefined,
                                  inputs_[Own::kSinks]->type, true, false, false);
    const int rows = has_narrow_tile(builder) ? kNarrowTileRows : kTileRows;
    decode_ = {builder.bulk_kernel("decode_joined", "AttentionParams", type, rows), rows};
  }

  void infer() override {
    const Own::Lists lists = own_.check(tensors(inputs_));
    rows_ = lists.rows, width_ = lists.width();
    output_.shape = inputs_[Own::kQuery]->shape;
  }

  // The spans, the offsets and the pages.
  int64_t scratch_bytes() const override { return (rows_ * (3 + width_) + 1) * sizeof(int); }

  void launch(const Step& step) const override {
    const auto inputs = tensors(inputs_);
    const Own::Lists lists = own_.check(inputs);  // they have their addresses only now
    Span* const spans = reinterpret_cast<Span*>(step.scratch);
    int *const offsets = reinterpret_cast<int*>(spans + rows_), *const pages = offsets + rows_ + 1;
    step.launch(join_, {rows_},
                JoinParams{lists.selected, lists.window, lists.slot_count, spans, pages, offsets,
                           step.verdict});
    const Slots slots{
        {lists.rows, rows_, lists.slot_count, 1, width_}, spans, pages, offsets, Divisor(1)};
    step.launch(decode_.kernel, split(jobs(slots, decode_), slots),
                params(step, own_.as_paged(inputs, lists), slots, {}));
  }

 private:
  Own own_;
  const Kernel* join_;
  Variant decode_;
  int64_t rows_ = 0, width_ = 0;
};

}  // namespace

std::unique_ptr<Stage> make_attention(Builder& builder, const Node& node) {
  return std::make_unique<Attention>(builder, node);
}

std::unique_ptr<Stage> make_slot_attention(Builder& builder, const Node& node) {
  return std::make_unique<SlotAttention>(builder, node);
}

}  // namespace kvfuse::gpu

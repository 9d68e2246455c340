// Attention: the decode kernel for a few tokens a row, and the prefill kernel for more.
#include "runtime/cache_store.h"

namespace kvfuse::gpu {
namespace {

constexpr int kTileRows = 16, kNarrowTileRows = 8;
constexpr int kMostDecodedTokens = 8;

class Attention : public Stage {
  using In = AttentionInputs;

 public:
  Attention(Builder& builder, const Node& node)
      : settings_(node),
        output_(builder.write_activation(node.outputs[0])),
        multiprocessors_(builder.properties().multiprocessors) {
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

    const Heads& heads = settings_.heads;
    const std::string form = Builder::instance(
        "AttentionForm", input(In::kQuery).type, cache, output_.type, input(In::kBias).type,
        input(In::kSinks).type, heads.queries, heads.kv, heads.size, bool(input(In::kPages)),
        bool(input(In::kOccupied)), settings_.softcap > 0);
    const Properties& gpu = builder.properties();
    const auto add_decoder = [&](int rows) {
      decoders_.push_back({builder.bulk_kernel("decode", "AttentionParams", form, rows), rows});
    };
    if (gpu.vendor == Vendor::kNvidia && heads.group() <= kNarrowTileRows)
      add_decoder(kNarrowTileRows);
    add_decoder(kTileRows);
    decoders_.front().kernel->is_in_monokernel = true;
    prefill_ = {builder.bulk_kernel("prefill", "AttentionParams", form),
                kTileRows * kThreads / gpu.wave_size};
    // Where two blocks fit, one's softmax overlaps the other's products.
    if (heads.size <= 64 && cache != DType::kFloat) prefill_.kernel->resident = 2;
  }

  void infer() override {
    settings_.check(tensors(inputs_));
    output_.shape = input(In::kQuery).shape;
  }

  int64_t zero_bytes() const override {
    return starts_bytes() + most_split_blocks() * kTileRows * (kWidestSlice / 2 + 2) * 8;
  }

  void launch(const Step& step) const override {
    const Operand& bias = input(In::kBias);
    const Slots slots = slots_of(input(In::kQuery), input(In::kKeys), input(In::kSpans),
                                 input(In::kPages), input(In::kOffsets));
    const auto [kernel, grid] = choose(slots);
    step.launch(
        kernel, grid,
        AttentionParams{input(In::kQuery).data, input(In::kKeys).data, input(In::kValues).data,
                        slots, input(In::kOccupied).as<bool>(), scale_of(input(In::kKeyScale)),
                        scale_of(input(In::kValueScale)), step.feed(bias),
                        bias.shape[0] == 1 ? 0 : bias.shape[1] * bias.shape[2],
                        bias.shape[1] == 1 ? 0 : bias.shape[2], input(In::kSinks).data,
                        settings_.scale, settings_.softcap, settings_.window, settings_.causal,
                        reinterpret_cast<unsigned*>(step.zeros),
                        reinterpret_cast<unsigned long long*>(step.zeros + starts_bytes()),
                        output_.data, step.verdict});
  }

 private:
  struct Variant {
    Kernel* kernel;
    int rows;
  };

  const Operand& input(int index) const { return *inputs_[index]; }
  int64_t most_split_blocks() const { return multiprocessors_; }
  int64_t starts_bytes() const { return aligned(most_split_blocks() * sizeof(unsigned)); }

  int64_t jobs(const Slots& slots, const Variant& variant) const {
    const Heads& heads = settings_.heads;
    const QueryTile tile(heads.group(), variant.rows);
    const int64_t batch = slots.sizes.batch, tokens = slots.sizes.tokens;
    const int64_t runs = slots.pages ? (tokens + batch * (tile.tokens - 1)) / tile.tokens
                                     : batch * ceil_div(tokens, tile.tokens);
    return tokens ? runs * heads.kv * tile.head_tiles * ceil_div(heads.size, kWidestSlice) : 0;
  }

  // Nothing here depends on the length, so a captured step serves every length.
  std::pair<const Kernel*, Grid> choose(const Slots& slots) const {
    const int64_t tokens =
        slots.pages ? ceil_div(slots.sizes.tokens, slots.sizes.batch) : slots.sizes.tokens;
    const bool fits_narrow = tokens * settings_.heads.group() <= decoders_.front().rows;
    const Variant& decode = fits_narrow ? decoders_.front() : decoders_.back();
    const int64_t count = jobs(slots, decode);
    if (tokens > kMostDecodedTokens && count > multiprocessors_)
      return {prefill_.kernel, {jobs(slots, prefill_)}};
    return {decode.kernel,
            {count, std::max<int64_t>(multiprocessors_ / std::max<int64_t>(count, 1), 1)}};
  }

  AttentionSettings settings_;
  std::vector<const Operand*> inputs_;
  Operand& output_;
  int multiprocessors_;
  std::vector<Variant> decoders_;  // the narrowest first
  Variant prefill_;
};

}  // namespace

std::unique_ptr<Stage> make_attention(Builder& builder, const Node& node) {
  return std::make_unique<Attention>(builder, node);
}

}  // namespace kvfuse::gpu

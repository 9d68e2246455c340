// Attention: the decode kernel for a few tokens a row, and the prefill kernel for more.
#include "runtime/stages/attending.h"

namespace kvfuse::gpu {
namespace {

class Attention : public Attending {
 public:
  Attention(Builder& builder, const Node& node)
      : Attending(builder, node, AttentionSettings(node)) {
    for (int index = 0; index < In::kCount; ++index) {
      const ValueId id = node.input(index);
      inputs_.push_back(index == In::kBias ? &builder.feed(id) : &builder.read(id));
    }
    const DType cache = input(In::kKeyCache).type;
    const std::string type = form_with(kWidestSlice);
    const auto add_decoder = [&](int rows) {
      decoders_.push_back({builder.bulk_kernel("decode", "AttentionParams", type, rows), rows});
    };
    if (narrowest_tile() < kTileRows) add_decoder(narrowest_tile());
    add_decoder(kTileRows);
    decoders_.front().kernel->is_in_monokernel = true;
    prefill_ = {builder.bulk_kernel("prefill", "AttentionParams", type), kTileRows * waves_};
    const int operand_bytes = cache == DType::kFloat ? 4 : 2;  // 8-bit codes are widened
    prefill_.kernel->resident = tuning_.prefill_blocks_each(settings_.heads.size, operand_bytes);
    const Heads& heads = settings_.heads;
    if (heads.size > kWidestSlice && heads.size <= tuning_.widest_whole_head &&
        operand_bytes == 2 && narrowest_tile() == tuning_.row_lanes) {
      const int rows = narrowest_tile();
      whole_ = {builder.bulk_kernel("decode", "AttentionParams", form_with(heads.size), rows), rows,
                heads.size};
    }
    offer_ = {heads.queries, heads.size, [this, type](Builder& taker) {
                unmerged_ =
                    taker.kernel("decode", "AttentionParams", type, decoders_.front().rows, false);
              }};
    if (Unmerged::suits(heads.queries, heads.size) && builder.is_read_once(node.outputs[0]) &&
        !input(In::kGate))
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
    const Slots slots = slots_of(input(In::kQuery), input(In::kKeyCache), input(In::kSpans),
                                 input(In::kPages), input(In::kOffsets));
    auto [kernel, grid] = choose(slots);
    AttentionParams launched = params(step, tensors(inputs_), slots, step.feed(input(In::kBias)));
    launched.past_is_settled = input(In::kKeyCache).written_spans == &input(In::kSpans) &&
                               input(In::kValueCache).written_spans == &input(In::kSpans);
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

  std::string form_with(int slice) const {
    return form(input(In::kQuery).type, input(In::kKeyCache).type, input(In::kBias).type,
                input(In::kSinks).type, bool(input(In::kPages)), bool(input(In::kOccupied)),
                bool(input(In::kKeyOffset)), input(In::kGate).type, slice);
  }

  // Whether reading the keys once saves more than merging twice the splits costs.
  bool has_many_keys(const Slots& slots) const {
    const int64_t capacity = slots.sizes.page_size * slots.sizes.pages_per_row;
    const int64_t seen =
        settings_.window ? std::min<int64_t>(settings_.window, capacity) : capacity;
    return slots.sizes.batch * seen * settings_.heads.kv_width() *
               size_of(input(In::kKeyCache).type) >=
           int64_t{tuning_.whole_head_key_bytes_each} * multiprocessors_;
  }

  // Nothing here depends on the length, so a captured step serves every length.
  std::pair<const Kernel*, Grid> choose(const Slots& slots) const {
    const int64_t tokens =
        slots.pages ? ceil_div(slots.sizes.tokens, slots.sizes.batch) : slots.sizes.tokens;
    const bool fits_narrow = tokens * settings_.heads.group() <= decoders_.front().rows;
    const Variant& decode = fits_narrow ? decoders_.front() : decoders_.back();
    const int64_t count = jobs(slots, decode);
    if (tokens > tuning_.decoded_tokens && count > multiprocessors_)
      return {prefill_.kernel, {jobs(slots, prefill_)}};
    if (whole_.kernel && fits_narrow && !unmerged_ && has_many_keys(slots))
      return {whole_.kernel, split(jobs(slots, whole_), slots)};
    return {decode.kernel, split(count, slots)};
  }

  std::vector<Variant> decoders_;  // the narrowest first
  Variant prefill_, whole_{};      // the last takes all of a wide head in one slice
  UnmergedOffer offer_;
  const Kernel* unmerged_ = nullptr;
};

}  // namespace

std::unique_ptr<Stage> make_attention(Builder& builder, const Node& node) {
  return std::make_unique<Attention>(builder, node);
}

}  // namespace kvfuse::gpu

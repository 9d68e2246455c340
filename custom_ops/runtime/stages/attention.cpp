// Attention: the decode kernel for a few tokens a row, and the prefill kernel for more. Packed rows
// may need both.
#include <optional>

#include "hip/matmul/params.h"
#include "runtime/stages/attending.h"
#include "runtime/stages/work_list.h"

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
      decoders_.push_back({declare_decode(builder, type, rows), rows});
    };
    if (narrowest_tile() < kTileRows) add_decoder(narrowest_tile());
    add_decoder(kTileRows);
    decoders_.front().kernel->is_in_monokernel = true;
    const int operand_bytes = cache == DType::kFloat ? 4 : 2;  // 8-bit codes are widened
    add_prefill_kernels(builder, operand_bytes);
    const Heads& heads = settings_.heads;
    if (heads.has_one_size() && heads.size > kWidestSlice &&
        heads.size <= tuning_.widest_whole_head && operand_bytes == 2 &&
        narrowest_tile() == tuning_.row_lanes) {
      const int rows = narrowest_tile();
      whole_ = {declare_decode(builder, form_with(heads.size), rows), rows, heads.size};
    }
    offer_ = {heads.queries, heads.size, [this, type](Builder& taker) {
                unmerged_ =
                    taker.kernel("decode", "AttentionParams", type, decoders_.front().rows, false);
              }};
    if (heads.has_one_size() && Unmerged::suits(heads.queries, heads.size) &&
        builder.is_read_once(node.outputs[0]) && !input(In::kGate))
      output_.offer = &offer_;
    const int width = heads.output_width();
    if (builder.is_read_once(node.outputs[0]) && staged_row_chunks(width) * kChunk == width) {
      order_offer_.made = [this] {
        return only_decodes() ? order_offer_.wanted() : InputOrder::kAsDeclared;
      };
      output_.order_offer = &order_offer_;
    }
    if (weight_bytes_before_ < tuning_.next_layer_weight_bytes) follow_last_layer(builder);
    if (input(In::kPages)) {
      list_.emplace(builder, settings_.window, list_to_follow(builder));
      split_blocks_each_ = WorkListParams::kSplitItemsEach;
    }
  }

  void infer() override {
    settings_.check(tensors(inputs_));
    output_.shape = settings_.output_shape(input(In::kQuery));
    if (unmerged_)
      output_.least_bytes = ceil_div(multiprocessors_, settings_.heads.kv) *
                                Unmerged::floats_of_split(offer_.heads, offer_.size) *
                                sizeof(float) +
                            sizeof *Unmerged::splits;
  }

  int64_t scratch_bytes() const override {
    if (!list_) return 0;
    const PagedSizes step = paged_sizes(input(In::kQuery), input(In::kKeyCache), input(In::kPages));
    return list_->size(step, form_of_list(step)) * sizeof(WorkItem);
  }

  size_t last_scratch_reader() const override { return list_ ? list_->last_reader() : 0; }

  bool arranges_for_demand() const override { return order() == InputOrder::kOfLines; }

  void launch(const Step& step) const override {
    const Slots slots = bound_slots();
    AttentionParams launched = params(step, tensors(inputs_), slots, step.feed(input(In::kBias)));
    if (step.is_in_order(output_))
      launched.arrangement = {order(), int(output_.shape.elements() / output_.shape.last()),
                              order_offer_.bits, order_offer_.run_chunks};
    if (is_listed(slots.sizes)) return launch_rows(step, launched);
    auto [kernel, grid] = choose(slots);
    launched.past_is_settled = input(In::kKeyCache).written_spans == &input(In::kSpans) &&
                               input(In::kValueCache).written_spans == &input(In::kSpans);
    if (!kernel) return launch_prefill(step, launched);
    if (unmerged_ && output_.shape.elements() == settings_.heads.query_width()) {
      // At the far end, the layer before's count is likely to be still there, as a first guess.
      auto* end = reinterpret_cast<unsigned long long*>(output_.as<char>() + output_.least_bytes);
      output_.offer->launched = launched.unmerged = {end - 1, static_cast<int>(grid.y)};
      kernel = unmerged_;
    } else if (grid.x > multiprocessors_) {
      grid = split_last_round(grid.x, slots, launched);
    }
    if (next_ && step.is_whole && slots.sizes.batch == 1 &&
        next_->input(In::kKeyCache).shape == input(In::kKeyCache).shape &&
        next_->input(In::kValueCache).shape == input(In::kValueCache).shape) {
      launched.next_keys = next_->input(In::kKeyCache).data;
      launched.next_values = next_->input(In::kValueCache).data;
    }
    step.launch(kernel, grid, launched, path());
  }

 private:
  const Operand& input(int index) const { return *inputs_[index]; }

  Slots bound_slots() const {
    return slots_of(input(In::kQuery), input(In::kKeyCache), input(In::kSpans), input(In::kPages),
                    input(In::kOffsets));
  }

  bool is_listed(const PagedSizes& step) const {
    return list_ && step.batch > 1 && step.tokens > 1;
  }

  bool only_decodes() const {
    const Slots slots = bound_slots();
    return is_listed(slots.sizes) ? form_of_list(slots.sizes).most_tokens >= slots.sizes.tokens
                                  : bool(choose(slots).first);
  }

  InputOrder order() const {
    return order_offer_.holds() ? order_offer_.made() : InputOrder::kAsDeclared;
  }
  int path() const { return static_cast<int>(order()); }  // each is stored by code of its own

  Kernel* declare_decode(Builder& builder, const std::string& type, int rows) const {
    Kernel* kernel = builder.bulk_kernel("decode", "AttentionParams", type, rows);
    kernel->shared_percent = tuning_.decode_shared_percent;
    return kernel;
  }

  void follow_last_layer(const Builder& builder) const {
    for (auto stage = builder.stages.rbegin(); stage != builder.stages.rend(); ++stage) {
      auto* last = dynamic_cast<Attention*>(stage->get());
      if (!last) continue;
      if (last->decoders_[0].kernel == decoders_[0].kernel &&
          &last->input(In::kSpans) == &input(In::kSpans) &&
          last->settings_.window == settings_.window)
        last->next_ = this;
      return;
    }
  }

  std::string form_with(int slice) const {
    return form(input(In::kQuery).type, input(In::kKeyCache).type, input(In::kBias).type,
                input(In::kSinks).type, bool(input(In::kPages)), bool(input(In::kOccupied)),
                bool(input(In::kKeyOffset)), input(In::kGate).type, slice);
  }

  WorkList* list_to_follow(const Builder& builder) const {
    const auto key = [](const Attention& stage) {
      const Heads& heads = stage.settings_.heads;
      return std::tuple(&stage.input(In::kSpans), &stage.input(In::kOffsets),
                        &stage.input(In::kPages), stage.settings_.window, heads.queries, heads.kv,
                        heads.value_size, !stage.whole_.kernel);
    };
    for (const auto& stage : builder.stages) {
      auto* earlier = dynamic_cast<Attention*>(stage.get());
      if (earlier && key(*earlier) == key(*this)) return &*earlier->list_;
    }
    return nullptr;
  }

  const Variant& listed_variant(const PagedSizes& step) const {
    const Variant& narrow = whole_.kernel ? whole_ : decoders_.front();
    const bool fits = ceil_div(step.tokens, step.batch) * settings_.heads.group() <= narrow.rows;
    return fits ? narrow : decoders_.back();
  }

  // A row goes to decode if it would as a step of its own. One can be longer than the other rows
  // leave room for only if some have no token, and that costs time and no more.
  WorkList::Form form_of_list(const PagedSizes& step) const {
    const Variant& variant = listed_variant(step);
    const int run_tokens = QueryTile(settings_.heads.group(), variant.rows).tokens;
    const int jobs = jobs_of_run(variant);
    const int most = std::max(tuning_.decoded_tokens, multiprocessors_ / jobs * run_tokens);
    return {run_tokens, jobs, step.tokens - (step.batch - 1) > most ? most : int(step.tokens)};
  }

  // Decode takes the short rows by its work list, and prefill the others, if there can be any.
  void launch_rows(const Step& step, AttentionParams launched) const {
    const PagedSizes& sizes = launched.slots.sizes;
    const WorkList::Form form = form_of_list(sizes);
    launched.items = list_->prepare(step, launched.slots, form);
    launched.listed_tokens = form.most_tokens;
    step.launch(listed_variant(sizes).kernel, {list_->size(sizes, form) * form.jobs_of_run},
                launched, path());
    if (form.most_tokens < sizes.tokens) launch_prefill(step, launched);
  }

  // The usual kernel runs two blocks of a narrow head together, which suits short jobs better.
  void add_prefill_kernels(Builder& builder, int operand_bytes) {
    const Heads& heads = settings_.heads;
    const int size = std::max(heads.size, heads.value_size);
    const int blocks = tuning_.prefill_blocks_each(size, operand_bytes);
    const bool copies_queries = input(In::kQuery).type == input(In::kKeyCache).type &&
                                settings_.scale > 0 && !input(In::kKeyOffset);
    const bool sees_far = !settings_.window || settings_.window >= tuning_.pipelined_window;
    if (builder.properties().multiplies_asynchronously && operand_bytes == 2 &&
        PipelineShape::suits(heads.size) && PipelineShape::suits(heads.value_size) &&
        (blocks == 1 || (copies_queries && sees_far))) {
      pipelined_ = {builder.bulk_kernel("prefill_pipelined", "AttentionParams", form_with(size),
                                        copies_queries),
                    PipelineShape::kRows, size};
      pipelined_.kernel->threads = PipelineShape::kThreads;
      pipelined_.kernel->shared_bytes = PipelineShape(size).shared_bytes();
      if (blocks == 1) return;
    }
    prefill_ = {builder.bulk_kernel("prefill", "AttentionParams", form_with(kWidestSlice)),
                kTileRows * waves_};
    prefill_.kernel->resident = blocks;
  }

  void launch_prefill(const Step& step, AttentionParams launched) const {
    const Slots& slots = launched.slots;
    const int64_t most_tokens = slots.sizes.tokens - (slots.pages ? slots.sizes.batch - 1 : 0);
    if (prefill_.kernel && (!pipelined_.kernel || most_tokens < tuning_.pipelined_tokens))
      return step.launch(prefill_.kernel, {jobs(slots, prefill_)}, launched);
    const int64_t count = jobs(slots, pipelined_);
    require(count <= INT32_MAX, "the step is too large; send fewer tokens at once");
    launched.jobs = count;
    step.launch(pipelined_.kernel, {std::min<int64_t>(count, multiprocessors_)}, launched);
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

  // Nothing here depends on the length, so a captured step serves every length. No kernel means
  // a prompt.
  std::pair<const Kernel*, Grid> choose(const Slots& slots) const {
    const int64_t tokens =
        slots.pages ? ceil_div(slots.sizes.tokens, slots.sizes.batch) : slots.sizes.tokens;
    const bool fits_narrow = tokens * settings_.heads.group() <= decoders_.front().rows;
    const Variant& decode = fits_narrow ? decoders_.front() : decoders_.back();
    const int64_t count = jobs(slots, decode);
    if (tokens > tuning_.decoded_tokens && count > multiprocessors_) return {};
    if (whole_.kernel && fits_narrow && !unmerged_ && has_many_keys(slots))
      return {whole_.kernel, split(jobs(slots, whole_), slots)};
    return {decode.kernel, split(count, slots)};
  }

  std::vector<Variant> decoders_;    // the narrowest first
  Variant whole_{};                  // takes all of a wide head in one slice
  Variant prefill_{}, pipelined_{};  // at least one is there
  std::optional<WorkList> list_;
  UnmergedOffer offer_;
  OrderOffer order_offer_{};
  const Attention* next_ = nullptr;
  const Kernel* unmerged_ = nullptr;
};

}  // namespace

std::unique_ptr<Stage> make_attention(Builder& builder, const Node& node) {
  return std::make_unique<Attention>(builder, node);
}

}  // namespace kvfuse::gpu

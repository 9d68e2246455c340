// SlotAttention: the decode kernel, on a block table that a kernel before it makes.
#include "hip/sparse/params.h"
#include "runtime/stages/attending.h"
#include "shared/sparse_contracts.h"

namespace kvfuse::gpu {
namespace {

class SlotAttention : public Attending {
  using Own = SlotAttentionSettings;

 public:
  SlotAttention(Builder& builder, const Node& node)
      : Attending(builder, node, Own(node).attention),
        own_(node),
        join_(builder.bulk_kernel("join_slots", "JoinParams", 0)) {
    for (int index = 0; index < Own::kCount; ++index)
      inputs_.push_back(&builder.read(node.input(index)));
    const DType cache = inputs_[Own::kKeyCache]->type;
    const std::string type = form(inputs_[Own::kQuery]->type, cache, DType::kUndefined,
                                  inputs_[Own::kSinks]->type, true, false, false);
    const int rows = narrowest_tile();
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
    JoinParams join{};
    join.selected = lists.selected;
    join.window = lists.window;
    join.slot_count = lists.slot_count;
    join.spans = reinterpret_cast<Span*>(step.scratch);
    join.offsets = reinterpret_cast<int*>(join.spans + rows_);
    join.pages = join.offsets + rows_ + 1;
    join.verdict = step.verdict;
    step.launch(join_, {rows_}, join);

    Slots slots{};
    slots.sizes.batch = lists.rows;
    slots.sizes.tokens = rows_;
    slots.sizes.page_count = lists.slot_count;
    slots.sizes.page_size = 1;
    slots.sizes.pages_per_row = width_;
    slots.spans = join.spans;
    slots.pages = join.pages;
    slots.offsets = join.offsets;
    slots.page_size = Divisor(1);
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

std::unique_ptr<Stage> make_slot_attention(Builder& builder, const Node& node) {
  return std::make_unique<SlotAttention>(builder, node);
}

}  // namespace kvfuse::gpu

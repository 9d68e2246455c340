#include "runtime/stage.h"

namespace kvfuse::gpu {
namespace {

constexpr int kMostSplits = 64;

// The query heads of one block: the whole group, if the registers and shared memory allow.
int heads_per_block(const Heads& heads) {
  const int most = std::min(8, 1024 / heads.size);
  return static_cast<int>(ceil_div(heads.group(), ceil_div(heads.group(), most)));
}

int keys_in_flight(const Heads& heads, DType cache, int tile) {
  return size_of(cache) > 2 || heads.size > 256 || tile > 4 ? 2 : 4;
}

class Attention : public Stage {
  using In = AttentionInputs;

 public:
  Attention(Builder& builder, const Node& node)
      : settings_(node),
        output_(builder.write_activation(node.outputs[0])),
        tile_(heads_per_block(settings_.heads)),
        wanted_blocks_(most_split_blocks(builder.properties())) {
    for (int index = 0; index < In::kCount; ++index) {
      inputs_.push_back(&builder.read(node.input(index)));
      require(index == In::kOccupied || input(index), "Attention lacks input ", index);
    }
    const DType cache = input(In::kKeys).type;
    expect_type(builder.value(node.input(In::kValues)), cache);
    expect_type(builder.value(node.input(In::kSpans)), DType::kInt32);
    expect_type(builder.value(node.input(In::kOccupied)), DType::kBool);
    const Heads& heads = settings_.heads;
    kernel_ = builder.kernel("attention", "AttentionParams", input(In::kQuery).type, cache,
                             output_.type, heads.queries, heads.kv, heads.size, tile_,
                             keys_in_flight(heads, cache, tile_), bool(input(In::kOccupied)),
                             settings_.softcap > 0);
  }

  void infer() override {
    settings_.check(tensors(inputs_));
    output_.shape = input(In::kQuery).shape;
  }

  int64_t scratch_bytes() const override {
    const Grid blocks = grid();
    return blocks.y == 1 ? 0 : blocks.x * blocks.y * tile_ * (settings_.heads.size + 2) * 4;
  }

  void launch(const Step& step) const override {
    step.launch(kernel_, grid(),
                AttentionParams{input(In::kQuery).data, input(In::kKeys).data,
                                input(In::kValues).data, input(In::kSpans).as<Span>(),
                                input(In::kOccupied).as<bool>(), settings_.scale, settings_.softcap,
                                settings_.window, static_cast<int>(output_.shape[1]),
                                input(In::kKeys).shape[2], reinterpret_cast<float*>(step.scratch),
                                step.arrivals, output_.data, step.verdict});
  }

 private:
  const Operand& input(int index) const { return *inputs_[index]; }

  // It does not depend on the length, so a captured step serves every length.
  Grid grid() const {
    const Heads& heads = settings_.heads;
    const int64_t blocks =
        output_.shape[0] * output_.shape[1] * heads.kv * ceil_div(heads.group(), tile_);
    return {blocks,
            std::clamp<int64_t>(wanted_blocks_ / std::max<int64_t>(blocks, 1), 1, kMostSplits)};
  }

  AttentionSettings settings_;
  std::vector<const Operand*> inputs_;
  Operand& output_;
  int tile_, wanted_blocks_;
  const Kernel* kernel_;
};

}  // namespace

std::unique_ptr<Stage> make_attention(Builder& builder, const Node& node) {
  return std::make_unique<Attention>(builder, node);
}

}  // namespace kvfuse::gpu

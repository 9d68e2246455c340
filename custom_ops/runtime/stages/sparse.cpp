// The stages that choose tokens: the sparse indexer's, the lists of slots, and Markov sampling.
#include <utility>

#include "hip/sampling/params.h"
#include "hip/sparse/params.h"
#include "runtime/stages/stages.h"
#include "shared/sparse_contracts.h"

namespace kvfuse::gpu {
namespace {

constexpr int kKeysARound = 128;        // that a block's waves take at once, at most
constexpr int kMostHeldChannels = 512;  // of 16 vectors each, in a wave's registers

// The blocks that give each multiprocessor 8 waves: as many as hold their vectors in registers.
int resident_blocks(const Builder& builder) {
  return builder.properties().multiprocessors * 8 * builder.properties().wave_size / kThreads;
}

// A row's share of some blocks, if it has work for that many.
int64_t shares(int blocks, int64_t rows, int64_t work) {
  return std::max<int64_t>(std::min(work, blocks / rows), 1);
}

// Collects a node's inputs in their order.
class Inputs {
 public:
  Inputs(Builder& builder, const Node& node) : builder_(&builder), node_(&node) {}

  void read(DType type) { add(builder_->read(typed(type))); }
  void feed(DType type) { add(builder_->feed(typed(type))); }
  void read_floats() { expect_float(builder_->value(next())), add(builder_->read(next())); }
  void read_any() { add(builder_->read(next())); }
  void shape_only() { add(builder_->shape_of(next())); }

  const Operand& operator[](size_t index) const { return *operands_[index]; }
  std::vector<Tensor> tensors() const { return gpu::tensors(operands_); }

 private:
  ValueId next() const { return node_->input(operands_.size()); }
  ValueId typed(DType type) const { return expect_type(builder_->value(next()), type), next(); }
  void add(const Operand& operand) { operands_.push_back(&operand); }

  Builder* builder_;
  const Node* node_;
  std::vector<const Operand*> operands_;
};

Operand& write_as(Builder& builder, ValueId id, DType type) {
  expect_type(builder.value(id), type);
  return builder.write(id);
}

// SelectTop and CandidateBlocks.
class Select : public Stage {
  using In = SelectSettings;

 public:
  Select(Builder& builder, const Node& node)
      : of_blocks_(node.op == "CandidateBlocks"),
        settings_(node, of_blocks_),
        in_(builder, node),
        ids_(write_as(builder, node.outputs.back(), of_blocks_ ? DType::kInt32 : DType::kInt64)),
        resident_(resident_blocks(builder)) {
    require(settings_.k <= kMostSelected, "it selects ", settings_.k, "; the GPU's limit is ",
            kMostSelected);
    of_blocks_ ? in_.read(DType::kFloat) : in_.read_floats();
    in_.feed(DType::kInt32), in_.read(DType::kInt32);
    if (of_blocks_) {
      require(bool(in_[In::kEnds]), "CandidateBlocks needs ends");
      score_ = builder.bulk_kernel("score_blocks", "SelectParams", settings_.block_size);
    } else {
      values_ = &builder.write_activation(node.outputs[0]);
    }
    for (bool is_first : {false, true}) {
      const DType scores = is_first ? in_[In::kScores].type : DType::kFloat;
      rounds_[is_first][false] =
          builder.bulk_kernel("select_top", "SelectParams", scores, DType::kFloat, false, false);
      rounds_[is_first][true] = builder.bulk_kernel("select_top", "SelectParams", scores,
                                                    values_ ? values_->type : DType::kFloat,
                                                    !of_blocks_, settings_.sorted);
    }
  }

  void infer() override {
    settings_.check(in_.tensors());
    ids_.shape = with_last(in_[In::kScores], settings_.k);
    if (values_) values_->shape = ids_.shape;
  }

  // The blocks' scores, and each round's values and ids.
  int64_t scratch_bytes() const override {
    int64_t bytes = of_blocks_ ? bytes_of(first_width()) : 0;
    for (int width = first_width(); pieces(width) > 1; width = survivors(width, settings_.k))
      bytes += 2 * bytes_of(pieces(width) * settings_.k);
    return bytes;
  }

  void launch(const Step& step) const override {
    const Operand& scores = in_[In::kScores];
    const int rows = rows_of(scores), k = settings_.k;
    if (!rows) return;
    char* scratch = step.scratch;
    const auto take = [&](int width) { return std::exchange(scratch, scratch + bytes_of(width)); };
    int width = first_width();
    SelectParams p{scores.data,
                   in_[In::kLabels].as<int>(),
                   width,
                   step.feed(in_[In::kEnds]),
                   int(scores.shape.last()),
                   settings_.block_size,
                   k,
                   0,
                   of_blocks_,
                   nullptr,
                   nullptr,
                   step.verdict};
    if (of_blocks_) {
      p.values = take(width);
      step.launch(score_, {rows, shares(8 * resident_, rows, ceil_div(width, kThreads))}, p);
      p.scores = p.values;
    }
    for (; pieces(width) > 1; width = survivors(width, k), ++p.round) {
      const int stride = pieces(width) * k;
      p.values = take(stride), p.ids = take(stride);
      step.launch(rounds_[p.round == 0][false], {rows, pieces(width)}, p);
      p.scores = p.values, p.labels = static_cast<int*>(p.ids), p.stride = stride;
    }
    p.values = values_ ? values_->data : nullptr, p.ids = ids_.data;
    step.launch(rounds_[p.round == 0][true], {rows}, p);
  }

 private:
  static int pieces(int width) { return parts_of(width, kSelectPiece); }
  int first_width() const {
    return parts_of(int(in_[In::kScores].shape.last()), settings_.block_size);
  }
  int64_t bytes_of(int64_t width) const { return aligned(4 * width * rows_of(in_[In::kScores])); }

  bool of_blocks_;
  SelectSettings settings_;
  Inputs in_;
  Operand &ids_, *values_ = nullptr;
  int resident_;
  const Kernel *score_ = nullptr, *rounds_[2][2];  // [is the first][is the last]
};

// The outputs that PackSlots and WindowSlots share.
class ListOutputs {
 public:
  ListOutputs(Builder& builder, const Node& node)
      : slots_(write_as(builder, node.outputs[0], DType::kInt32)),
        counts_(write_as(builder, node.outputs[1], DType::kInt32)),
        offsets_(write_as(builder, node.outputs[2], DType::kInt32)) {}

  void infer(int64_t rows, int64_t width) {
    require(rows > 0, "a step needs at least one row");
    slots_.shape = {rows * width}, counts_.shape = {rows}, offsets_.shape = {rows + 1};
  }
  int64_t rows() const { return counts_.shape[0]; }
  SlotLists params() const {
    return {int(slots_.shape[0] / rows()), slots_.as<int>(), counts_.as<int>(), offsets_.as<int>()};
  }

 private:
  Operand &slots_, &counts_, &offsets_;
};

class PackSlots : public Stage {
  using In = PackSettings;
  static constexpr int kRun = 2;
  static constexpr int64_t kMostRecounted = 1 << 17;  // indices, by the last row's block

 public:
  PackSlots(Builder& builder, const Node& node)
      : in_(builder, node),
        lists_(builder, node),
        count_(builder.bulk_kernel("count_slots", "PackParams", 0)),
        pack_(builder.bulk_kernel("pack_slots", "PackParams", kRun)) {
    in_.read(DType::kInt64), in_.feed(DType::kInt32), in_.feed(DType::kInt32);
    in_.shape_only(), in_.feed(DType::kBool);
  }

  void infer() override {
    table_ = In::check(in_.tensors());
    lists_.infer(rows_of(in_[In::kIndices]), in_[In::kIndices].shape.last());
  }

  int64_t scratch_bytes() const override {
    return in_[In::kIndices].shape.elements() > kMostRecounted ? lists_.rows() * sizeof(int) : 0;
  }

  void launch(const Step& step) const override {
    const PackParams p{in_[In::kIndices].as<long long>(),
                       step.feed(in_[In::kRequests]),
                       step.feed(in_[In::kValid]),
                       {step.feed(in_[In::kTable]), table_},
                       scratch_bytes() ? reinterpret_cast<int*>(step.scratch) : nullptr,
                       lists_.params(),
                       step.verdict};
    if (p.counted) step.launch(count_, {lists_.rows()}, p);
    step.launch(pack_, {lists_.rows()}, p);
  }

 private:
  Inputs in_;
  ListOutputs lists_;
  PageTable table_{};
  const Kernel *count_, *pack_;
};

class WindowSlots : public Stage {
  using In = WindowSettings;

 public:
  WindowSlots(Builder& builder, const Node& node)
      : settings_(node),
        in_(builder, node),
        lists_(builder, node),
        dense_(write_as(builder, node.outputs[3], DType::kInt32)),
        kernel_(builder.bulk_kernel("window_slots", "WindowParams", 0)) {
    in_.feed(DType::kInt32), in_.feed(DType::kInt32), in_.shape_only(), in_.feed(DType::kBool);
    in_.feed(DType::kInt64), in_.feed(DType::kInt32), in_.feed(DType::kInt32);
  }

  void infer() override {
    table_ = settings_.check(in_.tensors());
    lists_.infer(in_[In::kRequests].shape.elements(), settings_.width());
    dense_.shape = {lists_.rows(), settings_.width()};
  }

  void launch(const Step& step) const override {
    const auto fed = [&](int index) { return step.feed(in_[index]); };
    step.launch(
        kernel_, {lists_.rows()},
        WindowParams{fed(In::kRequests), fed(In::kValid), fed(In::kPositions),
                     fed(In::kReplayStarts), fed(In::kSpans), FedTable{fed(In::kTable), table_},
                     settings_.draft_tokens, lists_.params(), dense_.as<int>(), step.verdict});
  }

 private:
  WindowSettings settings_;
  Inputs in_;
  ListOutputs lists_;
  Operand& dense_;
  PageTable table_{};
  const Kernel* kernel_;
};

// IndexerLogits and CandidateLogits.
class Indexer : public Stage {
  using In = IndexerSettings;

 public:
  Indexer(Builder& builder, const Node& node)
      : settings_(node, node.op == "CandidateLogits"),
        in_(builder, node),
        logits_(write_as(builder, node.outputs[0], DType::kFloat)),
        resident_(resident_blocks(builder)) {
    in_.read_floats(), in_.read_floats(), in_.read_any(), in_.feed(DType::kInt32);
    in_.read(DType::kFloat), in_.feed(DType::kInt32), in_.feed(DType::kInt32);
    in_.read(DType::kInt32);
    if (settings_.block_size) tokens_ = &write_as(builder, node.outputs[1], DType::kInt32);

    // The products are in the query's declared type, which must hold the keys exactly.
    const DType element = builder.value(node.input(In::kQuery)).tensor.type;
    const DType keys = in_[In::kKeys].type;
    require(
        keys == element || keys == DType::kFloat8 || (element == DType::kFloat && is_float(keys)),
        "the keys are neither fp8 nor of the query's type");
    require(settings_.size % kChunk == 0 &&
                parts_of(settings_.heads, 16) * settings_.size <= kMostHeldChannels,
            "the GPU takes a head_size that is a multiple of ", kChunk, ", and up to ",
            16 * kMostHeldChannels, " channels in all");
    kernel_ =
        builder.bulk_kernel("indexer_logits", "IndexerParams", in_[In::kQuery].type,
                            in_[In::kWeights].type, element, keys, settings_.heads, settings_.size);
  }

  void infer() override {
    const auto inputs = in_.tensors();
    table_ = settings_.check(inputs);
    logits_.shape = settings_.output_shape(inputs, table_);
    if (tokens_) tokens_->shape = logits_.shape;
  }

  void launch(const Step& step) const override {
    const int rows = rows_of(logits_), width = int(logits_.shape.last());
    if (!rows) return;
    const Operand& scale = in_[In::kKeyScale];
    step.launch(
        kernel_, {rows, shares(resident_, rows, ceil_div(width, 2 * kKeysARound))},
        IndexerParams{in_[In::kQuery].data, in_[In::kWeights].data, in_[In::kKeys].data,
                      scale.as<float>(), scale.shape.elements() > 1, step.feed(in_[In::kEnds]),
                      step.feed(in_[In::kRequests]), FedTable{step.feed(in_[In::kTable]), table_},
                      in_[In::kCandidates].as<int>(), settings_.block_size, width,
                      logits_.as<float>(), tokens_ ? tokens_->as<int>() : nullptr, step.verdict});
  }

 private:
  IndexerSettings settings_;
  Inputs in_;
  Operand &logits_, *tokens_ = nullptr;
  int resident_;
  PageTable table_{};
  const Kernel* kernel_;
};

class Markov : public Stage {
  using In = MarkovSettings;

 public:
  Markov(Builder& builder, const Node& node)
      : settings_(node),
        in_(builder, node),
        tokens_(write_as(builder, node.outputs[0], DType::kInt64)),
        logits_(
            write_as(builder, node.outputs[1], builder.value(node.input(In::kBase)).tensor.type)),
        resident_(resident_blocks(builder)) {
    in_.read_floats(), in_.feed(DType::kInt64), in_.read_floats(), in_.read_floats();
    in_.feed(DType::kFloat), in_.feed(DType::kInt64), in_.feed(DType::kInt64);
    require(builder.value(node.input(In::kEmbedding)).is_constant &&
                builder.value(node.input(In::kProjection)).is_constant,
            "its matrices are not constants");
    const Operand& projection = in_[In::kProjection];
    In::check_matrices(in_[In::kEmbedding], projection);
    const int64_t rank = projection.shape[1];
    require(rank % kChunk == 0 && rank <= kMostHeldChannels,
            "the GPU takes a rank that is a multiple of ", kChunk, ", up to ", kMostHeldChannels);
    kernel_ = builder.bulk_kernel("markov_step", "MarkovParams", in_[In::kBase].type, logits_.type,
                                  projection.type, int(rank));
  }

  void infer() override {
    settings_.check(in_.tensors());
    tokens_.shape = {batch(), settings_.steps}, logits_.shape = in_[In::kBase].shape;
  }

  int64_t zero_bytes() const override { return sizeof(unsigned); }
  int64_t scratch_bytes() const override { return batch() * grid().x * sizeof(Entry); }

  void launch(const Step& step) const override {
    const auto fed = [&](int index) { return step.feed(in_[index]); };
    for (int draft_step = 0; draft_step < settings_.steps; ++draft_step)
      step.launch(kernel_, grid(),
                  MarkovParams{in_[In::kBase].data, in_[In::kEmbedding].data,
                               in_[In::kProjection].data, fed(In::kAnchors), fed(In::kTemperatures),
                               fed(In::kSeeds), fed(In::kPositions), int(batch()), settings_.steps,
                               int(vocabulary()), draft_step, tokens_.as<long long>(), logits_.data,
                               reinterpret_cast<Entry*>(step.scratch),
                               reinterpret_cast<unsigned*>(step.zeros), step.verdict});
  }

 private:
  int64_t batch() const { return in_[In::kBase].shape[0]; }
  int64_t vocabulary() const { return in_[In::kProjection].shape[0]; }
  Grid grid() const {
    const int64_t groups = ceil_div(batch(), 16);
    return {shares(resident_, groups, ceil_div(vocabulary(), kKeysARound)), groups};
  }

  MarkovSettings settings_;
  Inputs in_;
  Operand &tokens_, &logits_;
  int resident_;
  const Kernel* kernel_;
};

}  // namespace

std::unique_ptr<Stage> make_select(Builder& builder, const Node& node) {
  return std::make_unique<Select>(builder, node);
}

std::unique_ptr<Stage> make_pack_slots(Builder& builder, const Node& node) {
  return std::make_unique<PackSlots>(builder, node);
}

std::unique_ptr<Stage> make_window_slots(Builder& builder, const Node& node) {
  return std::make_unique<WindowSlots>(builder, node);
}

std::unique_ptr<Stage> make_indexer(Builder& builder, const Node& node) {
  return std::make_unique<Indexer>(builder, node);
}

std::unique_ptr<Stage> make_markov(Builder& builder, const Node& node) {
  return std::make_unique<Markov>(builder, node);
}

}  // namespace kvfuse::gpu

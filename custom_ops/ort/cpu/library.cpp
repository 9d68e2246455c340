// The custom op library: the cache ops and the sparse ones on the CPU. ORT inlines the other ops.
#include <deque>
#include <map>
#include <memory>
#include <mutex>

#include "cpu/kernels.h"
#include "cpu/sparse.h"
#include "ort/api.h"

namespace kvfuse::ort {
namespace {

class KernelAttributes : public Attributes {
 public:
  explicit KernelAttributes(const OrtKernelInfo* info) : info_(info) {}
  int64_t integer(const char* name) const override {
    return get<int64_t>(api->KernelInfoGetAttribute_int64, info_, name);
  }
  float real(const char* name) const override {
    return get<float>(api->KernelInfoGetAttribute_float, info_, name);
  }

 private:
  const OrtKernelInfo* info_;
};

Tensor view(const OrtValue* value) {
  const std::unique_ptr<OrtTensorTypeAndShapeInfo, decltype(api->ReleaseTensorTypeAndShapeInfo)>
      info(get<OrtTensorTypeAndShapeInfo*>(api->GetTensorTypeAndShape, value),
           api->ReleaseTensorTypeAndShapeInfo);
  Tensor tensor = describe_tensor(info.get());
  tensor.data = data_of(value);
  return tensor;
}

class Context {
 public:
  Context(OrtKernelContext* context, size_t declared_inputs) : context_(context) {
    const size_t given = get<size_t>(api->KernelContext_GetInputCount, context);
    inputs.resize(std::max(given, declared_inputs));
    for (size_t index = 0; index < given; ++index) {
      if (auto value = get<const OrtValue*>(api->KernelContext_GetInput, context, index))
        inputs[index] = view(value);
    }
  }

  Tensor output(size_t index, DType type, const Shape& shape) const {
    return {type, shape, data_of(ort::output(context_, index, shape))};
  }

  cpu::ParallelFor pool() const {
    return [this](int64_t count, const std::function<void(int64_t)>& function) {
      if (count == 1) return function(0);
      using Function = std::function<void(int64_t)>;
      check(api->KernelContext_ParallelFor(
          context_, [](void* state, size_t index) { (*static_cast<Function*>(state))(index); },
          count, 0, const_cast<Function*>(&function)));
    };
  }

  std::vector<Tensor> inputs;

 private:
  OrtKernelContext* context_;
};

struct Kernel {
  virtual ~Kernel() = default;
  virtual void compute(const Context& context) const = 0;
  size_t declared_inputs = 0;
};

struct CheckOperandsKernel : Kernel {
  CheckOperandsKernel(const Attributes& attributes, cpu::IsaLevel) : heads(attributes) {}

  void compute(const Context& context) const override {
    check_operands(context.inputs, heads);
    const Shape& tokens = context.inputs[CheckOperandsInputs::kTokens].shape;
    context.output(0, DType::kFloat, {tokens[0], tokens[1], 0});
  }

  Heads heads;
};

struct LocateKernel : Kernel {
  LocateKernel(const Attributes& attributes, cpu::IsaLevel)
      : settings{attributes.integer("mask_counts") != 0,
                 attributes.integer("prompt_from_first") != 0} {}

  void compute(const Context& context) const override {
    const auto& in = context.inputs;
    const Tensor& total = in[LocateInputs::kTotalLength];
    const StepSizes step = check_locate(
        in, total.shape.elements() == 1 ? total.as<int32_t>() : nullptr, settings.mask_counts);
    const int64_t batch = in[LocateInputs::kTokens].shape[0];
    cpu::locate(settings, step, in, context.output(0, DType::kInt32, {batch, 2}).as<Span>(),
                context.output(1, DType::kInt64, {batch, step.tokens}).as<int64_t>(),
                context.output(2, DType::kBool, {batch, step.capacity()}).as<bool>());
  }

  cpu::LocateSettings settings;
};

struct LocatePagesKernel : Kernel {
  LocatePagesKernel(const Attributes& attributes, cpu::IsaLevel)
      : token_axis(attributes.integer("token_axis")) {}

  void compute(const Context& context) const override {
    const PagedSizes step = check_locate_pages(context.inputs, token_axis);
    cpu::locate_pages(step, context.inputs,
                      context.output(0, DType::kInt32, {step.batch, 2}).as<Span>(),
                      context.output(1, DType::kInt64, {1, step.tokens}).as<int64_t>());
  }

  int64_t token_axis;
};

struct AppendKernel : Kernel {
  using In = AppendInputs;

  AppendKernel(const Attributes& attributes, cpu::IsaLevel level)
      : settings(attributes), isa(cpu::select_isa(level, settings.heads.size)) {}

  void compute(const Context& context) const override {
    settings.check(context.inputs);
    const Tensor& query = context.inputs[In::kQuery];
    const Shape rotated = query.shape.with(query.shape.rank() - 1, settings.heads.query_width());
    cpu::append(
        settings, context.inputs,
        {context.output(0, query.type, rotated), {present(context, 1), present(context, 2)}}, isa,
        context.pool());
  }

  // ORT shows a full shared buffer only by refusing a longer present.
  static Tensor present(const Context& context, size_t index) {
    const Tensor &past = context.inputs[In::kPastKey], &occupied = context.inputs[In::kOccupied];
    const int64_t needed = occupied ? occupied.shape[1] : past.shape[2];
    try {
      return context.output(index, past.type, past.shape.with(2, needed));
    } catch (const OutputRefused&) {
      if (needed == past.shape[2]) throw;
      const Span* spans = context.inputs[In::kSpans].as<Span>();
      raise_overflow({spans, spans + past.shape[0]}, needed, past.shape[2]);
    }
  }

  AppendSettings settings;
  const cpu::Isa& isa;
};

struct AttentionKernel : Kernel {
  AttentionKernel(const Attributes& attributes, cpu::IsaLevel level)
      : settings(attributes), isa(cpu::select_isa(level, settings.heads.size)) {}

  void compute(const Context& context) const override {
    settings.check(context.inputs);
    const Tensor& query = context.inputs[AttentionInputs::kQuery];
    cpu::attention(settings, context.inputs, context.output(0, query.type, query.shape), isa,
                   context.pool());
  }

  AttentionSettings settings;
  const cpu::Isa& isa;
};

template <bool kOfBlocks>
struct SelectKernel : Kernel {
  SelectKernel(const Attributes& attributes, cpu::IsaLevel level)
      : settings(attributes, kOfBlocks), isa(cpu::select_isa(level, cpu::kMostLanes)) {}

  void compute(const Context& context) const override {
    settings.check(context.inputs);
    const Tensor& scores = context.inputs[SelectSettings::kScores];
    const Shape shape = with_last(scores, settings.k);
    if constexpr (kOfBlocks) {
      cpu::candidate_blocks(settings, context.inputs,
                            context.output(0, DType::kInt32, shape).as<int32_t>(), context.pool());
    } else {
      cpu::select_top(settings, context.inputs, context.output(0, scores.type, shape),
                      context.output(1, DType::kInt64, shape).as<int64_t>(), isa, context.pool());
    }
  }

  SelectSettings settings;
  const cpu::Isa& isa;
};

cpu::SlotLists slot_lists(const Context& context, int64_t rows, int64_t width) {
  const auto list = [&](size_t index, int64_t size) {
    return context.output(index, DType::kInt32, {size}).as<int32_t>();
  };
  return {int(rows), int(width), list(0, rows * width), list(1, rows), list(2, rows + 1)};
}

struct PackKernel : Kernel {
  PackKernel(const Attributes&, cpu::IsaLevel) {}

  void compute(const Context& context) const override {
    const PageTable table = PackSettings::check(context.inputs);
    const Tensor& indices = context.inputs[PackSettings::kIndices];
    cpu::pack_slots(context.inputs, table,
                    slot_lists(context, rows_of(indices), indices.shape.last()));
  }
};

struct WindowKernel : Kernel {
  WindowKernel(const Attributes& attributes, cpu::IsaLevel) : settings(attributes) {}

  void compute(const Context& context) const override {
    const PageTable table = settings.check(context.inputs);
    const int64_t rows = context.inputs[WindowSettings::kRequests].shape.elements();
    cpu::window_slots(settings, context.inputs, table, slot_lists(context, rows, settings.width()),
                      context.output(3, DType::kInt32, {rows, settings.width()}).as<int32_t>());
  }

  WindowSettings settings;
};

struct SlotAttentionKernel : Kernel {
  SlotAttentionKernel(const Attributes& attributes, cpu::IsaLevel level)
      : settings(attributes), isa(cpu::select_isa(level, settings.attention.heads.size)) {}

  void compute(const Context& context) const override {
    const auto lists = settings.check(context.inputs);
    const Tensor& query = context.inputs[SlotAttentionSettings::kQuery];
    cpu::slot_attention(settings, context.inputs, lists, context.output(0, query.type, query.shape),
                        isa, context.pool());
  }

  SlotAttentionSettings settings;
  const cpu::Isa& isa;
};

template <bool kOfCandidates>
struct IndexerKernel : Kernel {
  IndexerKernel(const Attributes& attributes, cpu::IsaLevel level)
      : settings(attributes, kOfCandidates), isa(cpu::select_isa(level, cpu::kMostLanes)) {}

  void compute(const Context& context) const override {
    const PageTable table = settings.check(context.inputs);
    const Shape shape = settings.output_shape(context.inputs, table);
    cpu::indexer_logits(
        settings, context.inputs, table, context.output(0, DType::kFloat, shape),
        kOfCandidates ? context.output(1, DType::kInt32, shape).as<int32_t>() : nullptr, isa,
        context.pool());
  }

  IndexerSettings settings;
  const cpu::Isa& isa;
};

struct MarkovKernel : Kernel {
  MarkovKernel(const Attributes& attributes, cpu::IsaLevel level)
      : settings(attributes), isa(cpu::select_isa(level, cpu::kMostLanes)) {}

  void compute(const Context& context) const override {
    settings.check(context.inputs);
    const Tensor& base = context.inputs[MarkovSettings::kBase];
    cpu::markov_sample(
        settings, context.inputs,
        context.output(0, DType::kInt64, {base.shape[0], settings.steps}).as<int64_t>(),
        context.output(1, base.type, base.shape), isa, context.pool());
  }

  MarkovSettings settings;
  const cpu::Isa& isa;
};

struct Parameter {
  DType type;
  OrtCustomOpInputOutputCharacteristic use = INPUT_OUTPUT_REQUIRED;
};

Parameter optional(DType type) { return {type, INPUT_OUTPUT_OPTIONAL}; }

// One op at one combination of types.
struct CustomOp : OrtCustomOp {
  using Factory = Kernel* (*)(const Attributes&, cpu::IsaLevel);
  using Self = const OrtCustomOp*;
  static const CustomOp& of(Self op) { return *static_cast<const CustomOp*>(op); }

  template <class Implementation>
  static Kernel* make(const Attributes& attributes, cpu::IsaLevel level) {
    return new Implementation(attributes, level);
  }

  CustomOp(std::string op_name, Factory op_factory, cpu::IsaLevel isa_level,
           std::vector<Parameter> op_inputs, std::vector<DType> op_outputs)
      : OrtCustomOp{},
        name(std::move(op_name)),
        factory(op_factory),
        level(isa_level),
        inputs(std::move(op_inputs)),
        outputs(std::move(op_outputs)) {
    version = kApiWithParallelFor;
    GetName = [](Self op) { return of(op).name.c_str(); };
    GetExecutionProviderType = [](Self) { return "CPUExecutionProvider"; };
    GetInputTypeCount = [](Self op) { return of(op).inputs.size(); };
    GetInputType = [](Self op, size_t i) {
      return ONNXTensorElementDataType(of(op).inputs[i].type);
    };
    GetInputCharacteristic = [](Self op, size_t i) { return of(op).inputs[i].use; };
    GetInputMemoryType = [](Self, size_t) { return OrtMemTypeDefault; };
    GetOutputTypeCount = [](Self op) { return of(op).outputs.size(); };
    GetOutputType = [](Self op, size_t i) { return ONNXTensorElementDataType(of(op).outputs[i]); };
    GetOutputCharacteristic = [](Self, size_t) { return INPUT_OUTPUT_REQUIRED; };
    GetVariadicInputMinArity = GetVariadicOutputMinArity = [](Self) { return 1; };
    GetVariadicInputHomogeneity = GetVariadicOutputHomogeneity = [](Self) { return 0; };
    GetStartVersion = [](Self) { return 1; };
    GetEndVersion = [](Self) { return INT32_MAX; };
    CreateKernelV2 = [](Self op, const OrtApi*, const OrtKernelInfo* info, void** created) {
      return guarded([&] {
        const KernelAttributes attributes(info);
        check_version(attributes.integer("version"));
        Kernel* kernel = of(op).factory(attributes, of(op).level);
        kernel->declared_inputs = of(op).inputs.size();
        *created = kernel;
      });
    };
    KernelComputeV2 = [](void* state, OrtKernelContext* context) {
      const auto* kernel = static_cast<Kernel*>(state);
      return guarded([&] { kernel->compute(Context(context, kernel->declared_inputs)); });
    };
    KernelDestroy = [](void* state) { delete static_cast<Kernel*>(state); };
  }

  std::string name;
  Factory factory;
  cpu::IsaLevel level;
  std::vector<Parameter> inputs;
  std::vector<DType> outputs;
};

// A file names an op's variants Append, Append_2 and so on, and the library cannot see how many.
// Each that is registered adds 2 ms to opening a session, so a session that knows may say.
constexpr int kUsualVariants = 64;

int variants_of(OrtSessionOptions* options) {
  const int given = std::atoi(config_entry(options, "kvfuse.variants").c_str());
  return given > 0 ? given : kUsualVariants;
}

// Without it, the variants past the last would silently run as their slow bodies.
Kernel* refuse_further_variant(const Attributes&, cpu::IsaLevel) {
  throw Error(
      "the model has more variants of this op than the library has registered; open it with "
      "kvfuse.session, or set the session config entry kvfuse.variants to the highest number that "
      "its ops have");
}

// Sessions point into this, so it lives as long as the library.
struct Domain {
  Domain(cpu::IsaLevel level, int variant_count)
      : variants(variant_count),
        handle(get<OrtCustomOpDomain*>(api->CreateCustomOpDomain, kDomain)) {
    constexpr DType kAny = DType::kUndefined, kInt32 = DType::kInt32, kInt64 = DType::kInt64,
                    kBool = DType::kBool, kFloat = DType::kFloat;
    const Parameter any = optional(kAny), ints = optional(kInt32), longs = optional(kInt64),
                    floats = optional(kFloat), flags = optional(kBool),
                    caches{kAny, INPUT_OUTPUT_VARIADIC};
    add<CheckOperandsKernel>("CheckOperands", level, {{kAny}, any, any, any, any, any, any, any},
                             {kFloat});
    add<LocateKernel>("Locate", level,
                      {{kAny}, longs, ints, ints, longs, longs, ints, longs, longs, any, caches},
                      {kInt32, kInt64, kBool});
    add<LocatePagesKernel>("LocatePages", level,
                           {{kAny}, {kInt32}, {kInt32}, {kInt32}, longs, caches}, {kInt32, kInt64});
    add<SelectKernel<true>>("CandidateBlocks", level, {{kFloat}, {kInt32}}, {kInt32});
    add<PackKernel>("PackSlots", level, {{kInt64}, {kInt32}, {kInt32}, {kAny}, flags},
                    {kInt32, kInt32, kInt32});
    add<WindowKernel>("WindowSlots", level, {{kInt32}, {kInt32}, {kAny}, flags, longs, ints, ints},
                      {kInt32, kInt32, kInt32, kInt32});
    std::vector<Parameter> indexer{{kAny}, {kAny}, {kAny}, ints, floats, ints, ints};
    add<IndexerKernel<false>>("IndexerLogits", level, indexer, {kFloat});
    indexer.push_back({kInt32});
    add<IndexerKernel<true>>("CandidateLogits", level, indexer, {kFloat, kInt32});
    for (DType type : kFloatTypes) {
      add<SelectKernel<false>>("SelectTop", level, {{type}, ints, ints}, {type, kInt64});
      add<SlotAttentionKernel>(
          "SlotAttention", level,
          {{type}, {kAny}, {kAny}, {kInt32}, {kInt32}, ints, ints, any, floats, floats}, {type});
      add<MarkovKernel>("MarkovSample", level,
                        {{type}, {kInt64}, {kAny}, {kAny}, {kFloat}, {kInt64}, {kInt64}},
                        {kInt64, type});
    }
    for (DType query_type : kFloatTypes) {
      for (DType cache_type : kCacheTypes) {
        const Parameter query{query_type}, fresh = optional(query_type), cache{cache_type},
                                           spans{kInt32};
        add<AppendKernel>("Append", level,
                          {query, fresh, fresh, cache, cache, spans, flags, floats, floats, any,
                           any, floats, floats, ints, ints, floats},
                          {query_type, cache_type, cache_type});
        add<AttentionKernel>(
            "Attention", level,
            {query, cache, cache, spans, flags, any, any, floats, floats, ints, ints, floats},
            {query_type});
      }
    }
    for (const CustomOp& op : ops) check(api->CustomOpDomain_Add(handle, &op));
  }
  Domain(const Domain&) = delete;
  ~Domain() { api->ReleaseCustomOpDomain(handle); }

  template <class Implementation>
  void add(const char* name, cpu::IsaLevel level, std::vector<Parameter> inputs,
           std::vector<DType> outputs) {
    for (int variant = 1; variant <= variants; ++variant) {
      ops.emplace_back(variant == 1 ? name : text(name, '_', variant),
                       CustomOp::make<Implementation>, level, inputs, outputs);
    }
    ops.emplace_back(text(name, '_', variants + 1), refuse_further_variant, level, inputs, outputs);
  }

  int variants;
  OrtCustomOpDomain* handle;
  std::deque<CustomOp> ops;
};

}  // namespace

KVFUSE_EXPORT OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  if (OrtStatus* status = connect(base, kApiWithParallelFor, "CPU library")) return status;
  return guarded([&] {
    static std::mutex mutex;
    static std::map<std::pair<cpu::IsaLevel, int>, Domain> domains;
    const cpu::IsaLevel level = cpu::isa_level(config_entry(options, "kvfuse.cpu_isa"));
    const std::lock_guard lock(mutex);
    const int variants = variants_of(options);
    const Domain& domain = domains.try_emplace({level, variants}, level, variants).first->second;
    check(api->AddCustomOpDomain(options, domain.handle));
  });
}

}  // namespace kvfuse::ort

// The custom op library: Locate, Append and Attention on the CPU. ORT inlines the other ops.
#include <deque>
#include <map>
#include <memory>
#include <mutex>

#include "cpu/kernels.h"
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

struct LocateKernel : Kernel {
  LocateKernel(const Attributes& attributes, cpu::IsaLevel)
      : mask_counts(attributes.integer("mask_counts") != 0),
        prompt_from_first(attributes.integer("prompt_from_first") != 0) {}

  void compute(const Context& context) const override {
    using In = LocateInputs;
    const auto& in = context.inputs;
    const Tensor& total = in[In::kTotalLength];
    const StepSizes step =
        check_locate(in, total.shape.elements() == 1 ? total.as<int32_t>() : nullptr, mask_counts);
    const int64_t batch = in[In::kTokens].shape[0];
    cpu::locate({step,
                 static_cast<int>(batch),
                 mask_counts,
                 prompt_from_first,
                 in[In::kMask].as<int64_t>(),
                 in[In::kSeqlens].as<int32_t>(),
                 {in[In::kQuerySeqlens].as<int32_t>(), in[In::kWriteIndices].as<long long>(),
                  in[In::kNonpadLengths].as<long long>()},
                 in[In::kBias] ? in[In::kBias].shape.last() : kLongestCache,
                 in[In::kPositionIds].as<int64_t>(),
                 in[In::kPositionLimit].as<int64_t>(),
                 context.output(0, DType::kInt32, {batch, 2}).as<Span>(),
                 context.output(1, DType::kInt64, {batch, step.tokens}).as<int64_t>(),
                 context.output(2, DType::kBool, {batch, step.capacity()}).as<bool>()});
  }

  bool mask_counts, prompt_from_first;
};

struct AppendKernel : Kernel {
  AppendKernel(const Attributes& attributes, cpu::IsaLevel level)
      : settings(attributes), isa(cpu::select_isa(level, settings.heads.size)) {}

  void compute(const Context& context) const override {
    using In = AppendInputs;
    const auto& in = context.inputs;
    settings.check(in);
    const Tensor& query = in[In::kQuery];
    refuse_inputs_from(context, In::kQueryNorm);
    cpu::append({settings,
                 query,
                 in[In::kKey],
                 in[In::kValue],
                 {in[In::kPastKey], in[In::kPastValue]},
                 in[In::kSpans].as<Span>(),
                 in[In::kCos].as<float>(),
                 in[In::kSin].as<float>(),
                 context.output(0, query.type, query.shape.with(2, settings.heads.query_width())),
                 {present(context, 1), present(context, 2)}},
                isa, context.pool());
  }

  // ORT shows a full shared buffer only by refusing a longer present.
  static Tensor present(const Context& context, size_t index) {
    using In = AppendInputs;
    const Tensor& past = context.inputs[In::kPastKey];
    const int64_t needed = context.inputs[In::kOccupied].shape[1];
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
      : settings(attributes), isa(cpu::select_isa(level, settings.heads.size)) {
    require(settings.causal, "attention must be causal");
  }

  void compute(const Context& context) const override {
    using In = AttentionInputs;
    const auto& in = context.inputs;
    settings.check(in);
    const Tensor& query = in[In::kQuery];
    refuse_inputs_from(context, In::kBias);
    cpu::attention({settings, query, in[In::kKeys], in[In::kValues], in[In::kSpans].as<Span>(),
                    in[In::kOccupied].as<bool>(), context.output(0, query.type, query.shape)},
                   isa, context.pool());
  }

  AttentionSettings settings;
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

  CustomOp(const char* op_name, Factory op_factory, cpu::IsaLevel isa_level,
           std::vector<Parameter> op_inputs, std::vector<DType> op_outputs)
      : OrtCustomOp{},
        name(op_name),
        factory(op_factory),
        level(isa_level),
        inputs(std::move(op_inputs)),
        outputs(std::move(op_outputs)) {
    version = kApiWithParallelFor;
    GetName = [](Self op) { return of(op).name; };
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

  const char* name;
  Factory factory;
  cpu::IsaLevel level;
  std::vector<Parameter> inputs;
  std::vector<DType> outputs;
};

// Sessions point into this, so it lives as long as the library.
struct Domain {
  explicit Domain(cpu::IsaLevel level)
      : handle(get<OrtCustomOpDomain*>(api->CreateCustomOpDomain, kDomain)) {
    constexpr DType kAny = DType::kUndefined, kInt32 = DType::kInt32, kInt64 = DType::kInt64,
                    kBool = DType::kBool, kFloat = DType::kFloat;
    ops.push_back({"Locate",
                   CustomOp::make<LocateKernel>,
                   level,
                   {{kAny},
                    optional(kInt64),
                    optional(kInt32),
                    optional(kInt32),
                    optional(kInt64),
                    optional(kInt64),
                    optional(kInt32),
                    optional(kInt64),
                    optional(kInt64),
                    optional(kAny),
                    {kAny, INPUT_OUTPUT_VARIADIC}},
                   {kInt32, kInt64, kBool}});
    for (DType query : kFloatTypes) {
      for (DType cache : kFloatTypes) {
        ops.push_back({"Append",
                       CustomOp::make<AppendKernel>,
                       level,
                       {{query},
                        optional(query),
                        optional(query),
                        {cache},
                        {cache},
                        {kInt32},
                        {kBool},
                        optional(kFloat),
                        optional(kFloat),
                        optional(kAny),
                        optional(kAny),
                        optional(kFloat),
                        optional(kFloat),
                        optional(kInt32),
                        optional(kInt32)},
                       {query, cache, cache}});
        ops.push_back({"Attention",
                       CustomOp::make<AttentionKernel>,
                       level,
                       {{query},
                        {cache},
                        {cache},
                        {kInt32},
                        optional(kBool),
                        optional(kAny),
                        optional(kAny),
                        optional(kFloat),
                        optional(kFloat),
                        optional(kInt32),
                        optional(kInt32)},
                       {query}});
      }
    }
    for (const CustomOp& op : ops) check(api->CustomOpDomain_Add(handle, &op));
  }
  Domain(const Domain&) = delete;
  ~Domain() { api->ReleaseCustomOpDomain(handle); }

  OrtCustomOpDomain* handle;
  std::deque<CustomOp> ops;
};

}  // namespace

KVFUSE_EXPORT OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  if (OrtStatus* status = connect(base, kApiWithParallelFor, "CPU library")) return status;
  return guarded([&] {
    static std::mutex mutex;
    static std::map<cpu::IsaLevel, Domain> domains;
    const cpu::IsaLevel level = cpu::isa_level(config_entry(options, "kvfuse.cpu_isa"));
    const std::lock_guard lock(mutex);
    check(api->AddCustomOpDomain(options, domains.try_emplace(level, level).first->second.handle));
  });
}

}  // namespace kvfuse::ort

// The custom op library: it registers the ops that have CPU kernels. ORT inlines the others.
#include <deque>
#include <map>
#include <memory>
#include <mutex>

#include "generated/cpu_ops.h"
#include "ort/api.h"

namespace kvfuse::ort {
namespace {

// ORT infers an output's type from the registration that fits the inputs. So an input whose type an
// output has is registered once for each type; any other with several takes all, as kUndefined.
std::vector<std::vector<DType>> input_types(const Signature& signature) {
  std::vector<std::vector<DType>> combinations(1);
  for (const Parameter& input : signature.inputs) {
    const int index = static_cast<int>(combinations[0].size());
    const bool is_passed_on =
        std::any_of(signature.outputs.begin(), signature.outputs.end(),
                    [&](const Parameter& each) { return each.like == index; });
    std::vector<std::vector<DType>> longer;
    for (const std::vector<DType>& earlier : combinations) {
      std::vector<DType> choices{input.like == kOwnType ? DType::kUndefined : earlier[input.like]};
      if (is_passed_on || input.types.size() == 1) choices = input.types;
      for (DType type : choices) longer.emplace_back(earlier).push_back(type);
    }
    require(!longer.empty(), signature.name, " must list the types of ", input.name);
    combinations = std::move(longer);
  }
  return combinations;
}

// An attribute gives such an output its type. ORT lets no op infer a type without a rank, but takes
// the model's word for outputs that are variadic and may differ.
bool has_declared_type(const Parameter& output) {
  return output.like == kOwnType && output.types.size() > 1;
}

// One op at one combination of types.
struct CustomOp : OrtCustomOp {
  using Self = const OrtCustomOp*;
  static const CustomOp& of(Self op) { return *static_cast<const CustomOp*>(op); }

  struct Instance {
    const Signature& signature;
    std::unique_ptr<Kernel> kernel;
  };

  CustomOp(std::string op_name, const CpuOp& op, cpu::IsaLevel isa_level, std::vector<DType> types)
      : OrtCustomOp{},
        name(std::move(op_name)),
        signature(*op.signature),
        make(op.make),
        level(isa_level),
        inputs(std::move(types)) {
    version = kApiWithParallelFor;
    GetName = [](Self op) { return of(op).name.c_str(); };
    GetExecutionProviderType = [](Self) { return "CPUExecutionProvider"; };
    GetInputTypeCount = [](Self op) { return of(op).inputs.size(); };
    GetInputType = [](Self op, size_t i) { return ONNXTensorElementDataType(of(op).inputs[i]); };
    GetInputCharacteristic = [](Self op, size_t i) {
      const Parameter& input = of(op).signature.inputs[i];
      if (input.most > 1) return INPUT_OUTPUT_VARIADIC;
      return input.fewest ? INPUT_OUTPUT_REQUIRED : INPUT_OUTPUT_OPTIONAL;
    };
    GetInputMemoryType = [](Self, size_t) { return OrtMemTypeDefault; };
    GetOutputTypeCount = [](Self op) { return of(op).signature.outputs.size(); };
    GetOutputType = [](Self op, size_t i) {
      const Parameter& output = of(op).signature.outputs[i];
      if (has_declared_type(output)) return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
      return ONNXTensorElementDataType(output.like == kOwnType ? output.types[0]
                                                               : of(op).inputs[output.like]);
    };
    GetOutputCharacteristic = [](Self op, size_t i) {
      const Parameter& output = of(op).signature.outputs[i];
      const bool is_variadic = output.most > 1 || has_declared_type(output);
      return is_variadic ? INPUT_OUTPUT_VARIADIC : INPUT_OUTPUT_REQUIRED;
    };
    GetVariadicInputMinArity = GetVariadicOutputMinArity = [](Self) { return 1; };
    GetVariadicInputHomogeneity = [](Self) { return 0; };
    GetVariadicOutputHomogeneity = [](Self op) {
      return int{!has_declared_type(of(op).signature.outputs.back())};
    };
    GetStartVersion = [](Self) { return 1; };
    GetEndVersion = [](Self) { return INT32_MAX; };
    CreateKernelV2 = [](Self op, const OrtApi*, const OrtKernelInfo* info, void** created) {
      return guarded([&] {
        const Node node(info);
        check_version(node.integer("version"));
        of(op).signature.check_attributes(node);
        *created = new Instance{of(op).signature, of(op).make(node, of(op).level)};
      });
    };
    KernelComputeV2 = [](void* state, OrtKernelContext* context) {
      const auto* node = static_cast<Instance*>(state);
      return guarded([&] { node->kernel->compute(Context(context, node->signature)); });
    };
    KernelDestroy = [](void* state) { delete static_cast<Instance*>(state); };
  }

  std::string name;
  const Signature& signature;
  MakeKernel* make;
  cpu::IsaLevel level;
  std::vector<DType> inputs;
};

// A file names an op's variants Append, Append_2 and so on, and the library cannot see how many.
// Each that is registered adds 5 ms to opening a session, so a session that knows may say.
constexpr int kUsualVariants = 64;

int variants_of(OrtSessionOptions* options) {
  const int given = std::atoi(config_entry(options, "kvfuse.variants").c_str());
  return given > 0 ? given : kUsualVariants;
}

// Without it, the variants past the last would silently run as their slow bodies.
std::unique_ptr<Kernel> refuse_further_variant(const Node&, cpu::IsaLevel) {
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
    for (const CpuOp& op : kCpuOps) {
      for (const std::vector<DType>& types : input_types(*op.signature)) add(op, level, types);
    }
    for (const CustomOp& op : ops) check(api->CustomOpDomain_Add(handle, &op));
  }
  Domain(const Domain&) = delete;
  ~Domain() { api->ReleaseCustomOpDomain(handle); }

  void add(const CpuOp& op, cpu::IsaLevel level, const std::vector<DType>& types) {
    const char* name = op.signature->name;
    for (int variant = 1; variant <= variants; ++variant)
      ops.emplace_back(variant == 1 ? name : text(name, '_', variant), op, level, types);
    ops.emplace_back(text(name, '_', variants + 1), CpuOp{op.signature, refuse_further_variant},
                     level, types);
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
    check(api->AddSessionConfigEntry(options, "kvfuse.cpu", "1"));  // tells KVCache of the kernels
  });
}

}  // namespace kvfuse::ort

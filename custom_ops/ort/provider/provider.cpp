#include "ort/provider/provider.h"

#include <unordered_map>

#include "ort/provider/graph_reader.h"
#include "ort/provider/stale_copies.h"
#include "runtime/plan/program.h"

namespace kvfuse::ort {
namespace {

struct FusedNode : OrtNodeComputeInfo {
  FusedNode(gpu::Device& gpu, gpu::Subgraph graph, gpu::ProgramOptions options)
      : OrtNodeComputeInfo{},
        device(gpu),
        input_count(graph.inputs.size()),
        program(gpu, std::move(graph), std::move(options)) {
    ort_version_supported = kApiWithKernelRegistry;
    CreateState = [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state) -> OrtStatus* {
      *state = nullptr;
      return nullptr;
    };
    ReleaseState = [](OrtNodeComputeInfo*, void*) {};
    Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* context) {
      return guarded([&] { static_cast<FusedNode*>(self)->compute(context); });
    };
  }

  Tensor on_device(const OrtValue* value) const {
    const Tensor tensor = view(value);
    require(!tensor.bytes() || device_of(ep_api->Value_GetMemoryDevice(value)) == &device,
            "a tensor of shape ", tensor.shape, " is not on ", device.properties().name);
    require(!stale_copies::holds(tensor.data),
            "a buffer in host memory is bound as both an input and an output, and ONNX Runtime "
            "copies an input to the GPU only when it is bound; bind it again before each run, or "
            "keep the cache on the GPU, as kvfuse.KVCache does");
    return tensor;
  }

  void compute(OrtKernelContext* context) {
    std::vector<Tensor> inputs(input_count);
    for (size_t index = 0; index < input_count; ++index)
      inputs[index] = on_device(get<const OrtValue*>(api->KernelContext_GetInput, context, index));
    const auto allocate = [&](size_t index, const Shape& shape) {
      return on_device(output(context, index, shape)).data;
    };
    program.enqueue(device.stream(), inputs, allocate).finish();
  }

  gpu::Device& device;
  size_t input_count;
  gpu::Program program;
};

std::vector<const OrtValueInfo*> all_inputs_of(const OrtNode* node) {
  auto inputs = inputs_of(node);
  for (auto* implicit :
       list<const OrtValueInfo*>(api->Node_GetNumImplicitInputs, api->Node_GetImplicitInputs, node))
    inputs.push_back(implicit);
  return inputs;
}

}  // namespace

Provider::Provider(gpu::Device& device, const OrtSessionOptions* options, const OrtLogger* logger)
    : OrtEp{}, device_(device), logger_(logger) {
  options_ = logger_.hearing(gpu::read_options(
      [&](const char* name) { return config_entry(options, text("ep.kvfuse.", name).c_str()); }));

  ort_version_supported = kApiWithKernelRegistry;
  GetName = [](const OrtEp*) noexcept { return kProviderName; };
  GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* support) noexcept {
    return guarded([&] { static_cast<Provider*>(self)->claim(graph, support); });
  };
  Compile = [](OrtEp* self, const OrtGraph** graphs, const OrtNode** fused_nodes, size_t count,
               OrtNodeComputeInfo** results, OrtNode**) noexcept {
    return guarded([&] {
      std::vector<std::unique_ptr<FusedNode>> compiled;
      for (size_t index = 0; index < count; ++index)
        compiled.emplace_back(static_cast<FusedNode*>(
            static_cast<Provider*>(self)->compile(graphs[index], fused_nodes[index])));
      for (size_t index = 0; index < count; ++index) results[index] = compiled[index].release();
    });
  };
  ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo** nodes, size_t count) noexcept {
    for (size_t index = 0; index < count; ++index) delete static_cast<FusedNode*>(nodes[index]);
  };
  OnRunStart = [](OrtEp*, const OrtRunOptions*) noexcept -> OrtStatus* {
    stale_copies::set_running(true);
    return nullptr;
  };
  OnRunEnd = [](OrtEp*, const OrtRunOptions*, bool) noexcept -> OrtStatus* {
    stale_copies::set_running(false);
    return nullptr;
  };
  GetKernelRegistry = [](OrtEp* self, const OrtKernelRegistry** registry) noexcept -> OrtStatus* {
    *registry = static_cast<Provider*>(self)->copy_kernels_.get();
    return nullptr;
  };
}

// Planning a node alone finds everything that would stop it from running.
bool Provider::can_run(const OrtNode* node) {
  if (std::string(get<const char*>(api->Node_GetDomain, node)) != kDomain) return false;
  int64_t version = kFormatVersion;
  try {
    const gpu::Subgraph graph = read_node(node);
    version = graph.nodes[0].integer("version");
    gpu::Builder builder(graph, device_.properties());
    gpu::plan(builder);
  } catch (const Error& error) {
    check_version(version);
    logger_.warn(
        text(get<const char*>(api->Node_GetName, node), " runs on the CPU: ", error.what()));
    return false;
  }
  check_version(version);
  return true;
}

// A node's round counts how often a path to it has left the GPU. No path leaves a round and
// comes back to it, so each round's nodes can be fused into one.
void Provider::claim(const OrtGraph* graph, OrtEpGraphSupportInfo* support) {
  if (get<const OrtNode*>(api->Graph_GetParentNode, graph)) return;  // the body of an If or a Loop
  struct Origin {
    size_t round;
    bool is_ours;
  };
  std::unordered_map<std::string, Origin> origins;
  std::map<size_t, std::vector<const OrtNode*>> rounds;
  std::map<std::string, int> declined;
  bool has_programs = false;  // ORT inlines them, and then offers their nodes
  for (const OrtNode* node : nodes_of(graph)) {
    has_programs |= std::string(get<const char*>(api->Node_GetDomain, node)) == kHostedDomain;
    Origin origin{0, can_run(node)};
    for (const OrtValueInfo* input : all_inputs_of(node)) {
      const auto source = origins.find(input ? get<const char*>(api->GetValueInfoName, input) : "");
      if (source == origins.end()) continue;
      origin.round = std::max(origin.round,
                              source->second.round + (source->second.is_ours && !origin.is_ours));
    }
    for (const OrtValueInfo* output : outputs_of(node)) {
      if (output) origins[get<const char*>(api->GetValueInfoName, output)] = origin;
    }
    if (origin.is_ours) {
      rounds[origin.round].push_back(node);
    } else {
      ++declined[get<const char*>(api->Node_GetOperatorType, node)];
    }
  }
  const OrtNodeFusionOptions options{kApiWithKernelRegistry, /*drop_constant_initializers=*/true};
  for (const auto& [round, nodes] : rounds)
    check(ep_api->EpGraphSupportInfo_AddNodesToFuse(support, nodes.data(), nodes.size(), &options));
  if (rounds.empty() && !has_programs)
    logger_.warn("no node can run on the GPU; has the model been through kvfuse rewrite?");
  left_on_cpu_.clear();
  for (const auto& [op, count] : declined)
    left_on_cpu_ += text(left_on_cpu_.empty() ? "" : ", ", count, ' ', op);
}

OrtNodeComputeInfo* Provider::compile(const OrtGraph* graph, const OrtNode* fused_node) {
  if (!left_on_cpu_.empty())
    logger_.warn("these nodes have no GPU kernel and run on the CPU: " + left_on_cpu_);
  return new FusedNode(device_, read_subgraph(graph, fused_node), options_);
}

}  // namespace kvfuse::ort

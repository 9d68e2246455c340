#include "ort/hosted/kernel.h"

#include "ort/hosted/description.h"
#include "runtime/device/inventory.h"

namespace kvfuse::ort {
namespace {

constexpr unsigned char kNotANumber = 0xFF;  // in every float type, and -1 as a token

gpu::Device& device_of(const Host& host, const OrtKernelInfo* info) {
  const std::unique_ptr<OrtAllocator, void (*)(OrtAllocator*)> allocator(
      get<OrtAllocator*>(api->KernelInfoGetAllocator, info, OrtMemTypeDefault),
      api->ReleaseAllocator);
  const int ordinal = get<int>(api->MemoryInfoGetId, allocator->Info(allocator.get()));
  gpu::Device* device = gpu::inventory().find(host.vendor, ordinal);
  require(device, "device ", ordinal, " of ", host.provider, " is not usable. ",
          gpu::inventory().missing);
  return *device;
}

std::string string_attribute(const OrtKernelInfo* info, const char* name) {
  size_t size = get<size_t>(api->KernelInfoGetAttribute_string, info, name, nullptr);
  std::string value(size, '\0');
  check(api->KernelInfoGetAttribute_string(info, name, value.data(), &size));
  return value.substr(0, size - 1);
}

Tensor tensor_of(const OrtValue* value) {
  const std::unique_ptr<OrtTensorTypeAndShapeInfo, void (*)(OrtTensorTypeAndShapeInfo*)> info(
      get<OrtTensorTypeAndShapeInfo*>(api->GetTensorTypeAndShape, value),
      api->ReleaseTensorTypeAndShapeInfo);
  Tensor tensor = describe_tensor(info.get());
  tensor.data = data_of(value);
  return tensor;
}

DType type_of(OrtTypeInfo* owned) {
  const std::unique_ptr<OrtTypeInfo, void (*)(OrtTypeInfo*)> info(owned, api->ReleaseTypeInfo);
  const auto* tensor = get<const OrtTensorTypeAndShapeInfo*>(api->CastTypeInfoToTensorInfo, owned);
  if (!tensor) return DType::kUndefined;
  return static_cast<DType>(get<ONNXTensorElementDataType>(api->GetTensorElementType, tensor));
}

// A tool that converts a model's types changes the graph, and not the description.
template <class Count, class TypeInfo>
void check_types(const gpu::Subgraph& graph, const std::vector<gpu::ValueId>& ids,
                 const OrtKernelInfo* info, Count count, TypeInfo type_info) {
  constexpr const char* kRemedy =
      " has changed since the model was rewritten; make the change first, and then rewrite it";
  require(get<size_t>(count, info) >= ids.size(), "a Program node", kRemedy);
  for (size_t index = 0; index < ids.size(); ++index) {
    const gpu::Value& value = graph.values[ids[index]];
    require(type_of(get<OrtTypeInfo*>(type_info, info, index)) == value.tensor.type, "the type of ",
            value.name, kRemedy);
  }
}

}  // namespace

HostedKernel::HostedKernel(const Host& host, const OrtKernelInfo* info,
                           const gpu::ProgramOptions& options)
    : host_(host),
      device_(device_of(host, info)),
      logger_(get<const OrtLogger*>(api->KernelInfo_GetLogger, info)),
      program_(device_, subgraph_of(info), logger_.hearing(options)),
      steady_(device_, program_.plan()),
      stale_past_(program_.plan()) {}

// The host has put the weights on the device already, and keeps them for as long as its kernels.
gpu::Subgraph HostedKernel::subgraph_of(const OrtKernelInfo* info) {
  std::istringstream words(string_attribute(info, "description"));
  gpu::Subgraph graph = read_description(words);
  check_types(graph, graph.inputs, info, api->KernelInfo_GetInputCount,
              api->KernelInfo_GetInputTypeInfo);
  check_types(graph, graph.outputs, info, api->KernelInfo_GetOutputCount,
              api->KernelInfo_GetOutputTypeInfo);
  const std::vector<gpu::ValueId> all = std::move(graph.inputs);
  graph.inputs.clear();
  for (size_t index = 0; index < all.size(); ++index) {
    gpu::Value& value = graph.values[all[index]];
    int is_constant = 0;
    const auto* constant =
        get<const OrtValue*>(api->KernelInfoGetConstantInput_tensor, info, index, &is_constant);
    value.is_constant = is_constant;
    value.tensor.shape = is_constant ? tensor_of(constant).shape : Shape();
    if (is_constant) {
      value.on_device = data_of(constant);
    } else {
      graph.inputs.push_back(all[index]);
      varying_.push_back(index);
    }
  }
  return graph;
}

std::vector<Tensor> HostedKernel::inputs_of(const OrtKernelContext* context) const {
  std::vector<Tensor> inputs;
  inputs.reserve(varying_.size());
  for (const size_t index : varying_)
    inputs.push_back(tensor_of(get<const OrtValue*>(api->KernelContext_GetInput, context, index)));
  return inputs;
}

void HostedKernel::compute(OrtKernelContext* context) {
  const std::vector<Tensor> inputs = inputs_of(context);
  const std::lock_guard turn(one_at_a_time_);
  await_host(context, inputs);
  const gpu::Subgraph& graph = program_.plan().graph();
  const auto allocate = [&](size_t index, const Shape& shape) {
    const DType type = graph.values[graph.outputs[index]].tensor.type;
    return steady_.place_output(index, {type, shape, data_of(output(context, index, shape))});
  };
  auto step = program_.enqueue(device_.stream(), steady_.take_inputs(inputs), allocate);
  steady_.deliver();
  step.finish();
  stale_past_.check(device_);
}

// Its uploads and its kernels make our inputs, on a stream that ours does not wait for.
void HostedKernel::await_host(OrtKernelContext* context, const std::vector<Tensor>& inputs) {
  const gpu::Stream stream =
      device_.stream(get<void*>(api->KernelContext_GetGPUComputeStream, context));
  const auto entered = device_.enter();
  if (!stream.is_capturing()) return stream.synchronise();
  spoil_outputs(context, inputs, stream);
  throw Error(text("open the session without the option ", host_.capture_option, " of ",
                   host_.provider, ": kvfuse replays its own graphs, and checks each step"));
}

// ORT keeps the graph of a run that has failed, and later runs replay it without calling a kernel.
// They would return the outputs of the run before, whose shapes a captured run shares.
void HostedKernel::spoil_outputs(OrtKernelContext* context, const std::vector<Tensor>& inputs,
                                 const gpu::Stream& capturing) {
  const gpu::Builder& plan = program_.plan();
  for (size_t index = 0; index < plan.graph().outputs.size(); ++index) {
    const gpu::Operand& earlier = plan.operands[plan.graph().outputs[index]];
    if (!earlier.data) continue;
    void* const data = data_of(output(context, index, earlier.shape));
    const auto is_there = [&](const Tensor& input) { return input.data == data; };
    if (std::none_of(inputs.begin(), inputs.end(), is_there))
      capturing.clear(data, earlier.bytes(), kNotANumber);
  }
}

}  // namespace kvfuse::ort

#include "ort/cpu/kernel.h"

#include "ort/api.h"

namespace kvfuse::ort {
namespace {

Tensor view(const OrtValue* value) {
  const std::unique_ptr<OrtTensorTypeAndShapeInfo, decltype(api->ReleaseTensorTypeAndShapeInfo)>
      info(get<OrtTensorTypeAndShapeInfo*>(api->GetTensorTypeAndShape, value),
           api->ReleaseTensorTypeAndShapeInfo);
  Tensor tensor = describe_tensor(info.get());
  tensor.data = data_of(value);
  return tensor;
}

}  // namespace

Context::Context(OrtKernelContext* context, const Signature& signature) : context_(context) {
  const size_t given = get<size_t>(api->KernelContext_GetInputCount, context);
  inputs.resize(std::max(given, signature.inputs.size()));
  for (size_t index = 0; index < given; ++index) {
    if (auto value = get<const OrtValue*>(api->KernelContext_GetInput, context, index))
      inputs[index] = view(value);
  }
  signature.check_inputs(inputs);
}

Tensor Context::output(size_t index, DType type, const Shape& shape) const {
  return {type, shape, data_of(ort::output(context_, index, shape))};
}

cpu::ParallelFor Context::pool() const {
  return [this](int64_t count, const std::function<void(int64_t)>& function) {
    if (count == 1) return function(0);
    using Function = std::function<void(int64_t)>;
    check(api->KernelContext_ParallelFor(
        context_, [](void* state, size_t index) { (*static_cast<Function*>(state))(index); }, count,
        0, const_cast<Function*>(&function)));
  };
}

}  // namespace kvfuse::ort

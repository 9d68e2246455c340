// ORT's C API with exceptions inside and statuses outside. The C++ wrappers are not used: they
// call newer functions than the API version that was asked for.
#pragma once

#include <onnxruntime_c_api.h>

#include <string>

#include "shared/tensor.h"

#define KVFUSE_EXPORT extern "C" __attribute__((visibility("default")))

namespace kvfuse::ort {

constexpr uint32_t kApiWithParallelFor = 17;
constexpr uint32_t kApiWithKernelAllocator = 18;
constexpr uint32_t kApiWithKernelRegistry = 24;

// Of the Program nodes that kvfuse/format/programs.py writes.
constexpr const char* kHostedDomain = "ai.kvfuse.hosted";

inline const OrtApi* api = nullptr;

inline void check(OrtStatus* status) {
  if (!status) return;
  const Error error(api->GetErrorMessage(status));
  api->ReleaseStatus(status);
  throw error;
}

// Calls an API function whose last parameter receives the result.
template <class Result, class Function, class... Arguments>
Result get(Function function, Arguments... arguments) {
  Result result{};
  check(function(arguments..., &result));
  return result;
}

// ORT_EP_FAIL would make Python rebuild the session on the CPU and run the step again.
template <class Body>
OrtStatus* guarded(Body body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return api->CreateStatus(ORT_INVALID_ARGUMENT, text("kvfuse: ", error.what()).c_str());
  }
}

// Sets `api`, or returns the error for an ORT that is too old.
inline OrtStatus* connect(const OrtApiBase* base, uint32_t version, const char* what) {
  api = base->GetApi(version);
  if (api) return nullptr;
  const std::string message = text("kvfuse's ", what, " needs onnxruntime 1.", version,
                                   " or later; this is ", base->GetVersionString());
  return base->GetApi(1)->CreateStatus(ORT_FAIL, message.c_str());
}

// A session's config entry, or "".
inline std::string config_entry(const OrtSessionOptions* options, const char* key) {
  if (!get<int>(api->HasSessionConfigEntry, options, key)) return "";
  size_t size = get<size_t>(api->GetSessionConfigEntry, options, key, nullptr);
  std::string value(size, '\0');
  check(api->GetSessionConfigEntry(options, key, value.data(), &size));
  return value.c_str();
}

inline void* data_of(const OrtValue* value) {
  return get<void*>(api->GetTensorMutableData, const_cast<OrtValue*>(value));
}

// The type and shape, without data.
inline Tensor describe_tensor(const OrtTensorTypeAndShapeInfo* info) {
  int64_t dims[Shape::kMaxRank];
  check(api->GetDimensions(info, dims, Shape::kMaxRank));
  return {static_cast<DType>(get<ONNXTensorElementDataType>(api->GetTensorElementType, info)),
          Shape(dims, get<size_t>(api->GetDimensionsCount, info))};
}

inline const OrtValue* output(OrtKernelContext* context, size_t index, const Shape& shape) {
  OrtValue* value = nullptr;
  try {
    check(api->KernelContext_GetOutput(context, index, shape.begin(), shape.rank(), &value));
  } catch (const Error& error) {
    // Only the text tells this from a failed allocation.
    if (std::string(error.what()).find("shape") == std::string::npos) throw;
    throw OutputRefused(error.what());
  }
  require(value, "output ", index, " is missing");
  return value;
}

}  // namespace kvfuse::ort

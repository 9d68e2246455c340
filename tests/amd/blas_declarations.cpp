// Prints each hipBLAS function that kvfuse looks up, with the shape of its parameters, and then
// each enumerator as kvfuse has it.
#include <iostream>

#include "runtime/device/backend_hip.cpp"
#include "runtime/device/blas.cpp"
#include "runtime/device/compiler.cpp"
#include "runtime/device/device.cpp"

namespace kvfuse::gpu {

void look_up(const std::string& name, const std::string& declared) {
  if (name.rfind("hipblas", 0) == 0) std::cout << name << '\t' << declared << '\n';
}

Library find_blas(const Device&) { return {}; }

}  // namespace kvfuse::gpu

int main() {
  using namespace kvfuse::gpu;
  using kvfuse::DType;
  Device device(open_hip({}), nullptr, {Vendor::kAmd, 0, "", "", 64, 1});
  Blas(device).send_to(device.stream());
  const std::pair<const char*, int> enumerators[] = {
      {"HIPBLAS_STATUS_SUCCESS", 0},
      {"HIPBLAS_OP_N", kHipblas.plain},
      {"HIPBLAS_OP_T", kHipblas.transposed},
      {"HIPBLAS_COMPUTE_32F", kHipblas.compute_float},
      {"HIPBLAS_GEMM_DEFAULT", kHipblas.default_algorithm},
      {"HIP_R_32F", type_code(DType::kFloat)},
      {"HIP_R_16F", type_code(DType::kHalf)},
      {"HIP_R_16BF", type_code(DType::kBFloat)}};
  for (const auto& [name, value] : enumerators) std::cout << name << '\t' << value << '\n';
}

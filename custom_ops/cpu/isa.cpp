#include "cpu/isa.h"

#include "cpu/dense/loops.h"

namespace kvfuse::cpu {
namespace {

IsaLevel best_level() {
#ifdef __x86_64__
  // Every processor with AVX2 and FMA also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return IsaLevel::kPortable;
  const bool has_avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  if (!has_avx512) return IsaLevel::kAvx2;
  return __builtin_cpu_supports("avx512vnni") ? IsaLevel::kAvx512Vnni : IsaLevel::kAvx512;
#else
  return IsaLevel::kPortable;
#endif
}

}  // namespace

IsaLevel isa_level(const std::string& name) {
  if (name.empty()) return best_level();
  const char* const names[] = {"portable", "avx2", "avx512", "avx512vnni"};
  const auto found = std::find(std::begin(names), std::end(names), name);
  require(found != std::end(names),
          "kvfuse.cpu_isa must be portable, avx2, avx512 or avx512vnni, not ", name);
  const auto level = static_cast<IsaLevel>(found - names);
  require(level <= best_level(), "this processor has no ", name);
  return level;
}

const Isa& select_isa([[maybe_unused]] IsaLevel level, [[maybe_unused]] int head_size) {
#ifdef __x86_64__
  if (level >= IsaLevel::kAvx512 && head_size % kAvx512.lanes == 0) return kAvx512;
  if (level >= IsaLevel::kAvx2) return kAvx2;
#endif
  return kPortable;
}

const DenseLoops& select_dense_loops([[maybe_unused]] IsaLevel level) {
#ifdef __x86_64__
  if (level == IsaLevel::kAvx512Vnni) return kAvx512VnniDense;
  if (level == IsaLevel::kAvx512) return kAvx512Dense;
  if (level == IsaLevel::kAvx2) return kAvx2Dense;
#endif
  return kPortableDense;
}

}  // namespace kvfuse::cpu

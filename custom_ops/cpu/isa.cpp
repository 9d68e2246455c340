#include "cpu/isa.h"

namespace kvfuse::cpu {
namespace {

IsaLevel best_level() {
#ifdef __x86_64__
  // Every processor with AVX2 and FMA also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return IsaLevel::kPortable;
  const bool has_avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  return has_avx512 ? IsaLevel::kAvx512 : IsaLevel::kAvx2;
#else
  return IsaLevel::kPortable;
#endif
}

}  // namespace

IsaLevel isa_level(const std::string& name) {
  if (name.empty()) return best_level();
  require(name == "portable" || name == "avx2" || name == "avx512",
          "kvfuse.cpu_isa must be portable, avx2 or avx512, not ", name);
  const IsaLevel level = name == "avx512" ? IsaLevel::kAvx512
                         : name == "avx2" ? IsaLevel::kAvx2
                                          : IsaLevel::kPortable;
  require(level <= best_level(), "this processor has no ", name);
  return level;
}

const Isa& select_isa([[maybe_unused]] IsaLevel level, [[maybe_unused]] int head_size) {
#ifdef __x86_64__
  if (level == IsaLevel::kAvx512 && head_size % kAvx512.lanes == 0) return kAvx512;
  if (level >= IsaLevel::kAvx2) return kAvx2;
#endif
  return kPortable;
}

}  // namespace kvfuse::cpu

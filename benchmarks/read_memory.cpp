// The memory bandwidth for cpu_weights.py: this only reads, from `streams` distant places in turn.
#include <cstdint>

typedef int64_t Line __attribute__((vector_size(64), aligned(1)));

extern "C" int64_t read_memory(const Line* lines, int64_t count, int streams) {
  Line sum = {};
  const int64_t run = count / streams;
  for (int64_t i = 0; i < run; ++i)
    for (int stream = 0; stream < streams; ++stream) sum += lines[stream * run + i];
  return sum[0] + sum[1] + sum[2] + sum[3] + sum[4] + sum[5] + sum[6] + sum[7];
}

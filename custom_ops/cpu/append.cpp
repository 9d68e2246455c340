#include <cstring>

#include "cpu/kernels.h"

namespace kvfuse::cpu {
namespace {

constexpr int64_t kTokensPerTask = 16;

void rotate(float* head, const float* cos, const float* sin, int pairs, bool interleaved) {
  const int step = interleaved ? 2 : 1, partner = interleaved ? 1 : pairs;
  for (int pair = 0; pair < pairs; ++pair) {
    float &a = head[pair * step], &b = head[pair * step + partner];
    const float rotated_a = a * cos[pair] - b * sin[pair];
    b = b * cos[pair] + a * sin[pair];
    a = rotated_a;
  }
}

void grow(const Tensor& past, const Tensor& present, const ParallelFor& parallel_for) {
  const int64_t heads = past.shape[0] * past.shape[1];
  const int64_t old_bytes = past.bytes() / heads, new_bytes = present.bytes() / heads;
  parallel_for(heads, [&](int64_t head) {
    char* to = present.as<char>() + head * new_bytes;
    if (old_bytes) std::memcpy(to, past.as<char>() + head * old_bytes, old_bytes);
    std::memset(to + old_bytes, 0, new_bytes - old_bytes);
  });
}

void append_token(const AppendArguments& arguments, const Isa& isa, int64_t token) {
  const AppendSettings& settings = arguments.settings;
  const Heads& heads = settings.heads;
  const int64_t tokens = arguments.query.shape[1], row = token / tokens;
  const int64_t slot = arguments.spans[row].start + token % tokens;
  const int pairs = settings.rotary_size / 2;
  const Tensor* separate[] = {&arguments.query, &arguments.key, &arguments.value};
  int64_t packed_column = 0;
  for (int part = 0; part < 3; ++part) {  // Q, K, V
    const Tensor& source = arguments.key ? *separate[part] : arguments.query;
    const Tensor& target = part ? arguments.presents[part - 1] : arguments.rotated_query;
    for (int head = 0; head < (part ? heads.kv : heads.queries); ++head) {
      const int64_t column = arguments.key ? int64_t{head} * heads.size : packed_column;
      float channels[kLargestHeadSize];
      isa.to_float(source.type, element(source, token * source.shape[2] + column), channels,
                   heads.size);
      if (pairs && part < 2)
        rotate(channels, arguments.cos + token * pairs, arguments.sin + token * pairs, pairs,
               settings.interleaved);
      const int64_t place =
          part ? (row * heads.kv + head) * target.shape[2] + slot : token * heads.queries + head;
      isa.from_float(target.type, channels, element(target, place * heads.size), heads.size);
      packed_column += heads.size;
    }
  }
}

}  // namespace

void append(const AppendArguments& arguments, const Isa& isa, const ParallelFor& parallel_for) {
  const int64_t batch = arguments.query.shape[0], tokens = arguments.query.shape[1];
  for (int row = 0; row < batch; ++row)
    raise_if(check_span(row, arguments.spans[row], tokens, arguments.presents[0].shape[2]));
  for (int cache = 0; cache < 2 && batch; ++cache) {
    if (arguments.pasts[cache].data != arguments.presents[cache].data)
      grow(arguments.pasts[cache], arguments.presents[cache], parallel_for);
  }
  parallel_for(ceil_div(batch * tokens, kTokensPerTask), [&](int64_t task) {
    const int64_t end = std::min(batch * tokens, (task + 1) * kTokensPerTask);
    for (int64_t token = task * kTokensPerTask; token < end; ++token)
      append_token(arguments, isa, token);
  });
}

}  // namespace kvfuse::cpu

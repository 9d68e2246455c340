// LastToken, Sample and MarkovSample.
#include <numeric>

#include "runtime/trust/answers.h"

namespace kvfuse::gpu {
namespace {

double gumbel_noise(uint64_t seed, uint64_t token) {
  constexpr uint64_t kPrime = 0x7fffffff;
  uint64_t hash = (seed + token) % kPrime;
  for (int round = 0; round < 3; ++round) hash = (hash * hash + seed) % kPrime;
  return -std::log(-std::log(((hash >> 8) + 0.5) * 0x1p-23));
}

}  // namespace

void pose_last_token(Question& question, const Node& node) {
  constexpr int64_t kWidth = 264;
  const int64_t batch = question.step.batch, tokens = question.step.tokens;
  const Elements x = question.numbers(node.input(ops::LastToken::kX), {batch, tokens, kWidth});
  question.only_shape(node.input(ops::LastToken::kSeeds), {batch, 1});
  question.expect(node.outputs[0], {batch, 1, kWidth}, [=, rounded = question.rounded](int64_t at) {
    return rounded(x(((at / kWidth + 1) * tokens - 1) * kWidth + at % kWidth));
  });
}

// One row is greedy; several draw from their top-k.
void pose_sample(Question& question, const Node& node) {
  using In = ops::Sample;
  constexpr int64_t kVocabulary = 4099, kTop = 40, kFirstSeed = 1234567;
  const int64_t batch = question.step.batch;
  const bool draws = batch > 1;
  question.variant = draws;
  const Elements logits = question.numbers(node.input(In::kLogits), {batch, 1, kVocabulary});
  question.indices(node.input(In::kSeeds), {batch, 1},
                   [](int64_t row) { return kFirstSeed + row; });
  const std::array<double, 3> settings{double(draws), kTop, 1};
  question.indices(node.input(In::kSettings), {3}, [=](int64_t at) { return settings[at]; });
  for (const int unread : {In::kInputIds, In::kAttentionMask, In::kPositionIds})
    question.only_shape(node.input(unread), {batch, 1});
  question.only_shape(node.input(In::kCache), {batch, 1, 1, 8});
  question.expect(node.outputs[0], {batch, 1}, [=](int64_t row) {
    Row scores = row_of(logits, row * kVocabulary, kVocabulary);
    std::vector<int> tokens(kVocabulary);
    std::iota(tokens.begin(), tokens.end(), 0);
    const auto is_higher = [&](int a, int b) { return scores[a].value > scores[b].value; };
    std::stable_sort(tokens.begin(), tokens.end(), is_higher);
    if (!draws) return Approximate{double(tokens[0])};
    tokens.resize(kTop);
    for (const int token : tokens) scores[token].value += gumbel_noise(kFirstSeed + row, token);
    std::sort(tokens.begin(), tokens.end(), is_higher);
    const bool is_close = scores[tokens[0]].value - scores[tokens[1]].value < 0x1p-10;
    return is_close ? kAnything : Approximate{double(tokens[0])};
  });
}

// In each step one token's base is far above the rest, so no whole product is needed.
void pose_markov_sample(Question& question, const Node& node) {
  using In = ops::MarkovSample;
  constexpr double kLead = 16384;
  const Shape& matrix = question.operand(node.input(In::kProjection)).shape;
  const int64_t batch = question.step.batch, steps = node.integer("steps");
  const int64_t vocabulary = matrix[0], rank = matrix[1];
  const auto winner = [=](int64_t step) { return vocabulary - 1 - step * 7919 % vocabulary; };
  const ValueId base_id = node.input(In::kBase);
  const Elements base =
      question.indices(base_id, {batch, steps, vocabulary}, [=, fill = noise(base_id)](int64_t at) {
        return at % vocabulary == winner(at / vocabulary) ? kLead : fill(at);
      });
  question.indices(node.input(In::kAnchors), {batch}, all(vocabulary / 2));
  question.indices(node.input(In::kTemperatures), {batch}, all(1));
  for (const int number : {In::kSeeds, In::kPositions})
    question.indices(node.input(number), {batch}, all(number));
  const Elements embedding = question.constant(node.input(In::kEmbedding));
  const Elements projection = question.constant(node.input(In::kProjection));
  const Elements logits = [=, rounded = question.rounded](int64_t at) {
    const int64_t step = at / vocabulary, before = step % steps ? winner(step - 1) : vocabulary / 2;
    Sum sum;
    for (int64_t depth = 0; depth < rank; ++depth)
      sum.add(rounded(embedding(before * rank + depth)) *
              rounded(projection(at % vocabulary * rank + depth)));
    return rounded(base(at) + rounded(sum.result()));
  };
  // The lead must outweigh any token's product, of which some are a sample.
  const auto is_safe = remembered([=](int64_t) {
    Row sample = row_of(logits, 0, std::min<int64_t>(vocabulary - 1, 16));
    const auto is_small = [](Approximate x) { return std::abs(x.value) + x.error < kLead / 128; };
    return Row{{double(std::all_of(sample.begin(), sample.end(), is_small))}};
  });
  const auto if_safe = [=](Elements answer) {
    return [=](int64_t at) { return is_safe(0)[0].value ? answer(at) : kAnything; };
  };
  question.expect(node.outputs[0], {batch, steps}, if_safe(exactly(winner)));
  question.expect(node.outputs[1], {batch, steps, vocabulary}, if_safe(logits));
}

}  // namespace kvfuse::gpu

// Route, ProjectExperts and MixExperts.
#include <numeric>

#include "runtime/stages/route.h"
#include "runtime/trust/answers.h"
#include "shared/expert_contracts.h"

namespace kvfuse::gpu {
namespace {

// The best `count` of `keys`, in order; none if rounding could choose others.
std::vector<int> clearly_best(const std::vector<double>& keys, size_t count) {
  std::vector<int> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](int a, int b) { return keys[a] > keys[b]; });
  for (size_t place = 1; place <= count && place < keys.size(); ++place) {
    const double key = keys[order[place - 1]];
    if (!(key - keys[order[place]] > 1e-5 * (std::abs(key) + 0.1))) return {};
  }
  order.resize(count);
  return order;
}

std::vector<int> chosen_experts(const RouteSettings& settings, const std::vector<double>& keys) {
  if (!std::isfinite(std::accumulate(keys.begin(), keys.end(), 0.0))) return {};
  const int size = settings.experts / settings.groups;
  std::vector<double> of_groups, eligible(keys.size(), -INFINITY);
  for (auto first = keys.begin(); first != keys.end(); first += size) {
    std::vector<double> group(first, first + size);
    std::sort(group.rbegin(), group.rend());
    of_groups.push_back(std::accumulate(group.begin(), group.begin() + settings.group_best, 0.0));
  }
  const std::vector<int> kept = clearly_best(of_groups, settings.kept_groups);
  for (const int group : kept) std::copy_n(&keys[group * size], size, &eligible[group * size]);
  return kept.empty() ? kept : clearly_best(eligible, settings.k);
}

// How many experts the Route that makes `id` may choose from.
int64_t routed_among(const Builder& plan, ValueId id) {
  const std::vector<Node>& nodes = plan.graph().nodes;
  const auto makes = [&](const Node& node) { return node.outputs[0] == id; };
  const Node& route = *std::find_if(nodes.begin(), nodes.end(), makes);
  return route.integer("num_experts") + route.integer("shared");
}

struct Choices {
  Shape shape;
  Elements experts;
};

// Made-up ones are of a few experts, so that few weights are read.
Choices choices_of(Question& question, const Node& node, int input, int64_t experts) {
  const ValueId id = node.input(input);
  if (question.answers().count(id)) {
    if (routed_among(question.plan(), id) > experts)
      throw Unfit("its router has more experts than it");
    const Shape shape = *question.shape_of(id);
    return {shape, question.numbers(id, shape)};
  }
  const int64_t k = std::min<int64_t>(experts, likely_k(question.plan(), id));
  const Shape shape = question.tokens_of_width(k);
  return {shape, question.indices(id, shape, [=](int64_t at) {
            return experts - 1 - (at / k + at) % k * (experts / k);
          })};
}

// Gives an input row's product with one column of the expert of a choice.
auto expert_products(Question& question, const Node& node, const Elements& chosen) {
  using In = ops::ProjectExperts;  // MixExperts' weight lies in the same places
  const int64_t experts = question.operand(node.input(In::kWeight)).shape[0];
  const int64_t columns = node.integer("out_features");
  return [=, weights = weight_rows(question, node, experts), rounded = question.rounded,
          bias = question.constant(node.input(In::kBias))](const Row& x, int64_t choice,
                                                           int64_t column) {
    const Approximate expert = chosen(choice);
    if (expert.error) return kAnything;
    const int64_t row = int64_t(expert.value) * columns + column;
    const Approximate product = rounded(dot(x, weights(row)));
    return bias ? rounded(product + bias(row)) : product;
  };
}

}  // namespace

void pose_route(Question& question, const Node& node) {
  using In = ops::Route;
  const RouteSettings settings(node);
  const int64_t count = settings.experts, width = count + settings.has_shared_gate;
  const int64_t k = settings.k + settings.shared;
  const Elements logits =
      question.numbers(node.input(In::kLogits), question.tokens_of_width(width));
  const Elements bias = question.numbers(node.input(In::kBias), {count});
  const Elements scales = question.numbers(node.input(In::kExpertScales), {count});
  const Elements table = question.constant(question.plan().value(node.input(In::kTable)).is_constant
                                               ? node.input(In::kTable)
                                               : kOmitted);
  const int64_t vocabulary = question.operand(node.input(In::kTable)).shape[0];
  const Shape tokens = question.tokens_of_width(1);
  const auto id_of = [=](int64_t token) { return vocabulary - 1 - token * 7 % vocabulary; };
  if (table) question.indices(node.input(In::kTokenIds), {tokens[0], tokens[1]}, id_of);
  for (int64_t at = 0; table && at < tokens.elements() * settings.k; ++at) {
    const double expert = table(id_of(at / settings.k) * settings.k + at % settings.k).value;
    if (expert < 0 || expert >= count) throw Unfit("its table is damaged");
  }
  // A token's experts, and then their shares.
  const auto routes = remembered([=, rounded = question.rounded](int64_t token) {
    const auto logit = [&](int64_t column) { return logits(token * width + column).value; };
    const auto sigmoid = [&](int64_t column) { return 1 / (1 + std::exp(-logit(column))); };
    double total = 0;
    for (int expert = 0; expert < count; ++expert) total += std::exp(logit(expert));
    std::vector<double> scores, keys;
    for (int expert = 0; expert < count; ++expert) {
      const double power = std::exp(logit(expert));
      scores.push_back(settings.is_sigmoid    ? sigmoid(expert)
                       : settings.is_softplus ? std::sqrt(std::log1p(power))
                                              : power / total);
      keys.push_back(scores.back() + (bias ? bias(expert).value : 0));
    }
    std::vector<int> chosen = table ? std::vector<int>() : chosen_experts(settings, keys);
    for (int place = 0; table && place < settings.k; ++place)
      chosen.push_back(int(table(id_of(token) * settings.k + place).value));
    Row route(2 * k, kAnything);
    double sum = 0;
    for (const int expert : chosen) sum += scores[expert];
    for (size_t place = 0; place < chosen.size(); ++place) {
      const int expert = chosen[place];
      const double share = scores[expert] / (settings.renormalises ? sum : 1) * settings.scale;
      route[place] = {double(expert)};
      route[k + place] = rounded({share * (scales ? scales(expert).value : 1)});
    }
    for (int64_t place = settings.k; place < k; ++place) {
      route[place] = {double(count + place - settings.k)};
      route[k + place] = rounded({settings.has_shared_gate ? sigmoid(count) : 1});
    }
    return route;
  });
  for (const int64_t output : {0, 1}) {
    question.expect(node.outputs[output], question.tokens_of_width(k),
                    [=](int64_t at) { return routes(at / k)[output * k + at % k]; });
  }
}

void pose_project_experts(Question& question, const Node& node) {
  using In = ops::ProjectExperts;
  const Choices choices =
      choices_of(question, node, In::kExperts, question.operand(node.input(In::kWeight)).shape[0]);
  const int64_t k = choices.shape.last(), width = node.integer("out_features") / 2;
  const auto x =
      remembered(input_rows(question, node, In::kNormWeight, node.integer("in_features")));
  const auto product = expert_products(question, node, choices.experts);
  for (const int64_t half : {0, 1}) {
    question.expect(node.outputs[half], choices.shape.with(3, width), [=](int64_t at) {
      return product(x(at / width / k), at / width, half * width + at % width);
    });
  }
}

void pose_mix_experts(Question& question, const Node& node) {
  using In = ops::MixExperts;
  const Choices choices =
      choices_of(question, node, In::kExperts, question.operand(node.input(In::kWeight)).shape[0]);
  const int64_t k = choices.shape.last(), depth = node.integer("in_features");
  const int64_t width = node.integer("out_features");
  const Elements shares = question.numbers(node.input(In::kShares), choices.shape);
  const Elements x = question.numbers(node.input(In::kX), choices.shape.with(3, depth));
  const auto product = expert_products(question, node, choices.experts);
  question.expect(node.outputs[0], question.tokens_of_width(width),
                  [=, rounded = question.rounded](int64_t at) {
                    Approximate mixed;
                    for (int64_t choice = at / width * k; choice < (at / width + 1) * k; ++choice) {
                      Row row = row_of(x, choice * depth, depth);
                      for (Approximate& number : row) number = rounded(number);
                      mixed = mixed + rounded(shares(choice)) * product(row, choice, at % width);
                    }
                    return rounded(mixed);
                  });
}

}  // namespace kvfuse::gpu

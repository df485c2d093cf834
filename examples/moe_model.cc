#include "examples/moe_model.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "examples/moe_kernels.h"

namespace example {
namespace {

std::vector<float> Random(int64_t count, int fan_in, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, 1 / std::sqrt(static_cast<float>(fan_in)));
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

// Matrix number `index` of `matrices`, each with `rows` rows, times `x`.
std::vector<double> Multiply(const std::vector<float>& matrices, size_t index, size_t rows,
                             const std::vector<double>& x) {
  std::vector<double> y(rows);
  for (size_t row = 0; row < rows; ++row) {
    y[row] =
        std::inner_product(x.begin(), x.end(), &matrices[(index * rows + row) * x.size()], 0.0);
  }
  return y;
}

std::vector<double> Layer(const Model& model, const std::vector<double>& x) {
  const std::vector<double> scores = Multiply(model.gate, 0, kExperts, x);
  std::vector<int> best(kExperts);
  std::iota(best.begin(), best.end(), 0);
  std::ranges::sort(best, [&](int a, int b) { return scores[a] > scores[b]; });
  best.resize(kTopK);
  double total = 0;
  for (const int expert : best) total += std::exp(scores[expert]);
  std::vector<double> y(kHidden);
  for (const int expert : best) {
    std::vector<double> inner = Multiply(model.up, expert, kInner, x);
    for (double& value : inner) value = std::max(value, 0.0);
    const std::vector<double> out = Multiply(model.down, expert, kHidden, inner);
    for (int i = 0; i < kHidden; ++i) y[i] += std::exp(scores[expert]) / total * out[i];
  }
  return y;
}

}  // namespace

Model::Model()
    : gate(Random(int64_t{kExperts} * kHidden, kHidden, 1)),
      up(Random(int64_t{kExperts} * kInner * kHidden, kHidden, 2)),
      down(Random(int64_t{kExperts} * kHidden * kInner, kInner, 3)) {
  // Scores in steps of 1/8192 are exact in float too, so both computations pick the same experts.
  // The first column makes the experts' scores differ.
  for (float& value : gate) value = std::round(value * 16) / 16;
  for (size_t expert = 0; expert < kExperts; ++expert)
    gate[expert * kHidden] = static_cast<float>(expert) / 8192;
}

std::vector<float> RandomTokens(int count, int rank) {
  std::vector<float> tokens = Random(int64_t{count} * kHidden, 1, 100 + rank);
  for (size_t i = 0; i < tokens.size(); ++i)
    tokens[i] = i % kHidden == 0 ? 1 : std::round(tokens[i] * 16) / 16;
  return tokens;
}

double RelativeError(const Model& model, std::span<const float> tokens,
                     std::span<const float> result) {
  double difference = 0;
  double largest = 1e-30;
  for (size_t at = 0; at < tokens.size(); at += kHidden) {
    const std::span token = tokens.subspan(at, kHidden);
    const std::vector<double> expected = Layer(model, {token.begin(), token.end()});
    for (size_t i = 0; i < kHidden; ++i) {
      if (!std::isfinite(result[at + i])) return INFINITY;
      difference = std::max(difference, std::abs(result[at + i] - expected[i]));
      largest = std::max(largest, std::abs(expected[i]));
    }
  }
  return difference / largest;
}

}  // namespace example

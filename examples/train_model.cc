#include "examples/train_model.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace example::train {
namespace {

constexpr double kLearningRate = 0.4;

float Dot(const Row& a, const Row& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0F);
}

void FillRandom(std::span<Row> rows, float deviation, std::mt19937& random) {
  std::normal_distribution<float> normal(0, deviation);
  for (Row& row : rows) std::ranges::generate(row, [&] { return normal(random); });
}

// The backward pass of Dot(row, x), whose result has the gradient `dout`. Adds to the gradients of
// `row` and of x.
void BackThroughDot(const Row& row, const Row& x, float dout, LayerGradient::Vector& drow,
                    Row& dx) {
  for (int i = 0; i < kHidden; ++i) drow[i] += double{dout} * x[i];
  AddScaled(dx, dout, row);
}

// Calls body(a's value, b's) for the gate, and for experts [begin, end).
template <class A, class B, class Body>
void ForEachParameter(A& a, const B& b, int begin, int end, Body body) {
  for (int e = 0; e < kExperts; ++e) {
    for (int i = 0; i < kHidden; ++i) {
      body(a.gate[e][i], b.gate[e][i]);
      for (int j = 0; j < kHidden && e >= begin && e < end; ++j)
        body(a.experts[e][i][j], b.experts[e][i][j]);
    }
  }
}

}  // namespace

std::vector<Layer> RandomModel() {
  std::mt19937 random(1);
  std::vector<Layer> model(kLayers);
  for (Layer& layer : model) {
    FillRandom(layer.gate, 0.2F, random);
    for (Layer::Matrix& expert : layer.experts) FillRandom(expert, 0.1F, random);
  }
  return model;
}

std::vector<Row> RandomTokens(int count, int rank) {
  std::mt19937 random(100 + rank);
  std::vector<Row> tokens(count);
  FillRandom(tokens, 1, random);
  return tokens;
}

void Route(const Layer& layer, const Row& x, Ids& ids, Weights& weights) {
  std::array<float, kExperts> scores;
  std::ranges::transform(layer.gate, scores.begin(), [&](const Row& row) { return Dot(row, x); });
  std::array<int32_t, kExperts> order;
  std::iota(order.begin(), order.end(), 0);
  std::ranges::partial_sort_copy(order, ids, [&](int a, int b) { return scores[a] > scores[b]; });
  for (int k = 0; k < kTopK; ++k) weights[k] = std::exp(scores[ids[k]] - scores[ids[0]]);
  const float total = std::reduce(weights.begin(), weights.end());
  for (float& weight : weights) weight /= total;
}

Row RunExpert(const Layer::Matrix& expert, const Row& x) {
  Row out;
  std::ranges::transform(expert, out.begin(),
                         [&](const Row& row) { return std::tanh(Dot(row, x)); });
  return out;
}

void AddScaled(Row& to, float factor, const Row& row) {
  for (int i = 0; i < kHidden; ++i) to[i] += factor * row[i];
}

Row Loss(const Row& input, const Row& y, int all_tokens, double& loss) {
  Row dy;
  for (int i = 0; i < kHidden; ++i) {
    const float error = y[i] - input[kHidden - 1 - i];
    loss += 0.5 * error * error / all_tokens;
    dy[i] = error / static_cast<float>(all_tokens);
  }
  return dy;
}

ExpertBackward BackThroughExpert(const Layer::Matrix& expert, const Row& x, float weight,
                                 const Row& dy, LayerGradient::Matrix& gradient) {
  const Row out = RunExpert(expert, x);
  ExpertBackward back{.dx = {}, .dweight = Dot(dy, out)};
  for (int i = 0; i < kHidden; ++i) {
    BackThroughDot(expert[i], x, weight * dy[i] * (1 - out[i] * out[i]), gradient[i], back.dx);
  }
  return back;
}

Row BackThroughRouter(const Layer& layer, const Row& x, const Weights& dweights,
                      LayerGradient& gradient) {
  Ids ids;
  Weights weights;
  Route(layer, x, ids, weights);
  const float mean = std::inner_product(weights.begin(), weights.end(), dweights.begin(), 0.0F);
  Row dx{};
  for (int k = 0; k < kTopK; ++k) {
    BackThroughDot(layer.gate[ids[k]], x, weights[k] * (dweights[k] - mean), gradient.gate[ids[k]],
                   dx);
  }
  return dx;
}

void Descend(std::vector<Layer>& model, const Gradient& gradient) {
  for (int l = 0; l < kLayers; ++l) {
    ForEachParameter(model[l], gradient.layers[l], 0, kExperts, [](float& value, double slope) {
      value -= static_cast<float>(kLearningRate * slope);
    });
  }
}

Gradient GradientInOneProcess(const std::vector<Layer>& model, std::span<const Row> tokens) {
  Gradient gradient;
  for (const Row& input : tokens) {
    Row x[kLayers + 1] = {input};
    Ids ids[kLayers];
    Weights weights[kLayers];
    for (int l = 0; l < kLayers; ++l) {
      Route(model[l], x[l], ids[l], weights[l]);
      for (int k = 0; k < kTopK; ++k)
        AddScaled(x[l + 1], weights[l][k], RunExpert(model[l].experts[ids[l][k]], x[l]));
      AddScaled(x[l + 1], 1, x[l]);
    }
    Row dy = Loss(input, x[kLayers], static_cast<int>(tokens.size()), gradient.loss);
    for (int l = kLayers - 1; l >= 0; --l) {
      Row dx{};
      Weights dweights;
      for (int k = 0; k < kTopK; ++k) {
        const int expert = ids[l][k];
        const ExpertBackward back = BackThroughExpert(model[l].experts[expert], x[l], weights[l][k],
                                                      dy, gradient.layers[l].experts[expert]);
        AddScaled(dx, 1, back.dx);
        dweights[k] = back.dweight;
      }
      AddScaled(dy, 1, dx);
      AddScaled(dy, 1, BackThroughRouter(model[l], x[l], dweights, gradient.layers[l]));
    }
  }
  return gradient;
}

double RelativeError(const Gradient& got, const Gradient& wanted, int begin, int end) {
  double difference = 0;
  double largest = 0;
  for (int l = 0; l < kLayers; ++l) {
    ForEachParameter(got.layers[l], wanted.layers[l], begin, end, [&](double a, double b) {
      difference = std::isnan(a - b) ? INFINITY : std::max(difference, std::abs(a - b));
      largest = std::max(largest, std::abs(b));
    });
  }
  return std::max(difference / largest, std::abs(got.loss / wanted.loss - 1));
}

}  // namespace example::train

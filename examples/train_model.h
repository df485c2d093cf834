// The mathematics of the training example, a row at a time, and a training step in one process.
//
// A layer is y = x + sum of weight * tanh(expert's matrix * x) over a token's best experts, whose
// weights are a softmax of their scores.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace example::train {

inline constexpr int kLayers = 4;
inline constexpr int kHidden = 32;
inline constexpr int kExperts = 12;
inline constexpr int kTopK = 2;

using Row = std::array<float, kHidden>;
using Ids = std::array<int32_t, kTopK>;
using Weights = std::array<float, kTopK>;

template <class T>
struct LayerOf {
  using Vector = std::array<T, kHidden>;
  using Matrix = std::array<Vector, kHidden>;

  std::array<Vector, kExperts> gate;
  std::array<Matrix, kExperts> experts;
};
using Layer = LayerOf<float>;
// Summed in double, so that the order of the tokens hardly shows.
using LayerGradient = LayerOf<double>;

struct Gradient {
  double loss = 0;
  std::vector<LayerGradient> layers = std::vector<LayerGradient>(kLayers);
};

// Gives the same model on every rank.
std::vector<Layer> RandomModel();
std::vector<Row> RandomTokens(int count, int rank);

void Route(const Layer& layer, const Row& x, Ids& ids, Weights& weights);
Row RunExpert(const Layer::Matrix& expert, const Row& x);
void AddScaled(Row& to, float factor, const Row& row);

// The model learns to reverse its input. Adds a token's share to `loss`, and returns y's gradient.
Row Loss(const Row& input, const Row& y, int all_tokens, double& loss);

struct ExpertBackward {
  Row dx;
  float dweight;
};
// The backward pass of one expert for one row. Adds to `gradient`, which is that of the expert's
// matrix.
ExpertBackward BackThroughExpert(const Layer::Matrix& expert, const Row& x, float weight,
                                 const Row& dy, LayerGradient::Matrix& gradient);
// The backward pass of the router for one token. Adds to the gate's gradient, and returns x's.
Row BackThroughRouter(const Layer& layer, const Row& x, const Weights& dweights,
                      LayerGradient& gradient);

// One step of gradient descent.
void Descend(std::vector<Layer>& model, const Gradient& gradient);

Gradient GradientInOneProcess(const std::vector<Layer>& model, std::span<const Row> tokens);

// The largest difference in the loss, the gates and experts [begin, end), over their largest value.
double RelativeError(const Gradient& got, const Gradient& wanted, int begin, int end);

}  // namespace example::train

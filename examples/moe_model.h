// The example's random weights and tokens, and the whole layer computed plainly in one process.
#pragma once

#include <span>
#include <vector>

namespace example {

// The weights, which are the same on every rank. moe_kernels.h gives the shapes.
struct Model {
  Model();

  std::vector<float> gate;
  std::vector<float> up;
  std::vector<float> down;
};

std::vector<float> RandomTokens(int count, int rank);

// The largest difference between `result` and the layer in double precision, over its largest
// value.
double RelativeError(const Model& model, std::span<const float> tokens,
                     std::span<const float> result);

}  // namespace example

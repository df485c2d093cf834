// The backward pass of docs/moe.md, through two layers on one plan, against finite differences.
#include <cmath>
#include <cstring>
#include <random>

#include "mori/ops/moe/tests/round.h"
#include "tests/support/ranks.h"

namespace mori::testing {
namespace {

using Floats = std::vector<float>;

constexpr int64_t kHidden = 4;
constexpr int64_t kTopK = 3;
constexpr DType kFloat = DType::kFloat32;

// Expert e maps value i of a row to tanh(Slope(e, i) * x).
float Slope(int expert, int64_t i) {
  return std::cos(static_cast<float>(1 + expert * kHidden + i));
}

// A MoE layer whose experts run on the host, on copies of the rows.
class Layer {
 public:
  Layer(Rank& rank, MoePlan& plan, const std::vector<int64_t>& ids, Placement placement)
      : rank_(rank),
        plan_(plan),
        tokens_(std::ssize(ids) / kTopK),
        ids_(Upload(ids)),
        placement_(placement),
        route_{rank.Allocate(plan.RouteBytes(tokens_)), plan.RouteBytes(tokens_)} {}

  Floats Forward(const Floats& x, const Floats& weights) {
    const Received got = Dispatch({.expert_ids = ids_,
                                   .id_dtype = DType::kInt64,
                                   .weights = Upload(weights),
                                   .placement = placement_},
                                  x);
    rows_ = Download(got.count, 1)[0];
    inputs_ = Download(static_cast<float*>(got.tokens), rows_ * kHidden);
    experts_ = Download(got.expert_ids, rows_ * labels());
    weights_ = Download(got.weights, rows_ * labels());
    Floats outputs(inputs_.size());
    ForEachValue([&](int64_t label, int64_t at, float slope) {
      outputs[at] += (by_expert() ? 1 : weights_[label]) * std::tanh(slope * inputs_[at]);
    });
    return Combine(outputs, {});
  }

  // Returns the gradient of x, and writes that of the weights to `weight_gradients`.
  Floats Backward(const Floats& dy, Floats& weight_gradients) {
    const Floats arrived =
        Download(static_cast<float*>(Dispatch({.replay = true}, dy).tokens), rows_ * kHidden);
    Floats dx(inputs_.size());
    Floats dw(weights_.size());
    ForEachValue([&](int64_t label, int64_t at, float slope) {
      const float output = std::tanh(slope * inputs_[at]);
      dw[label] += arrived[at] * output;
      dx[at] += weights_[label] * arrived[at] * slope * (1 - output * output);
    });
    float* out = Upload(Floats(tokens_ * kTopK, NAN));
    Floats result =
        Combine(dx, {.unweighted = true, .weight_gradients = WeightGradients{Upload(dw), out}});
    weight_gradients = Download(out, tokens_ * kTopK);
    return result;
  }

 private:
  bool by_expert() const { return plan_.options().layout == MoeLayout::kExpert; }
  int64_t labels() const { return by_expert() ? 1 : kTopK; }

  template <class Body>
  void ForEachValue(Body body) const {
    for (int64_t label = 0; label < rows_ * labels(); ++label) {
      for (int64_t i = 0; i < kHidden && experts_[label] >= 0; ++i)
        body(label, label / labels() * kHidden + i, Slope(experts_[label], i));
    }
  }

  Received Dispatch(DispatchInput input, const Floats& rows) {
    input.tokens = {Upload(rows), tokens_, kHidden, kFloat};
    const absl::StatusOr<Received> got = plan_.Dispatch(input, route_, {rank_.stream()});
    EXPECT_OK(got);
    return got.value_or(Received{});
  }

  Floats Combine(const Floats& rows, const CombineOptions& options) {
    float* out = Upload(Floats(tokens_ * kHidden, NAN));
    EXPECT_OK(plan_.Combine({Upload(rows), rows_, kHidden, kFloat}, route_,
                            {out, tokens_, kHidden, kFloat}, {rank_.stream()}, options));
    return Download(out, tokens_ * kHidden);
  }

  template <class T>
  T* Upload(const std::vector<T>& values) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(values.data());
    return reinterpret_cast<T*>(rank_.Upload({bytes, bytes + values.size() * sizeof(T)}));
  }
  template <class T>
  std::vector<T> Download(const T* data, int64_t count) {
    std::vector<T> values(count);
    if (data == nullptr) return values;
    std::ranges::copy(rank_.Read(data, count * sizeof(T)),
                      reinterpret_cast<uint8_t*>(values.data()));
    return values;
  }

  Rank& rank_;
  MoePlan& plan_;
  int64_t tokens_;
  const int64_t* ids_;
  Placement placement_;
  Route route_;
  int64_t rows_ = 0;
  Floats inputs_, weights_;
  std::vector<int32_t> experts_;
};

void CheckGradients(Rank& rank, MoePlan& plan) {
  const MoeOptions& shape = plan.options();
  const std::vector<int64_t> all_tokens = {7, 0, 4};
  const int64_t tokens = all_tokens[rank.rank()];
  std::vector<Layer> layers;
  for (const Spread spread : {Spread::kSkewed, Spread::kUniform}) {
    const Placement placement{rank.Allocate(plan.PlacementBytes()), plan.PlacementBytes()};
    ASSERT_OK(plan.WritePlacement(
        RandomPlacement(shape.num_experts, 3, shape.local_experts, layers.size()), placement,
        rank.stream()));
    layers.emplace_back(rank, plan, RandomRouting(shape, all_tokens, spread, 4)[rank.rank()],
                        placement);
  }
  std::mt19937 random(rank.rank());
  const auto draw = [&](int64_t width) {
    Floats values(tokens * width);
    for (float& value : values) value = static_cast<float>(random() % 1000) / 1000 + 0.1F;
    return values;
  };
  // The input and each layer's weights. A token's loss is the dot product of its output and `dy`.
  Floats variables[] = {draw(kHidden), draw(kTopK), draw(kTopK)};
  const Floats dy = draw(kHidden);
  const auto forward = [&] {
    return layers[1].Forward(layers[0].Forward(variables[0], variables[1]), variables[2]);
  };
  forward();
  Floats gradients[3];
  gradients[0] = layers[0].Backward(layers[1].Backward(dy, gradients[2]), gradients[1]);

  // No token's loss depends on another token, so all of them are nudged at once.
  constexpr float kStep = 1.0F / 256;
  double largest = 0;
  for (int v = 0; v < 3; ++v) {
    const int64_t width = v == 0 ? kHidden : kTopK;
    for (int64_t column = 0; column < width; ++column) {
      const Floats original = variables[v];
      std::vector<double> slopes(tokens);
      for (const float step : {kStep, -kStep}) {
        for (int64_t t = 0; t < tokens; ++t) variables[v][t * width + column] += step;
        const Floats y = forward();
        for (size_t i = 0; i < y.size(); ++i)
          slopes[i / kHidden] += double{y[i]} * dy[i] / (2 * step);
        variables[v] = original;
      }
      for (int64_t t = 0; t < tokens; ++t) {
        EXPECT_NEAR(gradients[v][t * width + column], slopes[t], 1e-3)
            << "variable " << v << ", token " << t;
        largest = std::max(largest, std::abs(slopes[t]));
      }
    }
  }
  EXPECT_TRUE(tokens == 0 || largest > 0.3);
}

class BackwardTest : public RanksTest {};

TEST_P(BackwardTest, MatchesFiniteDifferences) {
  Run({3}, [](Rank& rank) {
    for (const MoeLayout layout : {MoeLayout::kToken, MoeLayout::kExpert}) {
      const MoeOptions shape{.num_experts = 5,
                             .top_k = kTopK,
                             .max_tokens = 7,
                             .hidden = kHidden,
                             .dtype = kFloat,
                             .blocks = 2,
                             .layout = layout,
                             .local_experts = 3,
                             .alignment = layout == MoeLayout::kExpert ? 4 : 0};
      ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), shape));
      CheckGradients(rank, plan);
      ASSERT_OK(rank.comm().HostBarrier());
    }
  });
}

TEST_P(BackwardTest, ARouteGrowsOnlyWithTokensTimesTopK) {
  Run({2}, [](Rank& rank) {
    MoeOptions shape{
        .num_experts = 8, .top_k = 5, .max_tokens = 1000, .hidden = 1, .dtype = kFloat};
    for (const auto& [layout, each] : {std::pair(MoeLayout::kToken, 8), {MoeLayout::kExpert, 12}}) {
      shape.layout = layout;
      ASSERT_OK_AND_ASSIGN(const MoePlan plan, MoePlan::Create(rank.comm(), shape));
      EXPECT_LE(plan.RouteBytes(0), 128);
      EXPECT_EQ(plan.RouteBytes(700) - plan.RouteBytes(0), 700 * 5 * each);
    }
  });
}

MORI_TEST_ON(BackwardTest, AllPlatforms());

}  // namespace
}  // namespace mori::testing

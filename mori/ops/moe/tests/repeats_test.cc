// With merge_repeats, the slots of a token that name the same expert share one row.
#include <cstring>
#include <numeric>

#include "mori/ops/moe/moe.h"
#include "tests/support/ranks.h"

namespace mori::testing {
namespace {

// A router's chunk is not a whole number of tokens with this top-k, and the test's tokens fill more
// than one chunk.
constexpr int kTopK = 5;
constexpr int kTokens = 30;
constexpr int kRanks = 3;
constexpr int kLocal = 2;
constexpr int kRows = kRanks * kTokens;  // the rows of one expert

// Expert 0 is in every token, and every third token is padding, which names no other.
int32_t IdOf(int rank, int token, int k) {
  if (token % 3 == 0 || k == token % kTopK) return 0;
  return (rank + token + k / 2 * token) % (kRanks * kLocal + 1) - 1;
}
float WeightOf(int token, int k) { return static_cast<float>((token + k) % 4); }
float ValueOf(int rank, int token) { return static_cast<float>(1 + rank * kTokens + token); }

// The weights of a token's slots for one expert.
std::vector<float> WeightsFor(int expert, int rank, int token) {
  std::vector<float> weights;
  for (int k = 0; k < kTopK; ++k) {
    if (IdOf(rank, token, k) == expert) weights.push_back(WeightOf(token, k));
  }
  return weights;
}
float Sum(const std::vector<float>& all) { return std::accumulate(all.begin(), all.end(), 0.0F); }

template <class T>
T* Upload(Rank& rank, const std::vector<T>& values) {
  Bytes bytes(values.size() * sizeof(T));
  std::memcpy(bytes.data(), values.data(), bytes.size());
  return reinterpret_cast<T*>(rank.Upload(bytes));
}
template <class T>
std::vector<T> Download(Rank& rank, const T* from, int64_t count) {
  const Bytes bytes = rank.Read(from, count * int64_t{sizeof(T)});
  std::vector<T> values(count);
  std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

DispatchInput InputOf(Rank& rank) {
  std::vector<float> values, weights;
  std::vector<int32_t> ids;
  for (int token = 0; token < kTokens; ++token) {
    values.push_back(ValueOf(rank.rank(), token));
    for (int k = 0; k < kTopK; ++k) {
      ids.push_back(IdOf(rank.rank(), token, k));
      weights.push_back(WeightOf(token, k));
    }
  }
  return {.tokens = {Upload(rank, values), kTokens, 1, DType::kFloat32},
          .expert_ids = Upload(rank, ids),
          .id_dtype = DType::kInt32,
          .weights = Upload(rank, weights)};
}

void CheckReceived(Rank& rank, const Received& got) {
  for (int64_t local = 0; local < kLocal; ++local) {
    std::vector<float> values, weights;
    for (int i = 0; i < kRows; ++i) {
      const std::vector<float> slots =
          WeightsFor(rank.rank() * kLocal + static_cast<int>(local), i / kTokens, i % kTokens);
      if (slots.empty()) continue;
      values.push_back(ValueOf(i / kTokens, i % kTokens));
      weights.push_back(Sum(slots));
    }
    const int32_t count = Download(rank, got.expert_counts + local, 1)[0];
    EXPECT_EQ(Download(rank, static_cast<float*>(got.tokens) + local * kRows, count), values);
    EXPECT_EQ(Download(rank, got.weights + local * kRows, count), weights);
  }
}

// What combine gives `rank` if the experts return their rows as they are.
std::vector<float> SumsOf(int rank, bool unweighted) {
  std::vector<float> sums(kTokens);
  for (int token = 0; token < kTokens; ++token) {
    for (int expert = 0; expert < kRanks * kLocal; ++expert) {
      const std::vector<float> slots = WeightsFor(expert, rank, token);
      if (!slots.empty()) sums[token] += ValueOf(rank, token) * (unweighted ? 1 : Sum(slots));
    }
  }
  return sums;
}

class RepeatsTest : public RanksTest {};
MORI_TEST_ON(RepeatsTest, ThreadPlatforms());

TEST_P(RepeatsTest, ShareARowAndKeepTheirWeights) {
  Run({kRanks}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), {.num_experts = kRanks * kLocal,
                                                                     .top_k = kTopK,
                                                                     .max_tokens = kTokens,
                                                                     .hidden = 1,
                                                                     .dtype = DType::kFloat32,
                                                                     .blocks = 1 + rank.rank(),
                                                                     .layout = MoeLayout::kExpert,
                                                                     .split = true,
                                                                     .expert_capacity = kRows,
                                                                     .merge_repeats = true}));
    const DispatchInput input = InputOf(rank);
    const Route route{rank.Allocate(plan.RouteBytes(kTokens)), plan.RouteBytes(kTokens)};
    float* const out = Upload(rank, std::vector<float>(kTokens));
    const MoeCall call{rank.stream()};
    for (const bool split : {false, true}) {
      if (split) {
        ASSERT_OK(plan.DispatchSend(input, route, call));
      }
      ASSERT_OK_AND_ASSIGN(const Received got,
                           split ? plan.DispatchReceive(call) : plan.Dispatch(input, route, call));
      CheckReceived(rank, got);
      for (const bool unweighted : {false, true}) {
        ASSERT_OK(plan.Combine({got.tokens, got.capacity, 1, DType::kFloat32}, route,
                               {out, kTokens, 1, DType::kFloat32}, call,
                               {.unweighted = unweighted}));
        EXPECT_EQ(Download(rank, out, kTokens), SumsOf(rank.rank(), unweighted));
      }
    }
  });
}

TEST(RepeatsOptionTest, IsForTheExpertLayout) {
  EXPECT_TRUE(Refused(MoePlan::SlotBytes({.num_experts = 2,
                                          .top_k = 2,
                                          .max_tokens = 1,
                                          .hidden = 1,
                                          .dtype = DType::kFloat32,
                                          .merge_repeats = true},
                                         2),
                      "merge_repeats is for the expert layout"));
}

}  // namespace
}  // namespace mori::testing

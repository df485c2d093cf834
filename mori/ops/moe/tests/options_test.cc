// Every combination of a plan's and a call's options gives the reference's bytes.
#include <random>

#include "mori/ops/moe/tests/round.h"
#include "tests/support/floats.h"
#include "tests/support/ranks.h"

namespace mori::testing {
namespace {

constexpr int kRanks = 3;

// Takes one choice after another out of a number, so that counting goes through all combinations.
class Choices {
 public:
  explicit Choices(int number) : rest_(number) {}

  int Of(int count) { return std::exchange(rest_, rest_ / count) % count; }
  bool Flag() { return Of(2) == 1; }
  // Whether the number was below the count of combinations.
  bool valid() const { return rest_ == 0; }

 private:
  int rest_;
};

// The layouts: token; and expert, packed or at a fixed capacity, unaligned, aligned or zero-padded.
// All but the fixed ones come with and without a cap.
std::vector<MoeOptions> AllPlans() {
  const MoeOptions token{.num_experts = 7,
                         .top_k = 3,
                         .max_tokens = 5,
                         .hidden = 144,
                         .dtype = DType::kBFloat16,
                         .combine_dtype = DType::kBFloat16,
                         .scale_bytes = 8,
                         .blocks = 2,
                         .local_experts = 4,
                         .split = true};
  std::vector plans = {token, token};
  plans.back().max_received = 14;
  for (int padding = 0; padding < 3; ++padding) {
    MoeOptions expert = token;
    expert.layout = MoeLayout::kExpert;
    expert.alignment = padding == 0 ? 0 : 3;
    expert.zero_padding = padding == 2;
    plans.push_back(expert);
    plans.emplace_back(expert).max_received = 36;
    plans.emplace_back(expert).expert_capacity = 24;
  }
  return plans;
}

bool Fits(const MoeOptions& shape, const Routing& routing, const ExpertLists& placement) {
  MoeOptions narrow = shape;
  narrow.hidden = 1;
  for (int rank = 0; rank < std::ssize(routing); ++rank) {
    const RoundData data = Expect(narrow, routing, rank, 0, {.placement = placement});
    if (shape.max_received > 0 && data.received > shape.max_received) return false;
    if (shape.expert_capacity > 0 && std::ranges::max(data.expert_counts) > shape.expert_capacity)
      return false;
  }
  return true;
}

// No scales, the caller's, or one of the four quantizations; and where there are scales, either
// order.
void ChoosePayload(int payload, MoeOptions& shape, Recipe& recipe) {
  shape.scale_bytes = payload == 0 ? 0 : 8;
  recipe.scale_layout =
      payload > 0 && payload % 2 == 0 ? ScaleLayout::kColumnMajor : ScaleLayout::kRowMajor;
  recipe.quantize = {};
  if (payload < 3) return;
  recipe.quantize = {payload < 7 ? DType::kFloat8E4M3 : DType::kFloat8E4M3Fnuz,
                     (payload - 3) / 2 % 2 == 1};
}
constexpr int kPayloads = 11;

// Chooses the parts of the style that ranks need not agree on.
void ChooseOwn(uint32_t bits, RoundStyle& style) {
  style.id_dtype = (bits & 1) != 0 ? DType::kInt32 : DType::kInt64;
  style.copies_out = (bits & 2) != 0;
  style.ordinary = (bits & 4) != 0;
  style.misaligned = (bits & 24) == 0;
}

// A forward round, and then one that replays its route with another payload.
void RunBothWays(Rank& rank, MoePlan& plan, MoeOptions shape, RoundStyle style,
                 std::mt19937& random) {
  Routing routing;
  do {
    std::vector<int64_t> tokens(rank.size());
    for (int64_t& count : tokens) count = static_cast<int64_t>(random() % (shape.max_tokens + 1));
    const Spread spread = random() % 2 == 0 ? Spread::kUniform : Spread::kSkewed;
    routing = RandomRouting(shape, tokens, spread, random());
  } while (!Fits(shape, routing, style.recipe.placement));
  ChooseOwn(random() >> rank.rank(), style);
  Round forward(rank, plan, shape, routing, random(), style);

  ChooseOwn(random() >> rank.rank(), style);
  if (plan.options().scale_bytes == 8)
    ChoosePayload(static_cast<int>(random() % kPayloads), shape, style.recipe);
  style.split_dispatch = random() % 2 == 0;
  style.replay_of = &forward;
  Round backward(rank, plan, shape, routing, random(), style);
  ASSERT_OK(forward.Run());
  ASSERT_OK(backward.Run());
  forward.Check();
  backward.Check();
  rank.FreeAll();
}

class OptionsTest : public RanksTest {};

TEST_P(OptionsTest, EveryCombination) {
  Run({kRanks}, [](Rank& rank) {
    std::mt19937 random(1);
    for (int index = 0; const MoeOptions& options : AllPlans()) {
      ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), options));
      // Slow platforms take a sample, by a step that shares no factor with any number of choices.
      const int step = Slow() ? 131 : GetParam().processes ? 7 : 1;
      for (int number = index++ * 5 % step; !HasFailure(); number += step) {
        SCOPED_TRACE(absl::StrCat("plan ", index - 1, ", combination ", number));
        Choices choose(number);
        MoeOptions shape = options;
        RoundStyle style;
        ChoosePayload(choose.Of(kPayloads), shape, style.recipe);
        if (choose.Flag())
          style.recipe.placement =
              RandomPlacement(shape.num_experts, kRanks, shape.local_experts, number);
        style.split_dispatch = choose.Flag();
        style.split_combine = choose.Flag();
        style.recipe.weight_gradients = choose.Flag();
        if (shape.layout == MoeLayout::kExpert)
          style.recipe.weighting = static_cast<Weighting>(choose.Of(3));
        if (!choose.valid()) break;
        RunBothWays(rank, plan, shape, style, random);
      }
    }
  });
}

TEST_P(OptionsTest, RandomShapes) {
  for (const int ranks : {1, 2, 5, 8}) {
    Run({ranks}, [ranks](Rank& rank) {
      std::mt19937 random(ranks);
      const auto pick = [&](int low, int high) {
        return low + static_cast<int>(random() % (high - low + 1));
      };
      for (int i = 0; i < (Slow() ? 3 : 24) && !HasFailure(); ++i) {
        SCOPED_TRACE(i);
        MoeOptions shape{.num_experts = pick(1, 100),
                         .top_k = pick(1, pick(0, 2) == 0 ? 32 : 8),
                         .max_tokens = pick(1, Simulated() ? 12 : 50),
                         .hidden = pick(0, 1) == 0 ? pick(1, 400) : int64_t{16} * pick(1, 40),
                         .dtype = pick(0, 3) == 0 ? DType::kUInt8 : kFloatTypes[pick(0, 5)],
                         .combine_dtype = kFloatTypes[pick(0, 5)],
                         .scale_bytes = 20,
                         .blocks = 1 + (pick(0, 4) + rank.rank()) % 5,
                         .layout = i % 3 == 2 ? MoeLayout::kToken : MoeLayout::kExpert,
                         .split = true};
        shape.local_experts = DivideUp(shape.num_experts, ranks) + pick(0, 2);
        if (shape.layout == MoeLayout::kExpert) {
          shape.alignment = pick(1, 9);
          shape.zero_padding = pick(0, 1) == 1;
        }
        RoundStyle style{.split_dispatch = pick(0, 1) == 1, .split_combine = pick(0, 1) == 1};
        style.recipe = {.scale_layout = static_cast<ScaleLayout>(pick(0, 1)),
                        .weight_gradients = pick(0, 1) == 1};
        if (pick(0, 1) == 1) style.recipe.quantize = {kFloatTypes[pick(3, 4)], pick(0, 1) == 1};
        if (pick(0, 1) == 1)
          style.recipe.placement =
              RandomPlacement(shape.num_experts, ranks, shape.local_experts, i);
        ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), shape));
        RunBothWays(rank, plan, shape, style, random);
        ASSERT_OK(rank.comm().HostBarrier());
      }
    });
  }
}

TEST_P(OptionsTest, RealModelsShapesInTheExpertLayoutWithQuantizing) {
  Run({4}, [](Rank& rank) {
    std::mt19937 random(3);
    for (const auto& [experts, top_k, hidden] :
         {std::tuple(256, 8, 7168), {128, 8, 4096}, {8, 2, 4096}, {128, 4, 2880}, {384, 8, 7168}}) {
      const MoeOptions shape{.num_experts = experts,
                             .top_k = top_k,
                             .max_tokens = 3,
                             .hidden = hidden,
                             .dtype = DType::kFloat8E4M3,
                             .combine_dtype = DType::kBFloat16,
                             .scale_bytes = int64_t{4} * DivideUp(hidden, 128),
                             .blocks = 3,
                             .layout = MoeLayout::kExpert,
                             .split = true};
      ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), shape));
      RunBothWays(rank, plan, shape, {.recipe = {.quantize = {DType::kFloat8E4M3}}}, random);
      ASSERT_OK(rank.comm().HostBarrier());
    }
  });
}

// Scratch memory holds a count for every expert of every rank, beside the longest lists.
TEST_P(OptionsTest, TheMostExpertsWithTop32) {
  for (const int ranks : {1, OnGpu() || Slow() ? 8 : 64}) {
    Run({ranks}, [](Rank& rank) {
      const MoeOptions shape{.num_experts = 1536,
                             .top_k = 32,
                             .max_tokens = 9,
                             .hidden = 4,
                             .dtype = DType::kFloat32,
                             .combine_dtype = DType::kFloat32,
                             .blocks = 1,
                             .layout = MoeLayout::kExpert,
                             .split = true};
      ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), shape));
      const Routing routing =
          RandomRouting(shape, std::vector<int64_t>(rank.size(), 9), Spread::kUniform, 1);
      for (const bool split : {false, true}) {
        Round round(rank, plan, shape, routing, 1,
                    {.ordinary = true, .split_dispatch = split, .split_combine = split});
        ASSERT_OK(round.Run());
        round.Check();
      }
    });
  }
}

TEST_P(OptionsTest, AGraphFollowsAPlacementThatChangesBetweenReplays) {
  Run({kRanks}, [](Rank& rank) {
    for (const int which : {0, 2}) {
      const MoeOptions shape = AllPlans()[which];
      ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), shape));
      const auto round_of = [&](int seed) {
        const RoundStyle style{.copies_out = true,
                               .fixed_layout = true,
                               .recipe = {.placement = RandomPlacement(7, kRanks, 4, seed)}};
        return Round(rank, plan, shape, RandomRouting(shape, {5, 5, 2}, Spread::kSkewed, seed),
                     seed, style);
      };
      Round frame = round_of(0);
      ASSERT_OK_AND_ASSIGN(const Graph graph,
                           rank.device().Capture(rank.stream(), [&] { return frame.Run(); }));
      ASSERT_OK(rank.comm().HostBarrier());
      for (int seed = 1; seed < 6; ++seed) {
        Round round = round_of(seed);
        ASSERT_OK(round.RunAs(frame, graph));
        round.Check();
      }
      ASSERT_OK(rank.comm().HostBarrier());
    }
  });
}

TEST_P(OptionsTest, ReplicasShareAHotExpertEvenly) {
  Run({2}, [](Rank& rank) {
    const MoeOptions shape{.num_experts = 2,
                           .top_k = 1,
                           .max_tokens = 9,
                           .hidden = 4,
                           .dtype = DType::kFloat32,
                           .combine_dtype = DType::kFloat32,
                           .layout = MoeLayout::kExpert,
                           .local_experts = 2};
    ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), shape));
    Round round(rank, plan, shape, Routing(2, std::vector<int64_t>(9, 1)), 1,
                {.recipe = {.placement = {{0, 1}, {1, 1}}}});
    ASSERT_OK(round.Run());
    round.Check();
    EXPECT_EQ(rank.Read(round.own_arrays().expert_counts, 8),
              (Bytes{rank.rank() == 0 ? uint8_t{0} : uint8_t{6}, 0, 0, 0, 6, 0, 0, 0}));
  });
}

MORI_TEST_ON(OptionsTest, AllPlatforms());

TEST(MoeMemoryTest, ACapSavesItsShareOfASlot) {
  MoeOptions shape{.num_experts = 256,
                   .top_k = 8,
                   .max_tokens = 4096,
                   .hidden = 7168,
                   .dtype = DType::kFloat8E4M3,
                   .scale_bytes = 224,
                   .layout = MoeLayout::kExpert,
                   .max_received = 40'000};
  constexpr int64_t kRowBytes = 7168 + 224 + 2 * 7168;
  EXPECT_LE(MoePlan::SlotBytes(shape, 8).value(), 40'000 * kRowBytes * 101 / 100);
  shape.max_received = 0;
  EXPECT_GE(MoePlan::SlotBytes(shape, 8).value(), kRowBytes * 8 * 4096 * 8);
}

}  // namespace
}  // namespace mori::testing

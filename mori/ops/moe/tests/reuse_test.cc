// A slot's arrays serve one dispatch after another, whatever the caller and earlier calls left
// there.
#include "mori/kernels/worker.h"
#include "mori/ops/moe/tests/round.h"
#include "tests/support/ranks.h"

namespace mori::testing {
namespace {

constexpr MoeOptions kShape{.num_experts = 6,
                            .top_k = 2,
                            .max_tokens = 8,
                            .hidden = 8,
                            .dtype = DType::kFloat32,
                            .combine_dtype = DType::kFloat32,
                            .scale_bytes = 8,
                            .blocks = 2,
                            .split = true};

MoeOptions ByExpert(int64_t expert_capacity) {
  MoeOptions shape = kShape;
  shape.layout = MoeLayout::kExpert;
  shape.expert_capacity = expert_capacity;
  return shape;
}

Routing Few(int ranks, int64_t tokens, uint64_t seed) {
  return RandomRouting(kShape, std::vector<int64_t>(ranks, tokens), Spread::kUniform, seed);
}

void ExpectARoundWorks(Rank& rank, MoePlan& plan, const MoeOptions& shape, uint64_t seed,
                       const RoundStyle& style = {}) {
  Round round(rank, plan, shape, Few(rank.size(), 3, seed), seed, style);
  ASSERT_OK(round.Run());
  round.Check();
}

class ReuseTest : public RanksTest {};
MORI_TEST_ON(ReuseTest, ThreadPlatforms());

TEST_P(ReuseTest, WritesToTheIdsCountsAndOffsetsSpoilNoLaterDispatch) {
  Run({2}, [](Rank& rank) {
    for (MoeOptions shape : {kShape, ByExpert(0), ByExpert(400)}) {
      shape.max_tokens = 300;  // too many ids to clear them all in every call
      ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), shape));
      const Received views = plan.Views();
      const bool by_expert = shape.layout == MoeLayout::kExpert;
      const int64_t cells = plan.capacity() * (by_expert ? 1 : shape.top_k);
      ExpectARoundWorks(rank, plan, shape, 1);
      uint64_t seed = 2;
      for (const Range written : {Range{0, cells}, Range{0, 100}, Range{cells - 100, cells}}) {
        for (const bool split : {false, true}) {
          rank.Write(views.expert_ids + written.begin, Bytes(4 * written.size(), 1));
          rank.Write(views.count, Bytes(4, 1));
          if (by_expert) {
            rank.Write(views.expert_counts, Bytes(12, 1));
            rank.Write(views.expert_offsets, Bytes(16, 1));
          }
          ExpectARoundWorks(rank, plan, shape, seed++, {.split_dispatch = split});
        }
      }
    }
  });
}

TEST_P(ReuseTest, ASmallPlanUndoesAWriteToAnyId) {
  Run({2}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), kShape));
    ExpectARoundWorks(rank, plan, kShape, 1);
    rank.Write(plan.Views().expert_ids + 21, Bytes(4, 0));
    ExpectARoundWorks(rank, plan, kShape, 2);
  });
}

TEST_P(ReuseTest, RowsInTheViewsCombineOnlyWithTheRouteThatBroughtThem) {
  for (const int ranks : {1, 2}) {
    Run({ranks}, [](Rank& rank) {
      ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), kShape));
      const Routing routing = Few(rank.size(), 8, 1);
      Round first(rank, plan, kShape, routing, 1);
      Round second(rank, plan, kShape, routing, 2);
      Round replay(rank, plan, kShape, routing, 3, {.replay_of = &first});
      const auto combine_views = [&](const Round& round) {
        const Rows rows{plan.Views().tokens, plan.capacity(), kShape.hidden, kShape.dtype};
        return rank.Outcome(plan.Combine(rows, round.route(), round.out(), round.call()));
      };
      ASSERT_OK(first.Dispatch());
      ASSERT_OK(second.Dispatch());
      EXPECT_OK(combine_views(second));
      ASSERT_OK(replay.Dispatch());
      EXPECT_OK(combine_views(first));
      rank.Meet();
      EXPECT_TRUE(Refused(combine_views(second), "hold another dispatch than the route's"));
    });
  }
}

TEST_P(ReuseTest, EachDispatchCanHaveASmallerExpertCapacity) {
  Run({2}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), ByExpert(600)));
    uint64_t seed = 1;
    for (const int64_t rows : {600, 12, 400, 398, 600, 13, 599}) {
      const bool split = seed % 2 == 0;
      ExpectARoundWorks(rank, plan, ByExpert(rows), seed++,
                        {.copies_out = true,
                         .ordinary = rows % 2 == 0,
                         .split_dispatch = split,
                         .split_combine = split,
                         .recipe = {.scale_layout = ScaleLayout::kColumnMajor}});
    }
  });
}

TEST_P(ReuseTest, AnExpertCapacityMustFitThePlanTheRanksAndTheRoute) {
  Run({2}, [](Rank& rank) {
    for (const bool replays : {false, true}) {
      MoeOptions shape = ByExpert(32);
      shape.alignment = 4;
      ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), shape));
      Round round(rank, plan, shape, Few(2, 3, 1), 1);
      const Round replay(rank, plan, shape, Few(2, 3, 1), 2, {.replay_of = &round});
      const auto with = [&](DispatchInput input, int64_t rows) {
        input.expert_capacity = rows;
        return rank.Outcome(plan.Dispatch(input, round.route(), round.call()).status());
      };
      EXPECT_TRUE(Refused(with(round.input(), 36), "is 36, but must be from 0 to 32"));
      EXPECT_TRUE(Refused(with(round.input(), 18), "multiple of the alignment, 4"));
      ASSERT_OK(with(round.input(), 16));
      ASSERT_OK(with(replay.input(), 16));
      rank.Meet();
      EXPECT_TRUE(replays ? Refused(with(replay.input(), 20), "route was not filled")
                          : Refused(with(round.input(), 16 + 4 * rank.rank()), "different calls"));
      rank.Meet();
      ASSERT_OK(rank.Reconnect());
    }
  });
}

}  // namespace
}  // namespace mori::testing

// No order of calls and no difference in speed lets one round disturb another.
#include <random>

#include "mori/ops/moe/tests/round.h"
#include "tests/support/ranks.h"

namespace mori::testing {
namespace {

constexpr int kRanks = 4;
constexpr int kBatch = 25;
constexpr int64_t kTokenCounts[] = {0, 1, 7, 20};

constexpr MoeOptions kShape{.num_experts = 10,
                            .top_k = 3,
                            .max_tokens = 20,
                            .hidden = 48,
                            .dtype = DType::kFloat8E4M3,
                            .combine_dtype = DType::kBFloat16,
                            .scale_bytes = 4,
                            .blocks = 2};

// What all ranks draw alike for a round.
struct Draw {
  explicit Draw(std::mt19937& random) : sizes(kRanks), seed(random()) {
    std::vector<int64_t> tokens(kRanks);
    for (int r = 0; r < kRanks; ++r)
      tokens[r] = kTokenCounts[sizes[r] = static_cast<int>(random() % 4)];
    routing =
        RandomRouting(kShape, tokens, random() % 2 == 0 ? Spread::kUniform : Spread::kSkewed, seed);
    late_rank = static_cast<int>(random() % kRanks);
    delay = absl::Microseconds(random() % 300);
  }

  absl::Duration DelayOf(int rank) const {
    return rank == late_rank ? delay : absl::ZeroDuration();
  }

  std::vector<int> sizes;
  uint64_t seed;
  Routing routing;
  int late_rank;
  absl::Duration delay;
};

class OrderingTest : public RanksTest {
 protected:
  static int Batches() { return Slow() ? 2 : 120; }
};

TEST_P(OrderingTest, ThousandsOfRoundsWithALateRankAndNoBarrier) {
  Run({kRanks}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), kShape));
    std::mt19937 random(1);
    for (int batch = 0; batch < Batches() && !HasFailure(); ++batch) {
      std::vector<Round> rounds;
      std::vector<absl::Duration> delays;
      for (int i = 0; i < kBatch; ++i) {
        const Draw draw(random);
        // The rank is late either to its dispatch or to its combine.
        const absl::Duration delay = draw.DelayOf(rank.rank());
        delays.push_back(i % 2 == 0 ? delay : absl::ZeroDuration());
        rounds.emplace_back(rank, plan, kShape, draw.routing, draw.seed,
                            RoundStyle{.copies_out = i % 3 == 0,
                                       .ordinary = i % 5 == 0,
                                       .expert_time = delay - delays.back()});
      }
      for (int i = 0; i < kBatch; ++i) {
        ASSERT_OK(rank.SlowCopy(nullptr, nullptr, 0, delays[i]));
        ASSERT_OK(rounds[i].Run());
      }
      for (Round& round : rounds) round.Check();
      rank.FreeAll();
    }
  });
}

TEST_P(OrderingTest, ThousandsOfGraphReplaysOfSeveralSizes) {
  Run({kRanks}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), kShape));
    RoundStyle style{.copies_out = true, .ordinary = rank.rank() == 1, .fixed_layout = true};
    std::vector<Round> frames;
    std::vector<Graph> graphs;
    for (const int64_t tokens : kTokenCounts) {
      const Routing routing =
          RandomRouting(kShape, std::vector(kRanks, tokens), Spread::kUniform, 0);
      Round& frame = frames.emplace_back(rank, plan, kShape, routing, 0, style);
      ASSERT_OK_AND_ASSIGN(graphs.emplace_back(),
                           rank.device().Capture(rank.stream(), [&] { return frame.Run(); }));
    }
    ASSERT_OK(rank.comm().HostBarrier());
    std::mt19937 random(2);
    for (int batch = 0; batch < Batches() && !HasFailure(); ++batch) {
      std::vector<std::pair<Round, int>> rounds;
      for (int i = 0; i < kBatch; ++i) {
        const Draw draw(random);
        style.expert_time = draw.DelayOf(rank.rank());
        rounds.emplace_back(Round(rank, plan, kShape, draw.routing, draw.seed, style),
                            draw.sizes[rank.rank()]);
      }
      for (auto& [round, size] : rounds) ASSERT_OK(round.RunAs(frames[size], graphs[size]));
      for (auto& [round, size] : rounds) round.Check();
    }
    ASSERT_OK(rank.comm().HostBarrier());
  });
}

TEST_P(OrderingTest, DispatchesInARowThenCombinesInARowWithSlowExperts) {
  Run({kRanks}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), kShape));
    std::mt19937 random(3);
    for (int batch = 0; batch < Batches() / 4 + 1; ++batch) {
      std::vector<Round> rounds;
      for (int i = 0; i < 4; ++i) {
        const Draw draw(random);
        rounds.emplace_back(
            rank, plan, kShape, draw.routing, draw.seed,
            RoundStyle{.ordinary = batch % 2 == 1, .expert_time = 10 * draw.DelayOf(rank.rank())});
      }
      for (Round& round : rounds) ASSERT_OK(round.Dispatch());
      // Combines in reverse order, as a backward pass does, and then one of the rounds again.
      for (const int i : {3, 2, 1, 0, 2}) ASSERT_OK(rounds[i].Combine());
      for (Round& round : rounds) round.Check();
    }
  });
}

// The peers' next dispatch has begun long before this rank reads what the last one brought.
TEST_P(OrderingTest, ViewsStayValidUntilThisRanksNextDispatch) {
  Run({2}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), kShape));
    const Routing routing = RandomRouting(kShape, {20, 20}, Spread::kUniform, 1);
    const Round first(rank, plan, kShape, routing, 1);
    Round second(rank, plan, kShape, routing, 2);
    Bytes expected;
    for (const ReceivedRow& row : Expect(kShape, routing, rank.rank(), 1).received_rows) {
      expected.insert(expected.end(), row.token.begin(), row.token.end());
    }
    char* copy = rank.Allocate(std::ssize(expected));
    ASSERT_OK_AND_ASSIGN(const Received got,
                         plan.Dispatch(first.input(), first.route(), first.call()));
    ASSERT_OK(rank.SlowCopy(copy, got.tokens, std::ssize(expected),
                            absl::Milliseconds(100 * rank.rank())));
    ASSERT_OK(second.Run());
    second.Check();
    EXPECT_EQ(rank.Read(copy, std::ssize(expected)), expected);
  });
}

// Rank 1 has nothing to read, so only the protocol keeps it from refilling its buffer too early.
TEST_P(OrderingTest, TheCombineBufferIsNotRefilledWhileAPeerReadsIt) {
  Run({2}, [](Rank& rank) {
    MoeOptions shape = kShape;
    shape.max_tokens = Slow() ? 64 : 512;
    shape.hidden = 1024;
    shape.blocks = 1;
    ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), shape));
    const Routing routing = {std::vector<int64_t>(shape.max_tokens * shape.top_k, 9), {}};
    Round round(rank, plan, shape, routing, 1);
    const char* other_bytes = rank.Upload(Bytes(2048, 0));
    char* last_row = static_cast<char*>(plan.CombineBuffer()) + (shape.max_tokens - 1) * 2048;
    ASSERT_OK(round.Dispatch());
    for (int i = 0; i < 10; ++i) {
      ASSERT_OK(round.Combine());
      ASSERT_OK(rank.SlowCopy(last_row, other_bytes, 2048));
      round.Check();
    }
  });
}

MORI_TEST_ON(OrderingTest, AllPlatforms());

}  // namespace
}  // namespace mori::testing

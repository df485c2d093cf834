// After a rank is lost, the others shrink their communicator and retry with a new placement.
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <thread>

#include "mori/ops/moe/testing/round.h"
#include "tests/support/ranks.h"

namespace mori::testing {
namespace {

using absl::StatusCode;
using ::testing::ElementsAre;

constexpr MoeOptions kShape{.num_experts = 8,
                            .top_k = 2,
                            .max_tokens = 8,
                            .hidden = 64,
                            .dtype = DType::kBFloat16,
                            .combine_dtype = DType::kBFloat16,
                            .blocks = 2,
                            .layout = MoeLayout::kExpert,
                            .local_experts = 8};

// A round among the ranks that are left, with a placement made for them.
Round NewRound(Rank& rank, MoePlan& plan, uint64_t seed) {
  const Routing routing =
      RandomRouting(kShape, std::vector<int64_t>(rank.size(), 8), Spread::kUniform, seed);
  return {rank,    plan, kShape,
          routing, seed, {.recipe = {.seats = RandomSeats(8, rank.size(), 8, seed)}}};
}

void ExpectRoundsWork(Rank& rank, int rounds) {
  ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), kShape));
  for (int seed = 0; seed < rounds; ++seed) {
    Round round = NewRound(rank, plan, seed);
    ASSERT_OK(round.Run());
    round.Check();
  }
  ASSERT_OK(rank.comm().HostBarrier());
}

absl::Status Outcome(Rank& rank, absl::Status call) {
  call.Update(rank.Finish());
  return call;
}

class ShrinkTest : public RanksTest {};

TEST_P(ShrinkTest, RanksLeaveOneAfterAnotherUntilOneIsLeft) {
  Run({3}, [](Rank& rank) {
    while (rank.size() > 1) {
      ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), kShape));
      Round round = NewRound(rank, plan, 1);
      ASSERT_OK(rank.comm().HostBarrier());
      if (rank.rank() == 0) return rank.Close();
      EXPECT_TRUE(Blames(Outcome(rank, round.Run()), StatusCode::kUnavailable, 0));
      const int before = rank.rank();
      ASSERT_OK_AND_ASSIGN(const std::vector<int> left, rank.comm().Shrink());
      EXPECT_EQ(left[rank.rank()], before);
      EXPECT_EQ(left[0], 1);
      ExpectRoundsWork(rank, 2);
    }
  });
}

TEST_P(ShrinkTest, AfterAnErrorThatLosesNoRankAllGoOn) {
  Run({3}, [](Rank& rank) {
    if (rank.rank() == 1) rank.comm().Abort();
    ASSERT_OK_AND_ASSIGN(const std::vector<int> left, rank.comm().Shrink());
    EXPECT_THAT(left, ElementsAre(0, 1, 2));
    ExpectRoundsWork(rank, 1);
  });
}

// Rank 1 is blamed for the step. Rank 3 is lost only while the others are agreeing.
TEST_P(ShrinkTest, RanksThatDoNotJoinAreLeftOutAndToldSo) {
  Run({4}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), kShape));
    Round round = NewRound(rank, plan, 1);
    rank.Meet();
    ASSERT_OK(rank.comm().SetTimeout(absl::Milliseconds(1500)));
    const int old_rank = rank.rank();
    if (old_rank != 1) {
      EXPECT_TRUE(Blames(Outcome(rank, round.Run()), StatusCode::kDeadlineExceeded, 1));
    }
    if (old_rank % 2 == 1) {
      rank.Meet();
      EXPECT_TRUE(Blames(rank.comm().Shrink(), StatusCode::kUnavailable, old_rank));
      return;
    }
    const absl::StatusOr<std::vector<int>> left = rank.comm().Shrink();
    rank.Meet();
    ASSERT_OK(left);
    EXPECT_THAT(*left, ElementsAre(0, 2));
    ASSERT_OK(rank.comm().SetTimeout(absl::Seconds(40)));
    ExpectRoundsWork(rank, 1);
  });
}

MORI_TEST_ON(ShrinkTest, AllPlatforms());

class LostProcessTest : public RanksTest {};

TEST_P(LostProcessTest, TheSurvivorsOfAKilledRankGoOn) {
  for (const int victim : {0, 2}) {
    Run({.ranks = 4, .killed = victim}, [victim](Rank& rank) {
      ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), kShape));
      Round round = NewRound(rank, plan, 1);
      rank.Meet();
      if (rank.rank() == victim) {
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
        raise(SIGKILL);
      }
      EXPECT_TRUE(Blames(Outcome(rank, round.Run()), StatusCode::kUnavailable, victim));
      ASSERT_OK_AND_ASSIGN(const std::vector<int> left, rank.comm().Shrink());
      EXPECT_EQ(left, victim == 0 ? std::vector({1, 2, 3}) : std::vector({0, 1, 3}));
      ExpectRoundsWork(rank, 3);
    });
  }
}

TEST_P(LostProcessTest, AStoppedRankThatWakesCannotReachTheSurvivors) {
  Run({3}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(const std::vector<std::string> processes,
                         rank.bootstrap().AllGather(absl::StrCat(getpid()), absl::Seconds(40)));
    ASSERT_OK_AND_ASSIGN(const SymmetricMemory old_memory, rank.comm().Allocate(4096));
    ASSERT_OK_AND_ASSIGN(MoePlan old_plan, MoePlan::Create(rank.comm(), kShape));
    Round step = NewRound(rank, old_plan, 1);
    rank.Meet();
    ASSERT_OK(rank.comm().SetTimeout(absl::Seconds(1)));
    if (rank.rank() == 1) {
      raise(SIGSTOP);
      // It goes on as if nothing had happened, and writes all over what it has mapped.
      Outcome(rank, step.Run()).IgnoreError();
      for (const int peer : {0, 2}) rank.Write(old_memory.PeerPointer(peer), Bytes(4096, 0xee));
      EXPECT_TRUE(Blames(rank.comm().Shrink(), StatusCode::kUnavailable, 1));
      return rank.Meet();
    }
    EXPECT_TRUE(Blames(Outcome(rank, step.Run()), StatusCode::kDeadlineExceeded, 1));
    const int old_rank = rank.rank();
    ASSERT_OK_AND_ASSIGN(const std::vector<int> left, rank.comm().Shrink());
    EXPECT_THAT(left, ElementsAre(0, 2));
    ASSERT_OK(rank.comm().SetTimeout(absl::Seconds(40)));
    ASSERT_OK_AND_ASSIGN(const SymmetricMemory new_memory, rank.comm().Allocate(4096));
    if (old_rank == 0) kill(std::stoi(processes[1]), SIGCONT);
    ExpectRoundsWork(rank, Slow() ? 5 : 100);
    rank.Meet();
    EXPECT_EQ(rank.Read(old_memory.PeerPointer(old_rank), 4096), Bytes(4096, 0xee));
    EXPECT_EQ(rank.Read(new_memory.PeerPointer(rank.rank()), 4096), Bytes(4096, 0));
    ExpectRoundsWork(rank, 1);
  });
}

MORI_TEST_ON(LostProcessTest, ProcessPlatforms());

}  // namespace
}  // namespace mori::testing

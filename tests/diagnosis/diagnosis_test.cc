// What errors, counters and traces tell of a job.
#include <fstream>
#include <sstream>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "mori/base/deadline.h"
#include "mori/ops/collectives/collectives.h"
#include "mori/ops/moe/tests/round.h"
#include "mori/shmem/shmem.h"
#include "tests/support/ranks.h"

namespace mori::testing {
namespace {

using ::testing::HasSubstr;

constexpr auto kLate = absl::StatusCode::kDeadlineExceeded;
constexpr DType kF32 = DType::kFloat32;
// Each rank has one expert, and a row has 132 bytes with its scale.
constexpr MoeOptions kShape{.num_experts = 4,
                            .top_k = 1,
                            .max_tokens = 8,
                            .hidden = 32,
                            .dtype = kF32,
                            .combine_dtype = kF32,
                            .scale_bytes = 4,
                            .blocks = 2,
                            .split = true};
// Every rank sends r tokens to rank r.
const Routing kRouting(4, {1, 2, 2, 3, 3, 3});

class DiagnosisTest : public RanksTest {
 protected:
  // Ranks 1 and 3 of four stay out of `call`, which the others time out in.
  void ExpectTimeout(const std::string& text,
                     const std::function<std::function<absl::Status()>(Rank&)>& prepare) {
    Run({4}, [&](Rank& rank) {
      const std::function<absl::Status()> call = prepare(rank);
      ASSERT_OK(rank.Finish());
      ASSERT_OK(rank.comm().SetTimeout(absl::Milliseconds(600)));
      rank.Meet();
      if (rank.rank() % 2 == 0) {
        EXPECT_TRUE(Fails(rank.Outcome(call()), kLate, text));
      }
      rank.Meet();
      // Until the error has reached them, the late ranks could still complete a host barrier.
      for (const Deadline deadline(absl::Seconds(30)); rank.comm().Check().ok();) {
        ASSERT_FALSE(deadline.passed());
        absl::SleepFor(absl::Milliseconds(1));
      }
      EXPECT_TRUE(Fails(rank.comm().HostBarrier(), kLate, text));
    });
  }
};
MORI_TEST_ON(DiagnosisTest, ThreadPlatforms());

template <class T>
std::shared_ptr<T> Keep(absl::StatusOr<T> made) {
  return std::make_shared<T>(std::move(made).value());
}

TEST_P(DiagnosisTest, ATimeoutNamesTheCollectiveAndAllRanksThatHaveNotBegun) {
  for (const auto algorithm : {AllReduceAlgorithm::kOneShot, AllReduceAlgorithm::kTwoShot}) {
    ExpectTimeout("was in all_reduce (24 float32, max, " + AlgorithmName(algorithm) +
                      "), and ranks 1 and 3 had not begun it",
                  [&](Rank& rank) {
                    return [&rank, algorithm, all = Keep(Collectives::Create(rank.comm())),
                            data = rank.Upload(Bytes(96))] {
                      return all->AllReduce(data, data, 24, kF32, ReduceOp::kMax, rank.stream(),
                                            algorithm);
                    };
                  });
  }
}

TEST_P(DiagnosisTest, ATimeoutNamesADispatch) {
  ExpectTimeout("was in dispatch (6 tokens of float32, slot 0), and ranks 1 and 3 had not begun it",
                [](Rank& rank) {
                  const auto plan = Keep(MoePlan::Create(rank.comm(), kShape));
                  return [plan, round = std::make_shared<Round>(rank, *plan, kShape, kRouting, 1)] {
                    return round->Dispatch();
                  };
                });
}

TEST_P(DiagnosisTest, ATimeoutSaysWhoHasSentAndNotReceived) {
  ExpectTimeout(
      "was in dispatch_send (6 tokens of float32, slot 0), and ranks 1 and 3 had not received",
      [](Rank& rank) {
        const auto plan = Keep(MoePlan::Create(rank.comm(), kShape));
        const auto round = std::make_shared<Round>(rank, *plan, kShape, kRouting, 1);
        EXPECT_OK(round->DispatchSend());
        if (rank.rank() % 2 == 0) {
          EXPECT_OK(round->DispatchReceive());
        }
        return [plan, round] { return round->DispatchSend(); };
      });
}

TEST_P(DiagnosisTest, ATimeoutNamesABarrierOfKernelsOrOfHosts) {
  ExpectTimeout("was in a SHMEM call, and ranks 1 and 3 had not entered the barrier",
                [](Rank& rank) {
                  return [shmem = Keep(Shmem::Create(rank.comm()))] { return shmem->Barrier(); };
                });
  ExpectTimeout("was in a host barrier, and ranks 1 and 3 had not begun that",
                [](Rank& rank) { return [&rank] { return rank.comm().HostBarrier(); }; });
}

// In a ring, a rank gets one round further for each rank that lies between it and the absent one.
TEST_P(DiagnosisTest, ATimeoutFollowsTheChainToARankThatHasNotBegun) {
  Run({4}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(Collectives all, Collectives::Create(rank.comm()));
    char* const data = rank.Upload(Bytes(4096));
    if (rank.rank() == 0) {
      ASSERT_OK(rank.comm().SetTimeout(absl::Seconds(1)));
    }
    rank.Meet();
    if (rank.rank() != 2) {
      const absl::Status status = rank.Outcome(all.AllReduce(
          data, data, 1024, kF32, ReduceOp::kSum, rank.stream(), AllReduceAlgorithm::kRing));
      EXPECT_TRUE(Blames(status, kLate, 2));
      EXPECT_TRUE(Fails(status, kLate,
                        "Rank 0 was in all_reduce (1024 float32, sum, ring), and ranks 1 and 3 had "
                        "done 1 of its rounds"));
      EXPECT_TRUE(Fails(status, kLate, " was waiting for rank 2"));
    }
    rank.Meet();
  });
}

TEST_P(DiagnosisTest, DifferentCollectivesAreBothNamed) {
  for (const bool same_kind : {false, true}) {
    Run({2}, [&](Rank& rank) {
      ASSERT_OK_AND_ASSIGN(Collectives all, Collectives::Create(rank.comm()));
      char* const data = rank.Upload(Bytes(64));
      const absl::Status status =
          rank.Outcome(rank.rank() == 0 || same_kind
                           ? all.Broadcast(data, 8 + rank.rank(), kF32, 1, rank.stream())
                           : all.Barrier(rank.stream()));
      EXPECT_TRUE(Refused(status, "rank 0 called broadcast (8 float32, root 1)"));
      EXPECT_TRUE(Refused(status, same_kind ? "rank 1 called broadcast (9 float32, root 1)"
                                            : "rank 1 called barrier"));
      rank.Meet();
    });
  }
}

TEST_P(DiagnosisTest, CountersFollowEveryKindOfCallAndAGraphsReplays) {
  Run({4}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), kShape));
    ASSERT_OK_AND_ASSIGN(Collectives all, Collectives::Create(rank.comm()));
    ASSERT_OK_AND_ASSIGN(Shmem shmem, Shmem::Create(rank.comm()));
    ASSERT_OK_AND_ASSIGN(const SymmetricMemory memory, rank.comm().Allocate(64));
    Round whole(rank, plan, kShape, kRouting, 1);
    Round split(rank, plan, kShape, kRouting, 2, {.split_dispatch = true, .split_combine = true});
    char* const data = rank.Upload(Bytes(800));
    ASSERT_OK_AND_ASSIGN(const Graph graph,
                         rank.device().Capture(rank.stream(), [&] { return whole.Run(); }));
    rank.Meet();
    for (int replay = 0; replay < 2; ++replay) ASSERT_OK(graph(rank.stream()));
    ASSERT_OK(split.Run());
    ASSERT_OK(all.AllReduce(data, data, 100, kF32, ReduceOp::kSum, rank.stream()));
    ASSERT_OK(all.AllToAll(data, data + 400, 5, kF32, rank.stream()));
    ASSERT_OK(shmem.PutMem(memory.At() + int64_t{8} * rank.rank(), data, 7, 1, rank.stream()));
    ASSERT_OK(rank.Finish());
    rank.Meet();
    rank.comm().Abort();
    for (int peer = 0; peer < 4; ++peer) {
      ASSERT_OK_AND_ASSIGN(const PeerCounters counters, rank.comm().Counters(peer));
      EXPECT_EQ(counters.operations, 3 * 2 + 2 + (peer == 1 ? 1 : 0));
      EXPECT_EQ(counters.bytes, 3 * peer * (132 + 128) + 400 + 20 + (peer == 1 ? 7 : 0));
      EXPECT_EQ(counters.network_bytes + counters.retries, 0);
    }
    EXPECT_TRUE(Refused(rank.comm().Counters(4), "peer is 4"));
  });
}

// The simulator's lanes wait one at a time, so the lane that is timed may not have to wait. This
// suite leaves the simulator out.
class WaitingTest : public RanksTest {};
MORI_TEST_ON(WaitingTest, RealPlatforms());

TEST_P(WaitingTest, TimeGoesToTheLateRankOnce) {
  Run({4}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), kShape));
    ASSERT_OK_AND_ASSIGN(Collectives all, Collectives::Create(rank.comm()));
    Round round(rank, plan, kShape, kRouting, 1);
    for (const int late : {1, 2}) {
      rank.Meet();
      ASSERT_OK_AND_ASSIGN(const PeerCounters before, rank.comm().Counters(late));
      const absl::Time start = absl::Now();
      rank.Meet();
      if (rank.rank() == late) absl::SleepFor(absl::Milliseconds(500));
      ASSERT_OK(rank.Outcome(late == 1 ? round.Dispatch() : all.Barrier(rank.stream())));
      const absl::Duration whole = absl::Now() - start;
      ASSERT_OK_AND_ASSIGN(const PeerCounters after, rank.comm().Counters(late));
      const absl::Duration waited = absl::Nanoseconds(after.wait_ns - before.wait_ns);
      if (rank.rank() != late) {
        EXPECT_GT(waited, absl::Milliseconds(100));
      }
      EXPECT_LT(waited, whole * 1.01);
      // Rank 0 was on time, and so is not charged for the same wait.
      EXPECT_LT(rank.comm().Counters(0).value().wait_ns, 400'000'000);
    }
  });
}

int Occurrences(const std::string& text, const std::string& part) {
  int count = 0;
  for (size_t at = 0; (at = text.find(part, at)) != std::string::npos; ++at) ++count;
  return count;
}

// NOLINTBEGIN(concurrency-mt-unsafe): no rank is running then.
TEST_P(DiagnosisTest, ATraceHasATrackForEachRankAndThePhasesOfEachCall) {
  const std::string path = absl::StrCat(::testing::TempDir(), "trace-", getpid(), ".json");
  setenv("MORI_TRACE", path.c_str(), 1);
  const absl::Cleanup clean = [&] {
    unsetenv("MORI_TRACE");
    unlink(path.c_str());
  };
  Run({4}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), kShape));
    ASSERT_OK_AND_ASSIGN(Collectives all, Collectives::Create(rank.comm()));
    Round round(rank, plan, kShape, kRouting, 1);
    char* const data = rank.Upload(Bytes(4096));
    rank.Meet();
    for (int i = 0; i < 3; ++i) ASSERT_OK(round.Run());
    ASSERT_OK(all.AllReduce(data, data, 1024, kF32, ReduceOp::kSum, rank.stream(),
                            AllReduceAlgorithm::kRing));
    round.Check();
  });
  std::stringstream file;
  file << std::ifstream(path).rdbuf();
  const std::string trace = file.str();
  for (int rank = 0; rank < 4; ++rank)
    EXPECT_THAT(trace, HasSubstr(absl::StrCat("\"rank ", rank, " of 4 (")));
  EXPECT_EQ(Occurrences(trace, R"("name":"dispatch")"), 4 * 3);
  EXPECT_EQ(Occurrences(trace, R"("name":"combine")"), 4 * 3);
  EXPECT_EQ(Occurrences(trace, R"("name":"wait for ranks to begin")"), 4 * 6);
  EXPECT_EQ(Occurrences(trace, R"("name":"wait for ranks to finish")"), 4 * 6);
  EXPECT_EQ(Occurrences(trace, "1024 float32, sum, ring"), 4);
  EXPECT_EQ(Occurrences(trace, R"("name":"exchange signals")"), 4 * 6);
  EXPECT_TRUE(trace.ends_with("}\n]\n"));
}
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace
}  // namespace mori::testing

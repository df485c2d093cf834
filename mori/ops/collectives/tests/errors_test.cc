// Bad arguments are refused, and ranks that disagree or go missing fail the communicator.
#include "mori/channel/opaque_dtype.h"
#include "mori/ops/collectives/tests/trial.h"
#include "tests/support/ranks.h"

namespace mori::testing {
namespace {

using enum AllReduceAlgorithm;
constexpr DType kF32 = DType::kFloat32;
constexpr ReduceOp kSum = ReduceOp::kSum;

class ErrorsTest : public RanksTest {};
MORI_TEST_ON(ErrorsTest, ThreadPlatforms());

TEST(AlgorithmNames, AreReadAsPeopleTypeThem) {
  for (const AllReduceAlgorithm algorithm : kAlgorithms)
    EXPECT_EQ(ParseAlgorithm(AlgorithmName(algorithm)).value_or(kAuto), algorithm);
  EXPECT_EQ(ParseAlgorithm(" Two_Shot ").value_or(kAuto), kTwoShot);
  EXPECT_TRUE(
      Refused(ParseAlgorithm("tree"), "auto, one-shot, two-shot, ring, recursive-doubling"));
}

TEST_P(ErrorsTest, BadOptionsAreRefusedOnEveryRank) {
  Run({2}, [](Rank& rank) {
    Communicator& comm = rank.comm();
    EXPECT_TRUE(Refused(Collectives::Create(comm, {.blocks = -rank.rank()}), "blocks"));
    EXPECT_TRUE(Refused(Collectives::Create(comm, {.workspace_bytes = 100}), "need at least"));
    EXPECT_TRUE(Refused(Collectives::Create(comm, {.workspace_bytes = (1 << 20) + rank.rank()}),
                        "workspace_bytes"));
    ASSERT_OK_AND_ASSIGN(Collectives collectives,
                         Collectives::Create(comm, {.blocks = 2 + rank.rank()}));
    EXPECT_EQ(collectives.options().blocks, 2);
    EXPECT_EQ(collectives.AlgorithmFor(8), kOneShot);
    EXPECT_EQ(collectives.AlgorithmFor(64 << 20), kTwoShot);
  });
}

TEST_P(ErrorsTest, AnySizeHasAnAlgorithm) {
  Run({3}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(const Collectives collectives, Collectives::Create(rank.comm()));
    for (const int64_t bytes : {int64_t{1} << 62, int64_t{INT64_MAX}})
      EXPECT_EQ(collectives.AlgorithmFor(bytes), kTwoShot) << bytes;
    EXPECT_EQ(collectives.AlgorithmFor(INT64_MIN), kOneShot);
  });
}

TEST_P(ErrorsTest, ARefusedCallChangesNothing) {
  Run({2}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(Collectives c, Collectives::Create(rank.comm()));
    char* const a = rank.Allocate(256);
    char* const b = rank.Allocate(256);
    EXPECT_TRUE(Refused(c.AllReduce(a, b, -1, kF32, kSum), "count"));
    EXPECT_TRUE(Refused(c.AllReduce(a, b, INT64_MAX / 2, kF32, kSum), "count"));
    EXPECT_TRUE(Refused(c.AllReduce(a, b, 1, DType{}, kSum), "no element type"));
    EXPECT_TRUE(Refused(c.AllReduce(a, b, 1, DType::kUInt8, kSum), "dtype is uint8"));
    EXPECT_TRUE(Refused(c.AllReduce(a, b, 1, kF32, ReduceOp{}), "op is 0"));
    EXPECT_TRUE(Refused(c.AllReduce(a, b, 1, kF32, kSum, nullptr, AllReduceAlgorithm{9}), "is 9"));
    EXPECT_TRUE(Refused(c.AllReduce(nullptr, b, 1, kF32, kSum), "input is null"));
    EXPECT_TRUE(Refused(c.AllReduce(a, nullptr, 1, kF32, kSum), "output is null"));
    EXPECT_TRUE(Refused(c.AllReduce(a, a + 7, 2, kF32, kSum), "overlap"));
    EXPECT_TRUE(Refused(c.AllReduce(a + 7, a, 2, kF32, kSum), "overlap"));
    char* const others = a + int64_t{8} * (1 - rank.rank());
    EXPECT_TRUE(Refused(c.ReduceScatter(a, others, 2, kF32, kSum), "this rank's portion"));
    EXPECT_TRUE(Refused(c.AllGather(others, a, 2, kF32), "this rank's portion"));
    EXPECT_TRUE(Refused(c.Broadcast(a, 1, kF32, 2), "root"));
    EXPECT_TRUE(Refused(c.Broadcast(nullptr, 1, kF32, 0), "data is null"));
    EXPECT_TRUE(Refused(c.AllToAll(a, a, 1, kF32), "in place"));

    const int64_t one[] = {1};
    const int64_t ones[] = {1, 1};
    const int64_t twos[] = {2, 2};
    const int64_t negative[] = {1, -1};
    EXPECT_TRUE(Refused(c.AllToAllV(a, {one}, b, {ones}, kF32), "sent.counts has 1 entries"));
    EXPECT_TRUE(Refused(c.AllToAllV(a, {ones}, b, {ones, one}, kF32), "received.offsets has 1"));
    EXPECT_TRUE(Refused(c.AllToAllV(a, {negative}, b, {ones}, kF32), "sent.counts[1]"));
    EXPECT_TRUE(Refused(c.AllToAllV(a, {ones, negative}, b, {ones}, kF32), "sent.offsets[1]"));
    EXPECT_TRUE(Refused(c.AllToAllV(a, {ones}, b, {twos}, kF32), "1 elements to itself"));
    EXPECT_TRUE(Refused(c.AllToAllV(a, {ones}, nullptr, {ones}, kF32), "output is null"));
    EXPECT_TRUE(Refused(c.AllToAllV(a, {ones}, b, {ones, twos}, kF32),
                        "received from rank 0 overlaps that received from rank 1"));
    EXPECT_TRUE(Refused(c.AllToAllV(a, {ones}, a + 4, {ones}, kF32),
                        "sent to rank 1 overlaps that received from rank 0"));
    // The same elements may go to several ranks.
    EXPECT_OK(c.AllToAllV(a, {ones, twos}, b, {ones}, kF32, rank.stream()));
    RunCase(c, TrialMemory(rank, 64), {.count = 32});
  });
}

TEST_P(ErrorsTest, RanksThatMakeDifferentCallsAllFindOut) {
  const std::vector<std::pair<Case, Case>> pairs = {
      {{.count = 8}, {.count = 9}},
      {{.count = 8}, {.count = 20'000, .algorithm = kTwoShot}},
      {{.count = 8}, {.count = 8, .dtype = DType::kFloat16}},
      {{.count = 8}, {.count = 8, .op = ReduceOp::kMax}},
      {{.count = 8, .algorithm = kRing}, {.count = 8, .algorithm = kRecursiveDoubling}},
      {{.count = 8, .algorithm = kRecursiveDoubling}, {.count = 8, .algorithm = kTwoShot}},
      {{.call = Call::kBroadcast, .count = 8}, {.call = Call::kBroadcast, .count = 8, .seed = 2}},
      {{.call = Call::kAllToAll, .count = 8}, {.call = Call::kAllGather, .count = 8}}};
  Run({4}, [&](Rank& rank) {
    for (const auto& [usual, odd] : pairs) {
      ASSERT_OK(rank.Reconnect());
      ASSERT_OK_AND_ASSIGN(Collectives collectives, Collectives::Create(rank.comm()));
      const TrialMemory stage(rank, 40'000);
      const Trial trial(stage, rank.rank() == 2 ? odd : usual);
      rank.Meet();
      EXPECT_TRUE(Refused(rank.Outcome(trial.Start(collectives)), "different collective calls"))
          << odd.Describe();
      EXPECT_TRUE(Refused(collectives.Barrier(rank.stream()), "different collective calls"));
      rank.Meet();
    }
  });
}

TEST_P(ErrorsTest, DTypesOfOneSizeAreToldApartOnEveryRank) {
  using enum DType;
  struct Pair {
    DType usual, odd;
    const char* odd_name;
  };
  const Pair pairs[] = {{kFloat16, kBFloat16, "bfloat16"},
                        {kF32, kInt32, "int32"},
                        {kFloat8E4M3, kFloat8E5M2, "float8_e5m2"},
                        {OpaqueDType("int16"), OpaqueDType("uint16"), "bytes of uint16"}};
  Run({4}, [&](Rank& rank) {
    char* const in = rank.Upload(Bytes(128));
    char* const out = rank.Allocate(128);
    const int64_t counts[] = {8, 8, 8, 8};
    for (const Call call :
         {Call::kAllGather, Call::kBroadcast, Call::kAllToAll, Call::kAllToAllV}) {
      for (const Pair& pair : pairs) {
        ASSERT_OK(rank.Reconnect());
        ASSERT_OK_AND_ASSIGN(Collectives c, Collectives::Create(rank.comm()));
        const auto start = [&](DType dtype) {
          if (call == Call::kAllGather) return c.AllGather(in, out, 8, dtype, rank.stream());
          if (call == Call::kBroadcast) return c.Broadcast(in, 8, dtype, 0, rank.stream());
          if (call == Call::kAllToAll) return c.AllToAll(in, out, 8, dtype, rank.stream());
          return c.AllToAllV(in, {counts}, out, {counts}, dtype, rank.stream());
        };
        ASSERT_OK(rank.Outcome(start(pair.odd)));
        rank.Meet();
        EXPECT_TRUE(
            Refused(rank.Outcome(start(rank.rank() == 3 ? pair.odd : pair.usual)), pair.odd_name))
            << static_cast<int>(call);
        rank.Meet();
      }
    }
  });
}

TEST(OpaqueDTypes, DifferByName) {
  EXPECT_EQ(OpaqueDType("datetime64[s]"), OpaqueDType("datetime64[s]"));
  EXPECT_NE(OpaqueDType("datetime64[s]"), OpaqueDType("datetime64[ms]"));
  EXPECT_TRUE(IsOpaque(OpaqueDType("")));
  EXPECT_EQ(MovedDTypeName(OpaqueDType("bool")), "bytes of bool");
}

TEST_P(ErrorsTest, CountsThatDoNotMatchAreNamed) {
  Run({2}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(Collectives collectives, Collectives::Create(rank.comm()));
    const int64_t sent[2][2] = {{1, 3}, {1, 1}};
    const int64_t received[] = {1, 1};
    char* const input = rank.Upload(Bytes(16, 1));
    char* const output = rank.Upload(Bytes(16));
    rank.Meet();
    EXPECT_TRUE(Refused(rank.Outcome(collectives.AllToAllV(input, {sent[rank.rank()]}, output,
                                                           {received}, kF32, rank.stream())),
                        "ranks 0 and 1 disagree about an all-to-all's counts"));
    EXPECT_EQ(rank.Read(output + 8, 8), Bytes(8));
    rank.Meet();
  });
}

TEST_P(ErrorsTest, ARankThatNeverCallsIsBlamedAtTheDeadline) {
  Run({4}, [](Rank& rank) {
    for (const AllReduceAlgorithm algorithm : kAlgorithms) {
      ASSERT_OK(rank.Reconnect());
      ASSERT_OK_AND_ASSIGN(Collectives collectives, Collectives::Create(rank.comm()));
      const TrialMemory stage(rank, 200);
      const Trial trial(stage, {.count = 100, .algorithm = algorithm});
      ASSERT_OK(rank.comm().SetTimeout(absl::Milliseconds(Slow() ? 700 : 400)));
      rank.Meet();
      if (rank.rank() != 1) {
        EXPECT_TRUE(
            Blames(rank.Outcome(trial.Start(collectives)), absl::StatusCode::kDeadlineExceeded, 1))
            << AlgorithmName(algorithm);
      }
      rank.Meet();
    }
  });
}

}  // namespace
}  // namespace mori::testing

// Every collective gives the reference's bytes.
#include "mori/ops/collectives/collectives.h"

#include "mori/kernels/cpu_float_mode.h"
#include "mori/ops/collectives/tests/trial.h"
#include "tests/support/ranks.h"

namespace mori::testing {
namespace {

class CollectivesTest : public RanksTest {
 protected:
  void RunRandomCases(int ranks, const CollectivesOptions& options, int64_t bytes, int cases) {
    Run({ranks}, [&](Rank& rank) {
      ASSERT_OK_AND_ASSIGN(Collectives collectives, Collectives::Create(rank.comm(), options));
      EXPECT_LE(collectives.options().workspace_bytes, options.workspace_bytes);
      const TrialMemory stage(rank, bytes);
      for (int i = 0; i < cases && rank.Finish().ok(); ++i)
        RunCase(collectives, stage, Case::Random(ranks * 1000 + i, bytes));
    });
  }
};
MORI_TEST_ON(CollectivesTest, AllPlatforms());

TEST_P(CollectivesTest, EveryTypeOperationAndAlgorithm) {
  Run({3}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(Collectives collectives, Collectives::Create(rank.comm()));
    const TrialMemory stage(rank, 1024);
    uint32_t seed = 0;
    for (const DType dtype : kReducibleTypes) {
      for (const ReduceOp op : kReduceOps) {
        for (const AllReduceAlgorithm algorithm : kAlgorithms) {
          RunCase(collectives, stage,
                  {.count = 1000 / SizeOf(dtype) - 1,
                   .dtype = dtype,
                   .op = op,
                   .algorithm = algorithm,
                   .seed = ++seed});
        }
      }
    }
  });
}

TEST_P(CollectivesTest, RandomCalls) {
  for (const int ranks : {1, 2, 4})
    RunRandomCases(ranks, {}, Slow() ? 8000 : 40'000, Slow() ? 30 : 150);
}

// Slots of a few hundred bytes make every message long, and small ones go in place.
TEST_P(CollectivesTest, RandomCallsThroughATinyWorkspace) {
  for (const int ranks : {2, 3, 6}) {
    RunRandomCases(ranks, {.blocks = 2, .workspace_bytes = int64_t{3500} * ranks}, 5000,
                   Slow() ? 200 / ranks / ranks + 10 : 250);
  }
}

TEST_P(CollectivesTest, LargeMessagesOnSeveralBlocks) {
  const int64_t bytes = Simulated() ? 24'000 : Slow() && !OnGpu() ? 560'000 : 1'700'000;
  Run({Slow() ? 2 : 3}, [&](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(Collectives collectives,
                         Collectives::Create(rank.comm(), {.blocks = OnGpu() ? 0 : 3}));
    const TrialMemory stage(rank, bytes);
    for (const Place place : {Place::kOrdinary, Place::kSymmetric}) {
      Case c{.count = bytes / 8 - 3, .dtype = DType::kInt64, .input = place, .output = place};
      for (const Call call : kCalls) {
        c.call = call;
        for (const AllReduceAlgorithm algorithm : kAlgorithms) {
          c.algorithm = algorithm;
          ++c.seed;
          RunCase(collectives, stage, c);
          if (call != Call::kAllReduce) break;
        }
      }
    }
  });
}

// GPUs have a fast-path kernel for this sum. A rank whose buffers differ runs the general kernel,
// and must be able to join them.
TEST_P(CollectivesTest, TheUsualSumOnSymmetricMemory) {
  for (const int ranks : {2, 4, 8}) {
    Run({ranks, /*arena_bytes=*/16 << 20}, [&](Rank& rank) {
      ASSERT_OK_AND_ASSIGN(Collectives collectives,
                           Collectives::Create(rank.comm(), {.blocks = 3}));
      const int64_t most = Slow() ? 4816 * ranks : 300'016;
      const TrialMemory stage(rank, most);
      Case c{.algorithm = AllReduceAlgorithm::kTwoShot};
      for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
        for (const auto& [bytes, input, output] :
             {std::tuple(most, Place::kSymmetric, Place::kSymmetric),
              std::tuple(int64_t{144}, Place::kSymmetric, Place::kSymmetric),
              std::tuple(int64_t{1600}, Place::kMixed, Place::kSymmetric),
              std::tuple(int64_t{1600}, Place::kSymmetric, Place::kShifted)}) {
          c.dtype = dtype;
          c.count = bytes / SizeOf(dtype);
          c.input = input;
          c.output = output;
          c.in_place = ++c.seed % 3 == 0;
          RunCase(collectives, stage, c);
        }
      }
    });
  }
}

// A sum of arbitrary floats depends on its order, which each algorithm keeps, whatever the memory.
TEST_P(CollectivesTest, EveryRankGetsTheSameBitsOnEveryRun) {
  Run({5}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(Collectives collectives, Collectives::Create(rank.comm()));
    constexpr int64_t kBytes = 1400;
    const TrialMemory stage(rank, kBytes);
    char* const gathered = rank.Allocate(kBytes * rank.size());
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat64}) {
      for (const AllReduceAlgorithm algorithm : kAlgorithms) {
        Bytes first;
        for (const Place place : {Place::kSymmetric, Place::kOrdinary}) {
          char* const data = stage.Buffer(0, place, place == Place::kOrdinary ? 4 : 0);
          rank.Write(data, RandomBits(rank.rank(), kBytes));
          ASSERT_OK(collectives.AllReduce(data, data, kBytes / SizeOf(dtype), dtype, ReduceOp::kSum,
                                          rank.stream(), algorithm));
          ASSERT_OK(collectives.AllGather(data, gathered, kBytes, DType::kUInt8, rank.stream()));
          if (first.empty()) first = rank.Read(data, kBytes);
          for (int peer = 0; peer < rank.size(); ++peer)
            EXPECT_EQ(rank.Read(gathered + peer * kBytes, kBytes), first)
                << AlgorithmName(algorithm);
        }
      }
    }
  });
}

TEST_P(CollectivesTest, AllToAllVPacksPortionsThatHaveNoOffsets) {
  Run({2}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(Collectives collectives, Collectives::Create(rank.comm()));
    const bool first = rank.rank() == 0;
    const char* input = rank.Upload(first ? Bytes{1, 2, 3} : Bytes{4, 5, 6});
    char* output = rank.Upload({0, 0, 0, 0});
    const int64_t sent[2][2] = {{1, 2}, {3, 0}};
    const int64_t received[2][2] = {{1, 3}, {2, 0}};
    ASSERT_OK(collectives.AllToAllV(input, {sent[rank.rank()]}, output, {received[rank.rank()]},
                                    DType::kUInt8, rank.stream()));
    EXPECT_EQ(rank.Read(output, 4), (first ? Bytes{1, 4, 5, 6} : Bytes{2, 3, 0, 0}));
  });
}

TEST_P(CollectivesTest, NothingNeedsNoBuffer) {
  Run({3}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(Collectives collectives, Collectives::Create(rank.comm()));
    const StreamHandle stream = rank.stream();
    constexpr DType kType = DType::kFloat32;
    for (const AllReduceAlgorithm algorithm : kAlgorithms)
      EXPECT_OK(
          collectives.AllReduce(nullptr, nullptr, 0, kType, ReduceOp::kAvg, stream, algorithm));
    EXPECT_OK(collectives.ReduceScatter(nullptr, nullptr, 0, kType, ReduceOp::kSum, stream));
    EXPECT_OK(collectives.AllGather(nullptr, nullptr, 0, kType, stream));
    EXPECT_OK(collectives.Broadcast(nullptr, 0, kType, 2, stream));
    EXPECT_OK(collectives.AllToAll(nullptr, nullptr, 0, kType, stream));
    const int64_t none[3] = {};
    EXPECT_OK(collectives.AllToAllV(nullptr, {none}, nullptr, {none}, kType, stream));
    EXPECT_OK(rank.Finish());
  });
}

class CpuTest : public RanksTest {};
MORI_TEST_ON(CpuTest, (std::vector<Platform>{{"cpu"}}));

TEST_P(CpuTest, ARankThatFlushesSubnormalsGetsTheSameBits) {
  Run({2}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(Collectives collectives, Collectives::Create(rank.comm()));
#if defined(__x86_64__)
    constexpr uint64_t kFlushToZero = 1 << 15;
#else
    constexpr uint64_t kFlushToZero = 1 << 24;
#endif
    const uint64_t mode = rank.rank() == 0 ? kFlushToZero : 0;
    FloatControl::Write(FloatControl::kDefault | mode);
    uint32_t bits = 3;
    ASSERT_OK(collectives.AllReduce(&bits, &bits, 1, DType::kFloat32, ReduceOp::kSum));
    EXPECT_EQ(bits, 6);
    EXPECT_EQ(FloatControl::Read() & kFlushToZero, mode);
  });
}

// Has more ranks than one batch of LL packets, and on the CPU, than one launch of an all-to-all.
class ManyRanksTest : public RanksTest {};
MORI_TEST_ON(ManyRanksTest, ThreadPlatforms());

TEST_P(ManyRanksTest, EveryCall) {
  Run({.ranks = OnGpu() || Simulated() ? 9 : 67, .arena_bytes = 1 << 20}, [](Rank& rank) {
    // Across nodes, a slot carries the portions of a whole node.
    const int64_t room = int64_t{rank.spans_nodes() ? 6400 : 1600} * rank.size();
    ASSERT_OK_AND_ASSIGN(Collectives collectives,
                         Collectives::Create(rank.comm(), {.blocks = 1, .workspace_bytes = room}));
    // Every rank owns a slice, and a pair's portion is longer than a slot.
    const int64_t slices = int64_t{32} * rank.size() - 1;
    const int64_t portion = Simulated() ? 60 : 200;
    const TrialMemory stage(rank, 4 * Max(portion, slices / rank.size() + 1));
    for (const Place place : {Place::kSymmetric, Place::kMixed}) {
      Case c{.count = portion, .dtype = DType::kInt32, .input = place, .output = place};
      for (const Call call : kCalls) {
        c.call = call;
        RunCase(collectives, stage, c);
      }
      c.call = Call::kAllReduce;
      for (const AllReduceAlgorithm algorithm : kAlgorithms) {
        c.algorithm = algorithm;
        c.count = algorithm == AllReduceAlgorithm::kOneShot ? 9 : slices;
        RunCase(collectives, stage, c);
      }
    }
  });
}

}  // namespace
}  // namespace mori::testing

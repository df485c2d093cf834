// The collectives among other work: slow ranks, graphs, and a MoE plan on another stream.
#include <cstring>
#include <thread>

#include "mori/channel/sync/ll_packets.h"
#include "mori/kernels/cpu_worker.h"
#include "mori/ops/collectives/tests/trial.h"
#include "mori/ops/moe/moe.h"
#include "tests/support/ranks.h"

namespace mori::testing {
namespace {

class StreamsTest : public RanksTest {};
MORI_TEST_ON(StreamsTest, AllPlatforms());

// Cases for every call and algorithm, staged and in place.
std::vector<Case> EveryPath(int64_t count) {
  std::vector<Case> cases;
  for (const Place place : {Place::kOrdinary, Place::kSymmetric}) {
    Case c{.count = count, .dtype = DType::kInt32, .input = place, .output = place};
    for (const AllReduceAlgorithm algorithm : kAlgorithms) {
      cases.push_back(c);
      cases.back().algorithm = algorithm;
    }
    for (const Call call : std::span(kCalls).subspan(1)) {
      cases.push_back(c);
      cases.back().call = call;
    }
  }
  for (uint32_t seed = 0; Case& c : cases) c.seed = ++seed;
  return cases;
}

constexpr CollectivesOptions kTiny{.blocks = 2, .workspace_bytes = 12'000};

TEST_P(StreamsTest, TheInputMayComeLateAndBeOverwrittenAtOnce) {
  Run({3}, [](Rank& rank) {
    constexpr int64_t kBytes = 2400;
    const TrialMemory stage(rank, kBytes);
    char* const saved = rank.Allocate(kBytes * rank.size());
    const Bytes zeros(kBytes * rank.size());
    const char* const junk = rank.Upload(zeros);
    for (const CollectivesOptions& options : {CollectivesOptions{}, kTiny}) {
      ASSERT_OK_AND_ASSIGN(Collectives collectives, Collectives::Create(rank.comm(), options));
      for (const Case& c : EveryPath(kBytes / 4)) {
        const Trial trial(stage, c);
        const int64_t bytes = trial.input_bytes();
        ASSERT_OK(rank.SlowCopy(saved, trial.input(), bytes));
        ASSERT_OK(rank.SlowCopy(trial.input(), junk, bytes));
        ASSERT_OK(rank.Finish());
        rank.Meet();
        const bool slow = rank.rank() == static_cast<int>(c.seed / 2 % 3);
        ASSERT_OK(rank.SlowCopy(trial.input(), saved, bytes, absl::Milliseconds(slow ? 3 : 0)));
        ASSERT_OK(trial.Start(collectives));
        if (c.call != Call::kBroadcast) {
          ASSERT_OK(rank.SlowCopy(trial.input(), junk, bytes));
        }
        trial.CheckOutput();
      }
    }
  });
}

TEST_P(StreamsTest, AGraphReplaysOnNewDataAmongOtherCalls) {
  Run({3}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(Collectives collectives, Collectives::Create(rank.comm(), kTiny));
    const TrialMemory stage(rank, 1200);
    for (Case c : EveryPath(300)) {
      const Trial captured(stage, c);
      ASSERT_OK_AND_ASSIGN(const Graph graph, rank.device().Capture(rank.stream(), [&] {
        MORI_RETURN_IF_ERROR(collectives.Barrier(rank.stream()));
        return captured.Start(collectives);
      }));
      for (int replay = 0; replay < 2; ++replay) {
        // The seed also gives a root and varying counts, which the graph has fixed.
        if (c.call != Call::kAllToAllV) c.seed += 3;
        const Trial trial(stage, c);
        ASSERT_OK(graph(rank.stream()));
        trial.Check();
        RunCase(collectives, stage, {.count = 7, .seed = c.seed});
      }
    }
  });
}

// Each call has another number of blocks, and reads what the last one wrote.
TEST_P(StreamsTest, ManyDifferentCallsQueueUpWithNoWaitBetween) {
  Run({4}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(Collectives collectives,
                         Collectives::Create(rank.comm(), {.blocks = OnGpu() ? 0 : 3}));
    const int64_t count = Simulated() ? 6144 : Slow() ? 16'384 : 262'144;
    const TrialMemory stage(rank, count);
    std::minstd_rand random(3);
    // All ranks have the same floats, so each sum multiplies them by four, exactly.
    const Bytes start = OrderFreeValues(1, count, DType::kFloat32, ReduceOp::kSum);
    for (const Place place : {Place::kSymmetric, Place::kOrdinary}) {
      char* const data = stage.Buffer(0, place, 0);
      rank.Write(data, start);
      std::vector<float> wanted(count);
      std::memcpy(wanted.data(), start.data(), start.size());
      for (int call = 0; call < (Slow() ? 8 : 50); ++call) {
        const int64_t part = count / 4 >> random() % 9;
        const StreamHandle stream = rank.stream();
        char* const own = data + 4 * part * rank.rank();
        if (const size_t way = random() % 6; way < 4) {
          ASSERT_OK(collectives.AllReduce(data, data, 4 * part, DType::kFloat32, ReduceOp::kSum,
                                          stream, kAlgorithms[way]));
        } else {
          ASSERT_OK(
              collectives.ReduceScatter(data, own, part, DType::kFloat32, ReduceOp::kSum, stream));
          ASSERT_OK(collectives.AllGather(own, data, part, DType::kFloat32, stream));
        }
        for (float& value : std::span(wanted).first(4 * part)) value *= 4;
      }
      ASSERT_OK(rank.Finish());
      EXPECT_EQ(std::memcmp(rank.Read(data, 4 * count).data(), wanted.data(), 4 * count), 0);
    }
  });
}

TEST_P(StreamsTest, ABarrierHoldsLaterWorkUntilAllEarlierWorkHasEnded) {
  Run({3}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(Collectives collectives, Collectives::Create(rank.comm()));
    // All ranks map this memory, also where they act as if on several nodes.
    ASSERT_OK_AND_ASSIGN(Communicator witness, rank.OnOneNode());
    ASSERT_OK_AND_ASSIGN(const SymmetricMemory memory, witness.Allocate(3));
    const char* const value = rank.Upload({7, 8, 9});
    char* const seen = rank.Upload({0, 0, 0});
    for (int slow = 0; slow < 3; ++slow) {
      char* const place = static_cast<char*>(memory.PeerPointer(slow)) + slow;
      if (rank.rank() == slow) {
        ASSERT_OK(rank.SlowCopy(place, value + slow, 1, absl::Milliseconds(20)));
      }
      ASSERT_OK(collectives.Barrier(rank.stream()));
      ASSERT_OK(rank.SlowCopy(seen + slow, place, 1));
    }
    EXPECT_EQ(rank.Read(seen, 3), (Bytes{7, 8, 9}));
  });
}

TEST_P(StreamsTest, QueuedCallsOutliveTheirObject) {
  Run({2}, [](Rank& rank) {
    const TrialMemory stage(rank, 2000);
    const Trial trial(stage, {.count = 1000});
    {
      ASSERT_OK_AND_ASSIGN(Collectives collectives, Collectives::Create(rank.comm()));
      ASSERT_OK(rank.SlowCopy(nullptr, nullptr, 0, absl::Milliseconds(20 * rank.rank())));
      ASSERT_OK(trial.Start(collectives));
    }
    trial.Check();
  });
}

// Neither call can finish unless both run at once, since the ranks start them in opposite orders.
TEST_P(StreamsTest, ACollectiveRunsBesideAMoePlan) {
  Run({2}, [](Rank& rank) {
    const int64_t tokens = Simulated() ? 8 : 512;
    constexpr int64_t kHidden = 64;
    ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), {.num_experts = 2,
                                                                     .top_k = 1,
                                                                     .max_tokens = tokens,
                                                                     .hidden = kHidden,
                                                                     .dtype = DType::kFloat32}));
    ASSERT_OK_AND_ASSIGN(Collectives collectives, Collectives::Create(rank.comm()));
    const int64_t count = Simulated() ? 2000 : 100'000;
    const TrialMemory stage(rank, count * 4);
    const auto rows_of = [&](int owner) { return RandomBits(owner, tokens * kHidden * 4); };
    const std::vector<int32_t> ids(tokens, 1 - rank.rank());
    const auto* id_bytes = reinterpret_cast<const uint8_t*>(ids.data());
    const DispatchInput input{
        .tokens = {rank.Upload(rows_of(rank.rank())), tokens, kHidden, DType::kFloat32},
        .expert_ids = rank.Upload({id_bytes, id_bytes + 4 * tokens}),
        .id_dtype = DType::kInt32};
    const Route route{rank.Allocate(plan.RouteBytes(tokens)), plan.RouteBytes(tokens)};
    const Trial trial(stage, {.count = count, .dtype = DType::kInt32});
    rank.Meet();

    absl::StatusOr<Received> received;
    const std::function<void()> calls[] = {
        [&] { received = plan.Dispatch(input, route, {rank.stream(1)}); },
        [&] { EXPECT_OK(trial.Start(collectives)); }};
    // On the CPU a thread is a stream.
    std::thread first(calls[rank.rank()]);
    absl::SleepFor(absl::Milliseconds(20));
    calls[1 - rank.rank()]();
    first.join();
    trial.Check();
    ASSERT_OK(received);
    EXPECT_EQ(rank.Read(received->tokens, tokens * kHidden * 4), rows_of(1 - rank.rank()));
  });
}

// LL packets carry a call's number, which repeats. One long call is followed by a period of short
// ones, and by another long one in which a rank is late.
class PacketsTest : public RanksTest {};
// The CPU uses no LL packets, and one simulator is slow enough.
std::vector<Platform> PacketPlatforms() {
  std::vector<Platform> platforms = ThreadPlatforms();
  std::erase_if(platforms, [](const Platform& each) {
    return each.device == "cpu" || each.device == "lanes64";
  });
  return platforms;
}
MORI_TEST_ON(PacketsTest, PacketPlatforms());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(PacketsTest);  // a sanitizer has only the CPU

TEST_P(PacketsTest, AnOldPacketNeverPassesForANewOne) {
  Run({2}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(Collectives collectives, Collectives::Create(rank.comm()));
    const TrialMemory stage(rank, 128);
    char* const word = rank.Upload(Bytes(4));
    RunCase(collectives, stage, {.count = 64, .seed = 1});
    for (uint32_t call = 1; call < LlPackets<CpuWorker>::kPeriod; ++call) {
      ASSERT_OK(collectives.AllReduce(word, word, 1, DType::kInt32, ReduceOp::kMax, rank.stream()));
    }
    const Trial trial(stage, {.count = 64, .seed = 2});
    ASSERT_OK(rank.SlowCopy(nullptr, nullptr, 0, absl::Milliseconds(20 * rank.rank())));
    ASSERT_OK(trial.Start(collectives));
    trial.Check();
  });
}

}  // namespace
}  // namespace mori::testing

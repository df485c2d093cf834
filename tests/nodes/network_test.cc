// What only ranks on several nodes have: bytes on the network, connections, and rounding by node.
#include <sys/resource.h>

#include <cmath>
#include <filesystem>
#include <numeric>
#include <set>
#include <thread>

#include "mori/comm/state.h"
#include "mori/kernels/reduction.h"
#include "mori/ops/collectives/tests/trial.h"
#include "mori/ops/moe/tests/round.h"
#include "mori/proxy/proxy.h"
#include "mori/shmem/shmem.h"
#include "tests/support/flags.h"
#include "tests/support/floats.h"
#include "tests/support/holding_device.h"
#include "tests/support/ranks.h"

namespace mori::testing {
namespace {

class NetworkTest : public RanksTest {
 protected:
  void RunOn(const std::string& layout, int ranks, const std::function<void(Rank&)>& body) {
    const std::string before = std::exchange(TheFlags().nodes, layout);
    Run({ranks}, body);
    TheFlags().nodes = before;
  }
};

proxy::Proxy& ProxyOf(Rank& rank) { return rank.comm().state()->proxy(); }

// Collective. The bytes that all ranks together send over the network for `work`.
int64_t NetworkBytesOf(Rank& rank, const std::function<void()>& work) {
  const auto sent = [&] {
    EXPECT_OK(rank.Finish());
    rank.Meet();
    int64_t bytes = 0;
    for (int peer = 0; peer < rank.size(); ++peer)
      bytes += rank.comm().Counters(peer).value().network_bytes;
    const std::string own = absl::StrCat(bytes);
    int64_t total = 0;
    for (const Payload& payload : rank.comm()
                                      .state()
                                      ->group()
                                      .AllGather("counting", {}, {}, {own})
                                      .value_or(std::vector<Payload>()))
      total += std::stoll(payload.bytes);
    return total;
  };
  const int64_t before = sent();
  work();
  return sent() - before;
}

void ExpectLittleMore(int64_t bytes, int64_t least) {
  EXPECT_GE(bytes, least);
  EXPECT_LE(bytes, least + least / 20);
}

// The number of other nodes that a token goes to, summed over all ranks' tokens.
int64_t CrossingsOf(const Routing& routing, const MoeOptions& shape,
                    const std::vector<int>& nodes) {
  const int64_t experts_of_rank = shape.num_experts / std::ssize(nodes);
  int64_t crossings = 0;
  for (size_t rank = 0; rank < nodes.size(); ++rank) {
    for (size_t first = 0; first < routing[rank].size(); first += shape.top_k) {
      std::set<int> reached = {nodes[rank]};
      for (int k = 0; k < shape.top_k; ++k)
        reached.insert(nodes[routing[rank][first + k] / experts_of_rank]);
      crossings += std::ssize(reached) - 1;
    }
  }
  return crossings;
}

TEST_P(NetworkTest, ATokenCrossesOnceForEachNodeThatItGoesTo) {
  constexpr int64_t kHidden = 7168;
  for (const auto& [layout, ranks] : {std::pair("halves", 4), {"last", 4}, {"dealt", 6}}) {
    RunOn(layout, ranks, [](Rank& rank) {
      for (const MoeLayout rows : {MoeLayout::kToken, MoeLayout::kExpert}) {
        const MoeOptions shape{.num_experts = 24,
                               .top_k = 4,
                               .max_tokens = 12,
                               .hidden = kHidden,
                               .dtype = DType::kFloat8E4M3,
                               .combine_dtype = DType::kBFloat16,
                               .scale_bytes = kHidden / 32,
                               .blocks = 2,
                               .layout = rows,
                               .split = true};
        ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), shape));
        const Routing routing = RandomRouting(
            shape, std::vector<int64_t>(rank.size(), shape.max_tokens), Spread::kUniform, 1);
        const int64_t crossings = CrossingsOf(routing, shape, rank.nodes());
        for (const bool split : {false, true}) {
          RoundStyle style{.split_dispatch = split, .split_combine = split};
          if (split) style.recipe.quantize.dtype = shape.dtype;
          Round round(rank, plan, shape, routing, 2, style);
          ExpectLittleMore(NetworkBytesOf(rank, [&] { EXPECT_OK(round.Dispatch()); }),
                           crossings * (kHidden + shape.scale_bytes));
          ExpectLittleMore(NetworkBytesOf(rank, [&] { EXPECT_OK(round.Combine()); }),
                           crossings * 2 * kHidden);
          round.Check();
        }
      }
    });
  }
}

TEST_P(NetworkTest, ACollectivesBytesCrossOnceForEachNode) {
  constexpr int64_t kBytes = 768 << 10;
  for (const auto& [layout, ranks, nodes] :
       {std::tuple("halves", 8, 2), {"last", 4, 2}, {"dealt", 6, 3}}) {
    RunOn(layout, ranks, [others = nodes - 1](Rank& rank) {
      ASSERT_OK_AND_ASSIGN(Collectives collectives,
                           Collectives::Create(rank.comm(), {.blocks = 2}));
      const TrialMemory stage(rank, kBytes);
      for (const Call call :
           {Call::kAllReduce, Call::kReduceScatter, Call::kAllGather, Call::kBroadcast}) {
        const bool whole = call == Call::kAllReduce || call == Call::kBroadcast;
        const Case c{call, kBytes / 4 / (whole ? 1 : rank.size()), DType::kInt32};
        SCOPED_TRACE(c.Describe());
        ExpectLittleMore(NetworkBytesOf(rank, [&] { RunCase(collectives, stage, c); }),
                         (call == Call::kAllReduce ? 2 : 1) * kBytes * others);
      }
    });
  }
}

// The tolerance is the one that docs/clusters.md states.
TEST_P(NetworkTest, SumsOfAnyValuesAreCloseAndTheSameOnAllRanks) {
  constexpr DType kType = DType::kBFloat16;
  constexpr int64_t kCount = 150'001;
  RunOn("dealt", 7, [](Rank& rank) {
    std::vector<double> exact(kCount), magnitude(kCount);
    Bytes own(2 * kCount);
    for (int r = 0; r < rank.size(); ++r) {
      std::minstd_rand random(r + 1);
      for (int64_t i = 0; i < kCount; ++i) {
        const uint32_t code = (random() & 0x83ff) | 0x3c00;
        exact[i] += ValueOf(kType, code);
        magnitude[i] += std::abs(ValueOf(kType, code));
        if (r == rank.rank()) StoreCode(kType, own.data(), i, code);
      }
    }
    ASSERT_OK_AND_ASSIGN(Collectives collectives, Collectives::Create(rank.comm()));
    char* const data = rank.Upload(own);
    ASSERT_OK(collectives.AllReduce(data, data, kCount, kType, ReduceOp::kSum, rank.stream()));
    const Bytes sums = rank.Read(data, 2 * kCount);
    for (int64_t i = 0; i < kCount; ++i) {
      ASSERT_NEAR(ValueOf(kType, LoadCode(kType, sums.data(), i)), exact[i], magnitude[i] / 128)
          << i;
    }
    ASSERT_OK(collectives.Broadcast(data, kCount, kType, 0, rank.stream()));
    EXPECT_EQ(rank.Read(data, 2 * kCount), sums);
  });
}

TEST_P(NetworkTest, ConnectionsAreMadeOnlyWhenTheyAreUsed) {
  RunOn("apart", 5, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(Shmem shmem, Shmem::Create(rank.comm()));
    ASSERT_OK_AND_ASSIGN(const SymmetricMemory word, rank.comm().Allocate(8));
    EXPECT_EQ(ProxyOf(rank).connections(), 0);
    rank.Meet();
    if (rank.rank() == 3) {
      ASSERT_OK(shmem.PutValue(word.At<uint64_t>(), 7, 1));
    }
    rank.Meet();
    EXPECT_EQ(ProxyOf(rank).connections(), rank.rank() % 2);
    EXPECT_EQ(rank.Read(word.data(), 8), BytesOfValue<uint64_t>(rank.rank() == 1 ? 7 : 0));
  });
}

TEST_P(NetworkTest, AGroupKeepsItsRanksNodes) {
  RunOn("halves", 6, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(std::optional<Communicator> split, rank.comm().Split(rank.rank() % 2));
    if (!split.has_value()) FAIL();
    ASSERT_OK_AND_ASSIGN(Shmem shmem, Shmem::Create(*split));
    ASSERT_OK_AND_ASSIGN(const SymmetricMemory word, split->Allocate(8));
    ASSERT_OK(shmem.PutValue(word.At<int64_t>(), rank.rank(), split->rank()));
    ASSERT_OK(shmem.Barrier());
    for (int peer = 0; peer < 3; ++peer) {
      const int old = 2 * peer + rank.rank() % 2;
      EXPECT_EQ(shmem.GetValue(word.At<int64_t>(), peer).value_or(-1), old);
      EXPECT_EQ(word.PeerPointer(peer) != nullptr, old / 3 == rank.rank() / 3);
    }
    ASSERT_OK(shmem.Barrier());
  });
}

TEST_P(NetworkTest, AnIdleProxySleeps) {
  const auto busy_time = [] {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    return absl::DurationFromTimeval(usage.ru_utime) + absl::DurationFromTimeval(usage.ru_stime);
  };
  RunOn("apart", 2, [&](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(Collectives collectives, Collectives::Create(rank.comm()));
    ASSERT_OK(rank.Outcome(collectives.Barrier(rank.stream())));
    std::this_thread::sleep_for(std::chrono::milliseconds(250));
    const absl::Duration before = busy_time();
    std::this_thread::sleep_for(std::chrono::milliseconds(400));
    EXPECT_LT(busy_time() - before, absl::Milliseconds(80));
    rank.Meet();
    ASSERT_OK(rank.Outcome(collectives.Barrier(rank.stream())));
  });
}

TEST_P(NetworkTest, ACommunicatorThatFailsLeavesItsConnectionsToTheOthers) {
  RunOn("apart", 2, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(Collectives collectives, Collectives::Create(rank.comm(), {.blocks = 2}));
    const TrialMemory stage(rank, 400'000);
    for (int i = 0; i < 3; ++i) {
      ASSERT_OK_AND_ASSIGN(std::optional<Communicator> doomed, rank.comm().Split(0));
      if (!doomed.has_value()) FAIL();
      ASSERT_OK_AND_ASSIGN(Shmem shmem, Shmem::Create(*doomed));
      ASSERT_OK_AND_ASSIGN(const SymmetricMemory memory, doomed->Allocate(8 << 20));
      rank.Meet();
      if (rank.rank() == i % 2) doomed->Abort();
      shmem.PutMem(memory.At(), memory.data(), memory.bytes(), 1 - rank.rank(), rank.stream())
          .IgnoreError();
      RunCase(collectives, stage, {Call::kAllReduce, 100'000, DType::kInt32});
      EXPECT_EQ(ProxyOf(rank).connections(), 1);
      rank.Meet();
    }
  });
}

MORI_TEST_ON(NetworkTest, RealPlatforms());

class SharingTest : public NetworkTest {};

TEST_P(SharingTest, TheFiftiethCommunicatorCostsNoThreadAndAtMostTwoDescriptors) {
  const auto count = [](const char* what) {
    const std::filesystem::directory_iterator entries(absl::StrCat("/proc/self/", what));
    return std::distance(begin(entries), end(entries));
  };
  RunOn("halves", 4, [&](Rank& rank) {
    std::vector<std::pair<Communicator, Collectives>> all;
    const auto add = [&] {
      ASSERT_OK_AND_ASSIGN(
          Communicator made,
          all.size() % 2 == 0
              ? Communicator::Create(rank.bootstrap(), rank.comm().state()->Inherited())
              : *rank.comm().Split(0).value());
      ASSERT_OK_AND_ASSIGN(Collectives collectives, Collectives::Create(made, {.blocks = 1}));
      int32_t sum = 1;
      ASSERT_OK(collectives.AllReduce(&sum, &sum, 1, DType::kInt32, ReduceOp::kSum, rank.stream()));
      ASSERT_EQ(sum, 4);
      all.emplace_back(std::move(made), std::move(collectives));
      rank.Meet();
    };
    add();
    const int64_t threads = count("task");
    const int64_t descriptors = count("fd");
    rank.Meet();
    while (all.size() < 49 && !HasFailure()) add();
    EXPECT_LE(count("task"), threads);
    EXPECT_LE(count("fd"), descriptors + int64_t{2} * 48);
  });
}

MORI_TEST_ON(SharingTest, (std::vector<Platform>{{"cpu", true}}));

class HeldUpTest : public NetworkTest {
 protected:
  // On a GPU, `meanwhile` runs when the ranks have launched a sum that has yet to start.
  static void Sum(Rank& rank, bool holds_up, const std::function<void()>& meanwhile) {
    constexpr int64_t kCount = 300'001;
    ASSERT_OK(rank.Reconnect(&HoldingDevice(rank.device())));
    ASSERT_OK_AND_ASSIGN(Collectives collectives, Collectives::Create(rank.comm(), {.blocks = 2}));
    ASSERT_OK(rank.comm().SetTimeout(absl::Seconds(20)));
    Bytes own(4 * kCount), sums(4 * kCount);
    for (int64_t i = 0; i < kCount; ++i) {
      StoreAnywhere(own.data(), 4 * i, static_cast<int32_t>(i + rank.rank()));
      StoreAnywhere(sums.data(), 4 * i, static_cast<int32_t>(2 * i + 1));
    }
    char* const data = rank.Upload(own);
    std::shared_ptr<void> held_up = holds_up ? HoldDeviceOps() : nullptr;
    rank.Meet();
    ASSERT_OK(rank.SlowCopy(rank.Allocate(16), data, 16, absl::Milliseconds(200)));
    ASSERT_OK(
        collectives.AllReduce(data, data, kCount, DType::kInt32, ReduceOp::kSum, rank.stream()));
    if (OnGpu()) rank.Meet();
    meanwhile();
    ASSERT_OK(rank.Finish());
    held_up = nullptr;  // the sum's last bytes may have yet to go
    rank.Meet();
    EXPECT_TRUE(rank.Read(data, 4 * kCount) == sums);
  }
};

TEST_P(HeldUpTest, TheProxyNeedsNoOtherKernelThanTheOneThatWaits) {
  RunOn("apart", 2, [](Rank& rank) { Sum(rank, rank.rank() == 0, [] {}); });
}

// Freeing a GPU's memory holds the driver until all kernels have ended, as loading a kernel does.
TEST_P(HeldUpTest, NorTheDriver) {
  RunOn("apart", 2, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(Memory doomed, rank.device().Allocate(64 << 20));
    Sum(rank, false, [&] { doomed = nullptr; });
  });
}

MORI_TEST_ON(HeldUpTest, AllPlatforms());

class ManyNodesTest : public NetworkTest {};

TEST_P(ManyNodesTest, EightNodesOfEightRanks) {
  RunOn("eights", 64, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(Shmem shmem, Shmem::Create(rank.comm()));
    ASSERT_OK_AND_ASSIGN(const SymmetricMemory words, rank.comm().Allocate(16));
    ASSERT_OK(shmem.Atomic(AtomicOp::kAdd, words.At<uint64_t>(), rank.rank(), 9).status());
    ASSERT_OK(shmem.PutValue(words.At<uint64_t>(8), rank.rank(), (rank.rank() + 27) % 64));
    ASSERT_OK(shmem.Barrier());
    EXPECT_EQ(words.At<uint64_t>().local()[0], rank.rank() == 9 ? 63 * 32 : 0);
    EXPECT_EQ(words.At<uint64_t>().local()[1], (rank.rank() + 37) % 64);

    ASSERT_OK_AND_ASSIGN(Collectives collectives, Collectives::Create(rank.comm()));
    const TrialMemory stage(rank, 300'000);
    for (const Call call : kCalls) RunCase(collectives, stage, {call, 70, DType::kInt32});
    RunCase(collectives, stage, {Call::kAllReduce, 70'001, DType::kInt32});

    for (const MoeLayout layout : {MoeLayout::kToken, MoeLayout::kExpert}) {
      const MoeOptions shape{.num_experts = 256,
                             .top_k = 8,
                             .max_tokens = 5,
                             .hidden = 136,
                             .dtype = DType::kBFloat16,
                             .combine_dtype = DType::kBFloat16,
                             .layout = layout,
                             .split = true};
      ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), shape));
      for (const bool split : {false, true}) {
        const Routing routing = RandomRouting(shape, std::vector<int64_t>(64, 5),
                                              split ? Spread::kSkewed : Spread::kUniform, 1);
        Round round(rank, plan, shape, routing, 3,
                    {.split_dispatch = split, .split_combine = split});
        ASSERT_OK(round.Run());
        round.Check();
      }
    }
  });
}

MORI_TEST_ON(ManyNodesTest, std::vector<Platform>{{"cpu"}});

}  // namespace
}  // namespace mori::testing

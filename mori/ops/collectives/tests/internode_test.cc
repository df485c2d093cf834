// The collectives on layouts of nodes that the other suites do not have, and what they send there.
#include <cmath>
#include <csignal>
#include <set>
#include <utility>

#include "mori/ops/collectives/internode/sizing.h"
#include "mori/ops/collectives/sizing.h"
#include "mori/ops/collectives/tests/trial.h"
#include "tests/support/flags.h"
#include "tests/support/floats.h"
#include "tests/support/ranks.h"
#include "tests/support/sent.h"

namespace mori::testing {
namespace {

using collectives::Cluster;
using collectives::InternodeSizing;
using collectives::Pattern;
using collectives::Tree;
using collectives::TreeLevel;
using enum AllReduceAlgorithm;

constexpr int kNodeRanks = 8;
constexpr int64_t kDefaultWorkspace = CollectivesOptions().workspace_bytes;

Cluster Eights(int ranks) { return {ranks, ranks / kNodeRanks, kNodeRanks, kNodeRanks}; }

// What the sizing makes a rank of Eights() send in an all-reduce of 4-byte elements.
proxy::Sent SentInTheory(const InternodeSizing& sizing, int rank, int64_t bytes) {
  const int nodes = sizing.cluster().nodes;
  const int node = rank / kNodeRanks;
  const int rail = rank % kNodeRanks;
  const Pattern pattern = sizing.PatternOf(sizing.AlgorithmFor(bytes), bytes);
  const Tree tree = sizing.TreeOf(node, /*one_shot=*/false);
  const auto cut = sizing.CutHierarchical(pattern, bytes, /*reduces=*/true, tree.depth).cut;
  proxy::Sent sent{std::vector<proxy::SentCounts>(sizing.cluster().ranks)};
  const auto send = [&](int to, int64_t put) {
    sent.to[to % nodes * kNodeRanks + rail].Add(
        {.puts = put > 0 ? 1 : 0, .put_bytes = put, .flag_words = 1, .wire_bytes = put + 8});
  };
  if (pattern == Pattern::kTree && cut.greets && rail == 0) {
    for (const int ahead : {1, nodes - 1}) send(node + ahead, 0);
  }
  for (int64_t chunk = 0; rail < cut.rails && chunk < cut.chunks; ++chunk) {
    const int64_t message = cut.Message(1, rail, chunk).size();
    for (int ahead = 1; ahead < nodes && pattern != Pattern::kTree; ++ahead) {
      const bool own = collectives::OneShotRoutes{nodes, cut.rails}.RailOf(ahead) == rail;
      const int rounds = pattern == Pattern::kTwoShot ? 2 : own ? 1 : 0;
      for (int round = 0; round < rounds; ++round) send(node + ahead, message);
    }
    for (int step = 0; step < tree.count && pattern == Pattern::kTree; ++step) {
      const TreeLevel& level = tree.level(step);
      for (int i = 0; i < level.most_partners(); ++i) {
        if (const int to = level.Partner(i); to >= 0)
          send(to, level.Source(to, level.own_part()) == node ? message : 0);
      }
    }
  }
  return sent;
}

// The largest jobs, on GPUs that are only described.
class DefaultsTest : public ::testing::TestWithParam<DeviceKind> {
 protected:
  static absl::StatusOr<InternodeSizing> SizingOf(Cluster cluster) {
    const bool amd = GetParam() == DeviceKind::kHip;
    const DeviceInfo gpu{
        .kind = GetParam(), .resident_blocks = amd ? 304 : 132, .workers_per_block = amd ? 16 : 32};
    const int blocks = collectives::Sizing::OwnBlocks({}, gpu, gpu.resident_blocks, cluster.ranks,
                                                      /*all_mapped=*/false);
    EXPECT_EQ(blocks, 32);
    return InternodeSizing::Create(gpu, cluster, blocks, kDefaultWorkspace);
  }
};
INSTANTIATE_TEST_SUITE_P(, DefaultsTest, ::testing::Values(DeviceKind::kCuda, DeviceKind::kHip));

TEST_P(DefaultsTest, ALargeAllReduceHasLongPutsAndTheFewestBytes) {
  constexpr int64_t kBytes = 64 << 20;
  for (const int ranks : {16, 64, 256, 1024}) {
    SCOPED_TRACE(ranks);
    const int nodes = ranks / kNodeRanks;
    ASSERT_OK_AND_ASSIGN(const InternodeSizing sizing, SizingOf(Eights(ranks)));
    EXPECT_GE(sizing.rail_layout().window(), 2);
    EXPECT_GE(sizing.node_layout().slot_bytes(), 12 << 10);
    for (const int rank : {0, ranks - 1}) {
      const proxy::Sent sent = SentInTheory(sizing, rank, kBytes);
      EXPECT_GE(sent.total().mean_put_bytes(), 32 << 10);
      EXPECT_EQ(sent.total().put_bytes, 2 * kBytes * (nodes - 1) / ranks);
      EXPECT_EQ(sent.total().flag_words, sent.total().puts);
      EXPECT_EQ(sent.peers(), nodes - 1);
    }
  }
}

TEST_P(DefaultsTest, ASmallAllReduceHasALogarithmicNumberOfCrossingsAndPeers) {
  for (const auto& [ranks, crossings] : {std::pair(16, 1), {64, 1}, {256, 2}, {1024, 3}}) {
    SCOPED_TRACE(ranks);
    ASSERT_OK_AND_ASSIGN(const InternodeSizing sizing, SizingOf(Eights(ranks)));
    EXPECT_EQ(sizing.TreeOf(0, /*one_shot=*/false).depth, crossings);
    EXPECT_EQ(sizing.AlgorithmFor(2 << 10), kOneShot);
    EXPECT_EQ(sizing.AlgorithmFor(64 << 10), crossings == 1 ? kOneShot : kRecursiveDoubling);
    for (const int64_t bytes : {8, 4 << 10, 64 << 10}) {
      for (int rank = 0; rank < ranks; ++rank) {
        const proxy::Sent sent = SentInTheory(sizing, rank, bytes);
        ASSERT_LE(sent.most_flag_words(), 2);
        ASSERT_LE(sent.peers(), 8 * crossings);
      }
    }
  }
}

TEST_P(DefaultsTest, FitEveryJob) {
  std::vector<Cluster> clusters = {{1024, 1024, 1, 1}, {1008, 14, 72, 72}};
  for (int nodes = 2; nodes <= kMaxRanks / kNodeRanks; ++nodes) {
    for (const int smallest : {1, 7, 8})
      clusters.push_back({(nodes - 1) * kNodeRanks + smallest, nodes, smallest, kNodeRanks});
  }
  for (const Cluster& cluster : clusters) {
    SCOPED_TRACE(absl::StrCat(cluster.ranks, " ranks on ", cluster.nodes, " nodes"));
    ASSERT_OK_AND_ASSIGN(const InternodeSizing sizing, SizingOf(cluster));
    EXPECT_LE(sizing.workspace_bytes(), kDefaultWorkspace);
    collectives::HierarchicalArgs args{
        {.rails = sizing.rail_layout(), .nodes = cluster.nodes, .node_size = cluster.largest_node}};
    // What a block may have without asking for more, less its BlockWords().
    EXPECT_LE(
        sizing.node_layout().scratch_bytes() + args.ScratchBytes() +
            Max(args.ListBytes(32), collectives::GatewayAllToAllArgs::PairBytes(cluster.ranks)),
        (48 << 10) - 256);
  }
}

TEST(Trees, JoinEveryNodeOnceAndPartnersKnowEachOther) {
  for (const int radix : {Tree::kLeastRadix, 8}) {
    for (int nodes = 2; nodes <= kMaxRanks; nodes += 1 + nodes / 70 * 53) {
      SCOPED_TRACE(absl::StrCat(nodes, " nodes, radix ", radix));
      std::multiset<std::pair<int, int>> partners;
      for (int node = 0; node < nodes; ++node) {
        const Tree tree = Tree::Of(node, nodes, radix);
        ASSERT_LE(tree.count, tree.depth);
        ASSERT_LT(std::pow(radix, tree.depth - 1), nodes);
        Range joined{node, node + 1};
        for (int step = 0; step < tree.count; ++step) {
          const TreeLevel& level = tree.level(step);
          ASSERT_EQ(level.FirstOf(level.own_part()), joined.begin);
          ASSERT_EQ(level.SizeOf(level.own_part()), joined.size());
          joined = {level.FirstOf(0), level.FirstOf(level.parts())};
          for (int i = 0; i < level.most_partners(); ++i) {
            if (level.Partner(i) >= 0) partners.emplace(node, level.Partner(i));
          }
        }
        ASSERT_EQ(joined.size(), nodes);
      }
      for (const auto& [from, to] : partners) ASSERT_EQ(partners.count({to, from}), 1);
    }
  }
}

TEST(OneShots, BringEachNodeOnceByTheSameRailAtBothEnds) {
  for (int nodes = 4; nodes <= 40; ++nodes) {
    for (int rails = 2; rails <= nodes / 2; ++rails) {
      const collectives::OneShotRoutes routes{nodes, rails};
      int used = 0;
      for (int place = 0; place < routes.places() * rails; ++place)
        used += routes.AheadAt(place % rails, place / rails) >= 0 ? 1 : 0;
      ASSERT_EQ(used, nodes);
      for (int ahead = 0; ahead < nodes; ++ahead) {
        ASSERT_LT(routes.PlaceOf(ahead), routes.places());
        ASSERT_EQ(routes.AheadAt(routes.RailOf(ahead), routes.PlaceOf(ahead)), ahead);
        ASSERT_EQ(routes.RailOf((nodes - ahead) % nodes), routes.RailOf(ahead));
      }
    }
  }
}

class InternodeTest : public RanksTest {
 protected:
  void RunOn(const std::string& layout, const Job& job, const std::function<void(Rank&)>& body) {
    SCOPED_TRACE(absl::StrCat(job.ranks, " ranks, ", layout));
    const std::string before = std::exchange(TheFlags().nodes, layout);
    Run(job, body);
    TheFlags().nodes = before;
  }

  // More than one step of a tree joins. Eleven make groups of different sizes, but are too many
  // ranks for one GPU.
  static int ManyNodes() { return OnGpu() ? 9 : 11; }

  // Runs every call and algorithm with `count` elements.
  static void RunEveryCall(Collectives& collectives, const TrialMemory& stage, int64_t count,
                           uint32_t seed) {
    for (const Call call : std::span(kCalls).subspan(1))
      RunCase(collectives, stage, {.call = call, .count = count, .seed = ++seed});
    for (const AllReduceAlgorithm algorithm : kAlgorithms) {
      RunCase(collectives, stage,
              {.count = count, .op = ReduceOp::kAvg, .algorithm = algorithm, .seed = ++seed});
    }
  }

  // Sums `bytes` with default options on nodes of eight, and compares what each rank sends with
  // SentInTheory().
  void ExpectTheTheorysCounts(int ranks, int blocks, std::initializer_list<int64_t> sizes) {
    RunOn("eights", {ranks, std::max(sizes) + 4096}, [&](Rank& rank) {
      ASSERT_OK_AND_ASSIGN(Collectives collectives,
                           Collectives::Create(rank.comm(), {.blocks = blocks}));
      ASSERT_OK_AND_ASSIGN(
          const InternodeSizing sizing,
          InternodeSizing::Create(rank.device().info(), Eights(ranks), collectives.options().blocks,
                                  kDefaultWorkspace));
      char* const data = rank.Allocate(std::max(sizes));
      for (const int64_t bytes : sizes) {
        SCOPED_TRACE(absl::StrCat(bytes, " bytes"));
        const int64_t places[] = {0, bytes / 8 * 4, bytes - 4};
        for (const int64_t at : places) rank.Write(data + at, BytesOfValue(rank.rank()));
        const proxy::Sent sent = SentBy(rank, [&] {
          EXPECT_OK(collectives.AllReduce(data, data, bytes / 4, DType::kInt32, ReduceOp::kSum,
                                          rank.stream()));
        });
        for (const int64_t at : places)
          EXPECT_EQ(rank.Read(data + at, 4), BytesOfValue(ranks * (ranks - 1) / 2));
        const proxy::Sent theory = SentInTheory(sizing, rank.rank(), bytes);
        for (int peer = 0; peer < ranks; ++peer) {
          ASSERT_EQ(sent.to[peer].puts, theory.to[peer].puts) << "to " << peer;
          ASSERT_EQ(sent.to[peer].put_bytes, theory.to[peer].put_bytes) << "to " << peer;
          ASSERT_EQ(sent.to[peer].flag_words, theory.to[peer].flag_words) << "to " << peer;
        }
        EXPECT_EQ(sent.total().gets + sent.total().quiets, 0);
        if (bytes == 64 << 20) {
          EXPECT_GE(sent.total().mean_put_bytes(), 32 << 10);
        }
      }
      rank.Meet();
    });
  }
};

// One simulator is slow enough.
std::vector<Platform> InternodePlatforms() {
  std::vector<Platform> platforms = ThreadPlatforms();
  std::erase_if(platforms, [](const Platform& each) { return each.device == "lanes64"; });
  return platforms;
}
MORI_TEST_ON(InternodeTest, InternodePlatforms());

// The workspace is so small that a call has more chunks than a window, and large enough that a
// message has several blocks.
TEST_P(InternodeTest, LongCallsOnUnevenNodes) {
  const int64_t bytes = OnGpu() ? 200'000 : 24'000;
  for (const auto& [layout, ranks] : {std::pair("dealt", 7), {"halves", 5}}) {
    RunOn(layout, {ranks, 8 << 20}, [&](Rank& rank) {
      ASSERT_OK_AND_ASSIGN(
          Collectives collectives,
          Collectives::Create(rank.comm(), {.blocks = 3, .workspace_bytes = 64'000}));
      RunEveryCall(collectives, TrialMemory(rank, bytes), bytes / 2 - 3, 1);
    });
  }
}

TEST_P(InternodeTest, TreesOfSeveralSteps) {
  RunOn("apart", {ManyNodes(), 1 << 20}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(
        Collectives collectives,
        Collectives::Create(rank.comm(), {.blocks = 1, .workspace_bytes = 40'000}));
    ASSERT_EQ(collectives.AlgorithmFor(64), kRecursiveDoubling);
    const TrialMemory stage(rank, 2000);
    RunEveryCall(collectives, stage, 999, 1);
    for (uint32_t root = 0; std::cmp_less(root, rank.size()); ++root)
      RunCase(collectives, stage, {.call = Call::kBroadcast, .count = 31, .seed = root});
    ASSERT_OK(rank.Outcome(collectives.Barrier(rank.stream())));
  });
}

// The larger count has several blocks.
TEST_P(InternodeTest, OneShotsShareTheNodesAmongTheRails) {
  for (int ranks = 8; ranks <= ManyNodes(); ranks += 2) {
    RunOn("pairs", {ranks, 1 << 20}, [](Rank& rank) {
      ASSERT_OK_AND_ASSIGN(
          Collectives collectives,
          Collectives::Create(rank.comm(), {.blocks = 3, .workspace_bytes = 700'000}));
      const TrialMemory stage(rank, 6000);
      uint32_t seed = 0;
      for (const int64_t count : {1, 2999}) {
        for (const Call call : {Call::kAllReduce, Call::kBroadcast, Call::kBroadcast}) {
          const Case c{.call = call,
                       .count = count,
                       .op = ReduceOp::kAvg,
                       .in_place = count > 1,
                       .seed = seed += 3};
          const proxy::Sent sent = SentBy(rank, [&] { RunCase(collectives, stage, c); });
          EXPECT_EQ(sent.total().flag_words, rank.rank() % 2 == 0 ? 2 : rank.size() / 2 - 3);
        }
      }
      ASSERT_OK(rank.Outcome(collectives.Barrier(rank.stream())));
    });
  }
}

// Each node's part of a sum is rounded, and then only the result is, whatever the steps between.
TEST_P(InternodeTest, PartialResultsAreNotRoundedOnTheirWay) {
  constexpr DType kType = DType::kBFloat16;
  RunOn("apart", {ManyNodes(), 1 << 20}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(Collectives collectives, Collectives::Create(rank.comm(), {.blocks = 1}));
    for (const AllReduceAlgorithm algorithm : kAlgorithms) {
      // Element i is 256 on rank i, and 1 elsewhere. In bfloat16, 256 + 1 is 256.
      Bytes own(int64_t{2} * rank.size());
      for (int i = 0; i < rank.size(); ++i)
        StoreCode(kType, own.data(), i, i == rank.rank() ? 0x4380 : 0x3f80);
      char* const data = rank.Upload(own);
      ASSERT_OK(collectives.AllReduce(data, data, rank.size(), kType, ReduceOp::kSum, rank.stream(),
                                      algorithm));
      const Bytes sums = rank.Read(data, std::ssize(own));
      for (int i = 0; i < rank.size(); ++i)
        EXPECT_EQ(ValueOf(kType, LoadCode(kType, sums.data(), i)), 255 + rank.size())
            << AlgorithmName(algorithm);
    }
  });
}

// Whole nodes are in the other call, so only the rails can tell. They are a whole group of a tree's
// first step, which so goes well.
TEST_P(InternodeTest, NodesThatMakeDifferentCallsFindOut) {
  const Case calls[] = {{.count = 8, .algorithm = kRecursiveDoubling},
                        {.count = 8, .algorithm = kOneShot},
                        {.count = 8, .algorithm = kRing},
                        {.count = 8, .algorithm = kTwoShot},
                        {.call = Call::kAllToAllV, .count = 8}};
  for (const auto& [layout, node_ranks] : {std::pair("apart", 1), {"pairs", 2}}) {
    if (node_ranks > 1 && OnGpu()) break;  // too many ranks for one GPU
    RunOn(layout, {9 * node_ranks, 1 << 20}, [&, odd_ranks = 3 * node_ranks](Rank& rank) {
      for (size_t i = 0; i < std::size(calls); ++i) {
        ASSERT_OK(rank.Reconnect());
        ASSERT_OK_AND_ASSIGN(Collectives collectives,
                             Collectives::Create(rank.comm(), {.blocks = 1}));
        const TrialMemory stage(rank, 16);
        const bool odd = rank.rank() / odd_ranks == 1;
        const Trial trial(stage, calls[(i + (odd ? 1 : 0)) % std::size(calls)]);
        rank.Meet();
        EXPECT_TRUE(Refused(rank.Outcome(trial.Start(collectives)), "different collective calls"))
            << i;
        rank.Meet();
      }
    });
  }
}

TEST_P(InternodeTest, EveryCallStaysOnItsRail) {
  RunOn("dealt", {6, 4 << 20}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(Collectives collectives, Collectives::Create(rank.comm(), {.blocks = 2}));
    const TrialMemory stage(rank, 70'000);
    const proxy::Sent sent = SentBy(rank, [&] {
      RunEveryCall(collectives, stage, 4, 1);
      RunCase(collectives, stage, {.count = 35'000});
    });
    for (int peer = 0; peer < rank.size(); ++peer) {
      const bool on_rail = peer / 3 == rank.rank() / 3 && peer != rank.rank();
      EXPECT_EQ(sent.to[peer].wire_bytes > 0, on_rail) << "to " << peer;
    }
  });
}

TEST_P(InternodeTest, TheRanksThatAreLeftGoOn) {
  RunOn("halves", {6, 4 << 20}, [](Rank& rank) {
    {
      ASSERT_OK_AND_ASSIGN(Collectives all, Collectives::Create(rank.comm(), {.blocks = 2}));
      ASSERT_OK(rank.comm().HostBarrier());
      if (rank.rank() == 0) return rank.Close();
      EXPECT_TRUE(
          Blames(rank.Outcome(all.Barrier(rank.stream())), absl::StatusCode::kUnavailable, 0));
    }
    ASSERT_OK(rank.Shrink());
    ASSERT_EQ(rank.size(), 5);
    ASSERT_OK_AND_ASSIGN(Collectives left, Collectives::Create(rank.comm(), {.blocks = 2}));
    RunEveryCall(left, TrialMemory(rank, 14'000), 7000, 1);
    ASSERT_OK(rank.comm().HostBarrier());
  });
}

class EndingTest : public InternodeTest {};
MORI_TEST_ON(EndingTest, ProcessPlatforms());

// Rank 2 is the gateway of rank 0, and holds what rank 3 has yet to fetch or be handed.
TEST_P(EndingTest, ARankMayEndRightAfterItsLastCall) {
  for (const Case& c : {Case{.count = 8}, Case{.count = 600'000},
                        Case{.call = Call::kAllToAll, .count = 150'000}}) {
    RunOn("halves", {.ranks = 4, .arena_bytes = 16 << 20, .killed = 2}, [&](Rank& rank) {
      ASSERT_OK_AND_ASSIGN(Collectives collectives,
                           Collectives::Create(rank.comm(), {.blocks = 2}));
      const TrialMemory stage(rank, 2 * c.count);
      const Trial trial(stage, c);
      ASSERT_OK(trial.Start(collectives));
      if (rank.rank() != 2) return trial.CheckOutput();
      ASSERT_OK(rank.Finish());
      raise(SIGKILL);
    });
  }
}

// The simulator has a GPU's sizing.
class SixteenRanksTest : public InternodeTest {};
std::vector<Platform> HostPlatforms() {
  std::vector<Platform> platforms = InternodePlatforms();
  std::erase_if(platforms,
                [](const Platform& each) { return each.device == "cuda" || each.device == "hip"; });
  return platforms;
}
MORI_TEST_ON(SixteenRanksTest, HostPlatforms());

TEST_P(SixteenRanksTest, BlocksSendNoFlagsOfTheirOwn) {
  ExpectTheTheorysCounts(16, /*blocks=*/3, {4, 24 << 10, (Simulated() ? 1040 : 8 << 10) << 10});
}

class LargeJobTest : public InternodeTest {};
MORI_TEST_ON(LargeJobTest, std::vector<Platform>{{"cpu"}});

TEST_P(LargeJobTest, SixteenRanks) { ExpectTheTheorysCounts(16, 0, {4 << 10, 64 << 20}); }
TEST_P(LargeJobTest, SixtyFourRanks) {
  ExpectTheTheorysCounts(64, 0, {4 << 10, 16 << 10, 16 << 20});
}
TEST_P(LargeJobTest, TwoHundredAndFiftySixRanks) {
  ExpectTheTheorysCounts(256, 0, {8, 4 << 10, 1 << 20});
}

}  // namespace
}  // namespace mori::testing

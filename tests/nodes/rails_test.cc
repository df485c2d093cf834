// Communicators over NICs: those in software, or with `--rails verbs` the guest's, whose two cables
// join node 0's rxe0 and rxe2 to node 1's rxe1 and rxe3.
#include <thread>

#include "mori/base/tests/surroundings.h"
#include "mori/comm/state.h"
#include "mori/ops/collectives/tests/trial.h"
#include "mori/ops/moe/tests/round.h"
#include "mori/proxy/proxy.h"
#include "mori/shmem/command_kernel.h"
#include "mori/shmem/shmem.h"
#include "tests/support/flags.h"
#include "tests/support/lane_device.h"
#include "tests/support/ranks.h"
#include "tests/support/soft_network.h"

namespace mori::testing {
namespace {

using ::testing::HasSubstr;

const bool kAdded = AddLaneKernels<shmem::CommandKernel>();

// A NIC whose distance the test chooses.
class PlacedNic final : public net::Nic {
 public:
  PlacedNic(std::shared_ptr<Nic> inner, int distance)
      : Nic(inner->info()), inner_(std::move(inner)), distance_(distance) {}

  int DistanceFrom(Device* /*gpu*/) override { return distance_; }
  std::string Address() const override { return inner_->Address(); }
  std::optional<int> DistanceTo(absl::string_view address) const override {
    return inner_->DistanceTo(address);
  }
  absl::StatusOr<std::unique_ptr<net::Registration>> Register(std::span<char> memory, Device* gpu,
                                                              RdmaAccess access) override {
    return inner_->Register(memory, gpu, access);
  }
  absl::StatusOr<std::unique_ptr<net::RemoteKey>> ParseKey(absl::string_view key,
                                                           int64_t bytes) const override {
    return inner_->ParseKey(key, bytes);
  }
  absl::StatusOr<std::unique_ptr<net::Rail>> NewRail(const net::RailOptions& options) override {
    return inner_->NewRail(options);
  }

 private:
  std::shared_ptr<Nic> inner_;
  int distance_;
};

void RunCommand(const std::string& command) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe,bugprone-command-processor): one thread runs commands.
  ASSERT_EQ(std::system(command.c_str()), 0) << command;
}

// Two nodes, on which a NIC reaches only its counterpart. A rank's near NIC is that of its index.
class NodesWithRailsTest : public RanksTest {
 protected:
  static bool in_guest() { return TheFlags().rails == "verbs"; }

  static void SetUpTestSuite() {
    if (!in_guest()) return;
    RunCommand("ip rule add pref 5 from 192.0.2.0/24 to 198.51.100.0/24 prohibit");
    RunCommand("ip rule add pref 5 from 198.51.100.0/24 to 192.0.2.0/24 prohibit");
  }

  net::Nics NicsOf(int node, int near) const {
    Settings settings{.transport = Transport::kVerbs};
    settings.rdma_devices = node == 0 ? "rxe0,rxe2" : "rxe1,rxe3";
    net::Nics nics = in_guest() ? net::OpenNics(settings).value() : network_.Open(node);
    for (int i = 0; i < 2; ++i) nics[i] = std::make_shared<PlacedNic>(nics[i], i == near ? 0 : 1);
    return nics;
  }

  void SetCable(int cable, bool up) const {
    if (!in_guest()) return network_.SetDown(cable, !up);
    RunCommand(absl::StrCat("ip link set veth", 2 * cable, up ? " up" : " down"));
  }

  void RunOnTwoNodes(int ranks, const std::function<void(Rank&)>& body) {
    const Flags before = TheFlags();
    TheFlags().nodes = "halves";
    Rank::SetNics([=, this](int rank) { return NicsOf(2 * rank / ranks, rank % (ranks / 2)); });
    Run({ranks}, body);
    Rank::SetNics(nullptr);
    TheFlags().nodes = before.nodes;
  }

  const SoftNetwork network_{{.isolated = true}};
};

proxy::Proxy& ProxyOf(Rank& rank) { return rank.comm().state()->proxy(); }

TEST_P(NodesWithRailsTest, TheFirstPutsGetsAndSignalsNeedNothingOfTheReceiver) {
  constexpr int64_t kBytes = 300'000;
  RunOnTwoNodes(2, [&](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(Shmem shmem, Shmem::Create(rank.comm()));
    ASSERT_OK_AND_ASSIGN(const SymmetricMemory allocated, rank.comm().Allocate(2 * kBytes + 8));
    ASSERT_OK_AND_ASSIGN(SymmetricMemory registered,
                         rank.comm().Register(rank.Upload(Bytes(2 * kBytes + 8)), 2 * kBytes + 8));
    Bytes sent(kBytes);
    std::ranges::generate(sent, std::minstd_rand(1));
    std::unique_lock stopped(ProxyOf(rank).runtime()->loop(), std::defer_lock);
    if (rank.rank() == 1) stopped.lock();
    rank.Meet();
    for (const SymmetricMemory& memory : {allocated, registered}) {
      if (rank.rank() == 1) break;
      char* const own = static_cast<char*>(memory.data());
      rank.Write(own, sent);
      EXPECT_OK(shmem.PutSignal(memory.At<char>(), own, kBytes, memory.At<uint64_t>(2 * kBytes), 7,
                                SignalOp::kSet, 1, rank.stream()));
      EXPECT_OK(shmem.Quiet(rank.stream()));
      EXPECT_OK(shmem.Get(own + kBytes, memory.At<char>(), kBytes, 1, rank.stream()));
      EXPECT_TRUE(rank.Read(own + kBytes, kBytes) == sent);
    }
    if (rank.rank() == 0) {
      EXPECT_GE(ProxyOf(rank).traffic().nic_bytes, 4 * kBytes);
    }
    rank.Meet();
    for (const SymmetricMemory& memory : {allocated, registered}) {
      if (rank.rank() == 0) break;
      EXPECT_TRUE(rank.Read(memory.data(), kBytes) == sent);
      EXPECT_EQ(rank.Read(static_cast<char*>(memory.data()) + 2 * kBytes, 8),
                BytesOfValue<uint64_t>(7));
    }
  });
}

// The put goes between ranks whose near NICs cannot reach each other.
TEST_P(NodesWithRailsTest, CallsCrossRailsAndSurviveTheLossOfOne) {
  std::atomic<int> calls = 0;
  std::atomic<bool> is_cut = false;
  CapturedLog log(LogLevel::kWarning);
  std::jthread cutter([&](const std::stop_token& stop) {
    while (calls < 12 && !stop.stop_requested())
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    SetCable(0, false);
    is_cut = true;
  });
  RunOnTwoNodes(4, [&](Rank& rank) {
    const MoeOptions shape{.num_experts = 8,
                           .top_k = 3,
                           .max_tokens = 12,
                           .hidden = 512,
                           .dtype = DType::kBFloat16,
                           .combine_dtype = DType::kBFloat16,
                           .blocks = 1};
    ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), shape));
    ASSERT_OK_AND_ASSIGN(Collectives collectives, Collectives::Create(rank.comm(), {.blocks = 1}));
    ASSERT_OK_AND_ASSIGN(Shmem shmem, Shmem::Create(rank.comm()));
    ASSERT_OK_AND_ASSIGN(const SymmetricMemory sum, rank.comm().Allocate(8));
    ASSERT_OK_AND_ASSIGN(const SymmetricMemory last, rank.comm().Allocate(8));
    const TrialMemory stage(rank, 200'000);
    uint64_t rounds = 0;
    for (int after_cut = 0; after_cut < 2; ++rounds) {
      const std::vector<Payload> all =
          rank.comm().state()->group().AllGather("a round", {}, {}, {is_cut ? "cut" : ""}).value();
      after_cut += all[0].bytes.empty() ? 0 : 1;
      Round round(rank, plan, shape, RandomRouting(shape, {12, 5, 12, 9}, Spread::kUniform, rounds),
                  rounds, {});
      ASSERT_OK(round.Run());
      round.Check();
      ++calls;
      ASSERT_OK(
          shmem.Atomic(AtomicOp::kAdd, sum.At<uint64_t>(), 1, (rank.rank() + 2) % 4).status());
      ASSERT_OK(shmem.Put(last.At<uint64_t>(), &rounds, 1, 3 - rank.rank()));
      ASSERT_OK(shmem.Quiet());
      RunCase(collectives, stage, {Call::kAllReduce, 16, DType::kInt32});
      RunCase(collectives, stage, {Call::kAllReduce, 40'000, DType::kInt32});
      RunCase(collectives, stage, {Call::kAllToAll, 100, DType::kInt32});
      ++calls;
    }
    ASSERT_OK(shmem.Barrier());
    EXPECT_EQ(rank.Read(last.data(), 8), BytesOfValue(rounds - 1));
    EXPECT_EQ(rank.Read(sum.data(), 8), BytesOfValue(rounds));
    // The calls have gone on over the other cable, and not over TCP.
    const net::Traffic before = ProxyOf(rank).traffic();
    RunCase(collectives, stage, {Call::kAllReduce, 40'000, DType::kInt32});
    rank.Meet();
    EXPECT_GE(ProxyOf(rank).traffic().nic_bytes - before.nic_bytes, 70'000);
  });
  cutter = {};
  SetCable(0, true);
  // A rail fails only with requests under way.
  EXPECT_THAT(log.records, ::testing::Contains(
                               ::testing::Field(&LogRecord::message, HasSubstr(" has failed: "))));
}

TEST_P(NodesWithRailsTest, TheLogNamesTheNicsAndARankWithoutAny) {
  CapturedLog log(LogLevel::kInfo);
  TheFlags().nodes = "apart";
  Rank::SetNics([this](int rank) { return rank < 2 ? NicsOf(rank, 0) : net::Nics(); });
  Run({4}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(Collectives collectives, Collectives::Create(rank.comm(), {.blocks = 1}));
    RunCase(collectives, TrialMemory(rank, 4000), {Call::kAllToAll, 100, DType::kInt32});
  });
  Rank::SetNics(nullptr);
  TheFlags().nodes = "";
  std::string lines;
  std::vector<std::string> warnings;
  for (const LogRecord& record : log.records) {
    absl::StrAppend(&lines, record.message, "\n");
    if (record.level == LogLevel::kWarning) warnings.push_back(record.message);
  }
  EXPECT_THAT(lines, HasSubstr(in_guest() ? "NIC 0 is rxe0:1 (verbs, " : "NIC 0 is soft0 (verbs"));
  EXPECT_THAT(lines, HasSubstr("), for failover"));
  EXPECT_THAT(lines, HasSubstr(" by verbs\n"));
  EXPECT_THAT(lines, HasSubstr(" by tcp\n"));
  // The process gives each warning once.
  static bool has_warned = false;
  ASSERT_EQ(warnings.size(), std::exchange(has_warned, true) ? 0 : 1);
  for (const std::string& warning : warnings)
    EXPECT_THAT(warning, HasSubstr("rank 2 reaches other nodes by TCP"));
}

std::vector<Platform> OnTheHost() {
  std::vector<Platform> platforms = ThreadPlatforms();
  std::erase_if(platforms,
                [](const Platform& p) { return p.device != "cpu" && p.device != "lanes32"; });
  return platforms;
}

MORI_TEST_ON(NodesWithRailsTest, OnTheHost());

}  // namespace
}  // namespace mori::testing

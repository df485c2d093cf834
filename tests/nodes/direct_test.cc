// What only a communicator with direct queues has, on software NICs.
#include <memory>
#include <thread>

#include "mori/channel/access/net_channel.h"
#include "mori/comm/state.h"
#include "mori/kernels/cpu_lane.h"
#include "mori/proxy/direct_links.h"
#include "mori/proxy/pairwise.h"
#include "mori/proxy/proxy.h"
#include "mori/queue/tests/endpoint_factory.h"
#include "mori/shmem/shmem.h"
#include "tests/support/ranks.h"
#include "tests/support/reductions.h"

namespace mori::testing {
namespace {

thread_local std::unique_ptr<QueueEndpoint> last_endpoint;
thread_local int endpoints_opened = 0;
thread_local bool nic_is_full = false;

template <ProviderType kProvider>
proxy::DirectNic NewNic() {
  const std::shared_ptr<EndpointFactory> factory = NewSoftFactory(kProvider);
  return {std::bind_front(&EndpointFactory::Register, factory, 0),
          [factory](const QueueEndpointOptions& options) -> absl::StatusOr<QueueEndpoint> {
            if (nic_is_full) return absl::ResourceExhaustedError("the NIC has no queue left");
            ++endpoints_opened;
            absl::StatusOr<QueueEndpoint> endpoint = factory->CreateEndpoint(0, options);
            if (endpoint.ok()) last_endpoint = std::make_unique<QueueEndpoint>(*endpoint);
            return endpoint;
          }};
}

class DirectTest : public RanksTest {
 protected:
  // Runs `body` on ranks that are on these `nodes`, once for each kind of NIC.
  void OnNodes(const std::vector<int>& nodes,
               const std::function<void(Rank&, std::unique_ptr<Communicator>&)>& body) {
    for (const auto make : {NewNic<ProviderType::kMlx5>, NewNic<ProviderType::kBnxt>}) {
      Run({static_cast<int>(nodes.size()), 1 << 20}, [&](Rank& rank) {
        endpoints_opened = 0;
        rank.Meet();
        ASSERT_OK_AND_ASSIGN(
            Communicator made,
            Communicator::Create(rank.bootstrap(), {&rank.device(),
                                                    absl::Seconds(30),
                                                    absl::StrCat(nodes[rank.rank()]),
                                                    {},
                                                    std::make_shared<proxy::Hooks>(
                                                        proxy::Hooks{.open_direct_nic = make})}));
        auto comm = std::make_unique<Communicator>(std::move(made));
        body(rank, comm);
        rank.Meet();
        last_endpoint.reset();
      });
    }
  }

  // Runs `body` on two ranks, each on a node of its own.
  void OnEachNic(const std::function<void(Rank&, std::unique_ptr<Communicator>&, Shmem&)>& body) {
    OnNodes({0, 1}, [&](Rank& rank, std::unique_ptr<Communicator>& comm) {
      ASSERT_OK_AND_ASSIGN(Shmem shmem, Shmem::Create(*comm));
      body(rank, comm, shmem);
    });
  }
};
MORI_TEST_ON(DirectTest, RealPlatforms());

// More allocations come and go than the table has entries. A rank writes to each after its peer may
// have dropped it.
TEST_P(DirectTest, PutsGetsAndSignalsNeedNoProxy) {
  OnEachNic([](Rank& rank, std::unique_ptr<Communicator>& held, Shmem& shmem) {
    Communicator& comm = *held;
    const int peer = 1 - rank.rank();
    for (int round = 0; round < (Slow() || OnGpu() ? 5 : DirectNetwork::kMaxAreas + 9); ++round) {
      ASSERT_OK_AND_ASSIGN(const SymmetricMemory memory, comm.Allocate(8 + 3 * 100));
      const SymmetricPtr<uint64_t> signal = memory.At<uint64_t>();
      const SymmetricPtr<uint8_t> bytes = memory.At<uint8_t>(8);
      rank.Write(bytes.local(), RandomBits(2 * round + rank.rank(), 100));
      ASSERT_OK(shmem.PutSignal(bytes + 100, bytes.local(), 100, signal, 1, SignalOp::kSet, peer));
      ASSERT_OK(shmem.WaitUntil(signal, Compare::kEq, 1, peer));
      ASSERT_OK(shmem.Get(bytes.local() + 200, bytes + 100, 100, peer));
      EXPECT_EQ(rank.Read(bytes.local() + 100, 100), RandomBits(2 * round + peer, 100));
      EXPECT_EQ(rank.Read(bytes.local() + 200, 100), rank.Read(bytes.local(), 100));
      ASSERT_OK(shmem.PutValue(signal, 1, peer));
    }
    EXPECT_EQ(comm.state()->proxy().connections(), 0);
  });
}

TEST_P(DirectTest, AQueueThatFailsNamesItsPeerOnAllRanks) {
  OnEachNic([](Rank& rank, std::unique_ptr<Communicator>& held, Shmem& shmem) {
    Communicator& comm = *held;
    ASSERT_OK_AND_ASSIGN(const SymmetricMemory word, comm.Allocate(8));
    if (rank.rank() == 1) last_endpoint->Abort();
    rank.Meet();
    const absl::Status status =
        rank.rank() == 0 ? shmem.PutValue(word.At<uint64_t>(), 1, 1) : comm.HostBarrier();
    EXPECT_TRUE(Blames(status, absl::StatusCode::kUnavailable, 1));
    EXPECT_TRUE(Fails(status, absl::StatusCode::kUnavailable, "cannot be reached from rank 0"));
  });
}

TEST_P(DirectTest, APeerThatHasClosedCanBeWrittenToButNotRead) {
  OnEachNic([](Rank& rank, std::unique_ptr<Communicator>& held, Shmem& shmem) {
    ASSERT_OK_AND_ASSIGN(const SymmetricMemory words, held->Allocate(16));
    if (rank.rank() == 1) held.reset();
    rank.Meet();
    if (rank.rank() == 1) return;
    for (int i = 0; i < 3; ++i) EXPECT_OK(shmem.PutValue(words.At<uint64_t>(), 1, 1));
    EXPECT_TRUE(
        Blames(shmem.GetMem(words.data(), words.At(), 16, 1), absl::StatusCode::kUnavailable, 1));
  });
}

// On nodes of three ranks and of two, the rails join ranks 0 and 3, 1 and 4, and 2 and 3.
const std::vector<int> kUnevenNodes = {0, 0, 0, 1, 1};
bool ShareARail(int one, int other) {
  const auto [low, high] = std::minmax(one, other);
  return low < 3 && high == (low == 1 ? 4 : 3);
}

TEST_P(DirectTest, QueuesFollowTheRailsUntilAShmemNeedsAll) {
  OnNodes(kUnevenNodes, [](Rank& rank, std::unique_ptr<Communicator>& comm) {
    const int on_rails = rank.rank() == 3 ? 2 : 1;
    EXPECT_EQ(endpoints_opened, on_rails);

    nic_is_full = rank.rank() == 4;
    EXPECT_TRUE(Fails(Shmem::Create(*comm), absl::StatusCode::kResourceExhausted,
                      "rank 4: the NIC has no queue left"));
    nic_is_full = false;

    endpoints_opened = on_rails;
    for (int i = 0; i < 2; ++i) {
      EXPECT_OK(Shmem::Create(*comm));
      EXPECT_EQ(endpoints_opened, rank.rank() < 3 ? 2 : 3);
    }
  });
}

// Rounds in which the calling thread puts a block to each rank on the other node, and then a flag.
// A peer is at most a round ahead, so two blocks take turns.
class PutRounds {
 public:
  struct Mailbox {
    uint64_t flag;
    uint64_t received[2][512];
    uint64_t sent[512];
  };

  PutRounds(const ChannelContext& context, const SymmetricMemory& memory)
      : context_(context), key_(memory.region().key), boxes_(memory.At<Mailbox>().local()) {
    for (int peer = 0; peer < context.size; ++peer) {
      if (kUnevenNodes[peer] != kUnevenNodes[context.rank]) peers_.push_back(peer);
    }
  }
  const std::vector<int>& peers() const { return peers_; }

  void Run(int count) {
    for (int i = 0; i < count; ++i) {
      ++round_;
      for (const int peer : peers_) Send(peer);
      for (const int peer : peers_) ASSERT_NO_FATAL_FAILURE(Receive(peer));
      ASSERT_TRUE(NetChannel<CpuLane>(context_, 0).AwaitAllLocal());
    }
  }

 private:
  void Send(int peer) const {
    const NetChannel<CpuLane> net(context_, 0);
    const uint64_t box = key_ + context_.rank * sizeof(Mailbox);
    auto& sent = boxes_[peer].sent;
    std::ranges::fill(sent, round_ << 8 | context_.rank);
    net.Put({peer, box + offsetof(Mailbox, received) + round_ % 2 * sizeof(sent)}, sent,
            sizeof(sent));
    net.Store({peer, box + offsetof(Mailbox, flag)}, sizeof(round_), round_);
    net.Leave();
  }
  void Receive(int peer) const {
    ASSERT_TRUE(WaitInLane<CpuLane>(context_, {peer}, &boxes_[peer].flag,
                                    [this](uint64_t seen) { return seen >= round_; }));
    ASSERT_THAT(boxes_[peer].received[round_ % 2], ::testing::Each(round_ << 8 | peer));
  }

  const ChannelContext& context_;
  uint64_t key_;
  Mailbox* boxes_;
  std::vector<int> peers_;
  uint64_t round_ = 0;
};

// Its bodies post from the host, as a CPU's kernels do.
class DirectOnCpuTest : public DirectTest {};
MORI_TEST_ON(DirectOnCpuTest, (std::vector<Platform>{{"cpu"}}));

TEST_P(DirectOnCpuTest, APeerWithoutAQueueIsReachedInOrderAlsoWhileItGetsOne) {
  OnNodes(kUnevenNodes, [](Rank& rank, std::unique_ptr<Communicator>& comm) {
    ASSERT_OK_AND_ASSIGN(const SymmetricMemory memory,
                         comm->Allocate(BytesOf<PutRounds::Mailbox>(comm->size())));
    const proxy::Proxy& proxy = comm->state()->proxy();
    PutRounds rounds(comm->state()->context(), memory);
    rounds.Run(10);
    const proxy::Sent at_first = proxy.CountSent();
    for (const int peer : rounds.peers()) {
      const int64_t by_proxy = ShareARail(rank.rank(), peer) ? 0 : 10;
      EXPECT_EQ(at_first.to[peer].puts, by_proxy);
      EXPECT_EQ(at_first.to[peer].flag_words, by_proxy);
    }

    std::thread kernel([&] { rounds.Run(300); });
    EXPECT_OK(Shmem::Create(*comm));
    kernel.join();

    const proxy::Sent before = proxy.CountSent();
    rounds.Run(10);
    const proxy::SentCounts at_last = proxy.CountSent().Since(before).total();
    EXPECT_EQ(at_last.puts + at_last.flag_words, 0);
  });
}

TEST_P(DirectOnCpuTest, ARankGetsOnlyWhatItsPeersHaveForIt) {
  OnNodes({0, 1, 2, 3}, [](Rank& rank, std::unique_ptr<Communicator>& comm) {
    Group& group = comm->state()->group();
    const int own = rank.rank();
    const auto bytes = [](int from, int to) {
      return absl::StrCat(from, std::string(from == 0 ? 8 << 20 : 0, ' '), to);
    };
    proxy::BytesByPeer outgoing;
    proxy::BytesByPeer expected;
    for (const int peer : {(own + 1) % 4, (own + 3) % 4}) {
      outgoing[peer] = bytes(own, peer);
      expected[peer] = bytes(peer, own);
    }
    proxy::BytesByPeer one_sided = outgoing;
    if (own == 1) one_sided[3] = "";
    const absl::Status refused = proxy::SwapWithPeers(group, "swapping", one_sided).status();
    EXPECT_TRUE(Fails(refused, absl::StatusCode::kUnavailable,
                      "rank 3 cannot be reached from rank 1: refused"));

    ASSERT_OK_AND_ASSIGN(const auto incoming, proxy::SwapWithPeers(group, "swapping", outgoing));
    EXPECT_TRUE(incoming == expected);
  });
}

}  // namespace
}  // namespace mori::testing

// What only a communicator with direct queues has, on software NICs.
#include <memory>

#include "mori/comm/state.h"
#include "mori/proxy/direct_links.h"
#include "mori/proxy/proxy.h"
#include "mori/queue/tests/endpoint_factory.h"
#include "mori/shmem/shmem.h"
#include "tests/support/ranks.h"
#include "tests/support/reductions.h"

namespace mori::testing {
namespace {

thread_local std::unique_ptr<QueueEndpoint> last_endpoint;

template <ProviderType kProvider>
proxy::DirectNic NewNic() {
  const std::shared_ptr<EndpointFactory> factory = NewSoftFactory(kProvider);
  return {std::bind_front(&EndpointFactory::Register, factory, 0),
          [factory](const QueueEndpointOptions& options) {
            absl::StatusOr<QueueEndpoint> endpoint = factory->CreateEndpoint(0, options);
            if (endpoint.ok()) last_endpoint = std::make_unique<QueueEndpoint>(*endpoint);
            return endpoint;
          }};
}

class DirectTest : public RanksTest {
 protected:
  // Runs `body` on two ranks, each on a node of its own, once for each kind of NIC.
  void OnEachNic(const std::function<void(Rank&, std::unique_ptr<Communicator>&, Shmem&)>& body) {
    for (const auto make : {NewNic<ProviderType::kMlx5>, NewNic<ProviderType::kBnxt>}) {
      Run({2}, [&](Rank& rank) {
        rank.Meet();
        ASSERT_OK_AND_ASSIGN(
            Communicator made,
            Communicator::Create(rank.bootstrap(), {&rank.device(),
                                                    absl::Seconds(30),
                                                    absl::StrCat(rank.rank()),
                                                    {},
                                                    std::make_shared<proxy::Hooks>(
                                                        proxy::Hooks{.open_direct_nic = make})}));
        auto comm = std::make_unique<Communicator>(std::move(made));
        ASSERT_OK_AND_ASSIGN(Shmem shmem, Shmem::Create(*comm));
        body(rank, comm, shmem);
        rank.Meet();
        last_endpoint.reset();
      });
    }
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

}  // namespace
}  // namespace mori::testing

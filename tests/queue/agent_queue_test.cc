// Kernels' requests on agents' regions, within a node and over TCP. The test's thread is the
// kernel.
#include "mori/io/agent_queue.h"

#include <numeric>
#include <thread>

#include "mori/io/agent.h"
#include "mori/queue/device.h"
#include "tests/support/matchers.h"
#include "tests/transfers/lazy_gpu.h"

namespace mori::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using Code = absl::StatusCode;
using enum QueueOp;

constexpr ProviderType kProxy = ProviderType::kProxy;
constexpr int64_t kWords = 100'000;
constexpr int64_t kBytes = 8 * kWords;
const QueueAddress kOwn = AgentQueue::Local(0);
const QueueAddress kPeers = AgentQueue::Remote(0);

struct Side {
  Side(const std::string& name, LinkChoice link)
      : agent(Agent::Create(name, {.link = link, .timeout = absl::Seconds(30)}).value()),
        region(agent.Allocate(kBytes).value()),
        words(static_cast<uint64_t*>(region.data()), kWords) {}

  AgentQueue QueueTo(const Side& peer, const AgentQueueOptions& options = {}) const {
    const RemoteRegion remote = agent.Attach(peer.region.Descriptor()).value();
    return AgentQueue::Create({&region}, {&remote}, options).value();
  }
  std::vector<uint64_t> First(int64_t count) const {
    return {words.begin(), words.begin() + count};
  }

  Agent agent;
  LocalRegion region;
  std::span<uint64_t> words;
};

QueueStatus Execute(const AgentQueue& queue, const QueueRequest& request) {
  return PollCq<kProxy>(queue.view(), PostRequest<kProxy>(queue.view(), request));
}

class AgentQueueTest : public ::testing::TestWithParam<LinkChoice> {
 protected:
  Side own{"own", GetParam()};
  Side peer{"peer", GetParam()};
};

INSTANTIATE_TEST_SUITE_P(, AgentQueueTest, ::testing::Values(LinkChoice::kLocal, LinkChoice::kTcp));

TEST_P(AgentQueueTest, RequestsRunInOrder) {
  const AgentQueue queue = own.QueueTo(peer, {.depth = 2});
  const QueueView& view = queue.view();
  own.words[0] = 5;
  PostWrite<kProxy>(view, kOwn, kPeers, 8);
  PostFetchAdd<kProxy>(view, kOwn.At(8), kPeers, 2);
  PostCompareSwap<kProxy>(view, kOwn.At(16), kPeers, 6, 1);
  PostCompareSwap<kProxy>(view, kOwn.At(24), kPeers, 7, 9);
  PostWriteInline<kProxy>(view, 0xaabbcc, kPeers.At(1), 2);
  PostWrite<kProxy>(view, {}, {}, 0);
  ASSERT_EQ(Execute(queue, {kRead, kOwn.At(32), kPeers, 8}), QueueStatus::kOk);
  EXPECT_THAT(own.First(5), ElementsAre(5, 5, 7, 7, 0xbbcc09));
}

TEST_P(AgentQueueTest, ASignalComesAfterItsData) {
  std::iota(own.words.begin(), own.words.end(), 1);
  const AgentQueue to_peer = own.QueueTo(peer);
  const AgentQueue to_own = peer.QueueTo(own);
  for (int64_t at = 8; at < kBytes; at += 8000)
    PostWrite<kProxy>(to_peer.view(), kOwn.At(at), kPeers.At(at),
                      std::min<int64_t>(8000, kBytes - at));
  const SendTicket signal = PostWriteInline<kProxy>(to_peer.view(), 1, kPeers);
  ASSERT_EQ(WaitForSignal<kProxy>(to_own.view(), peer.words.data(), 1), QueueStatus::kOk);
  EXPECT_TRUE(own.First(kWords) == peer.First(kWords));
  EXPECT_EQ(PollCq<kProxy>(to_peer.view(), signal), QueueStatus::kOk);
}

TEST_P(AgentQueueTest, ASignalComesAfterItsDataBetweenGpus) {
  ASSERT_OK_AND_ASSIGN(const LocalRegion from,
                       own.agent.Allocate(kBytes, {.device = &LazyGpu::Get()}));
  ASSERT_OK_AND_ASSIGN(const LocalRegion to,
                       peer.agent.Allocate(kBytes, {.device = &LazyGpu::Get()}));
  ASSERT_OK_AND_ASSIGN(const RemoteRegion remote, own.agent.Attach(to.Descriptor()));
  ASSERT_OK_AND_ASSIGN(const AgentQueue queue, AgentQueue::Create({&from}, {&remote}));
  const std::span source(static_cast<uint64_t*>(from.data()), kWords);
  const std::span target(static_cast<uint64_t*>(to.data()), kWords);
  std::iota(source.begin(), source.end(), UINT64_MAX - 5);
  PostWrite<kProxy>(queue.view(), kOwn.At(8), kPeers.At(8), kBytes - 8);
  const SendTicket signal = PostWriteInline<kProxy>(queue.view(), source[0], kPeers);
  ASSERT_EQ(PollCq<kProxy>(queue.view(), signal), QueueStatus::kOk);
  EXPECT_TRUE(std::ranges::equal(source, target));

  // No signal follows a write that has failed, also another queue's.
  ASSERT_OK_AND_ASSIGN(const RemoteRegion gone, own.agent.Attach(peer.region.Descriptor()));
  const AgentQueue other = AgentQueue::Create({&own.region}, {&gone}).value();
  ASSERT_OK(peer.region.Deregister());
  ASSERT_EQ(Execute(other, {kWrite, kOwn, kPeers, 8}), QueueStatus::kRemoteAccess);
  EXPECT_EQ(Execute(queue, {kWriteInline, {}, kPeers, 8, 1}), QueueStatus::kRefused);
  EXPECT_EQ(target[0], source[0]);
}

TEST_P(AgentQueueTest, KeysBoundsAndRightsAreChecked) {
  ASSERT_OK_AND_ASSIGN(const LocalRegion own_constant, own.agent.Allocate(8, {.writable = false}));
  ASSERT_OK_AND_ASSIGN(const LocalRegion constant, peer.agent.Allocate(8, {.writable = false}));
  ASSERT_OK_AND_ASSIGN(const RemoteRegion open, own.agent.Attach(peer.region.Descriptor()));
  ASSERT_OK_AND_ASSIGN(const RemoteRegion closed, own.agent.Attach(constant.Descriptor()));
  std::ranges::fill(own.words, 1);
  const std::pair<QueueRequest, QueueStatus> cases[] = {
      {{kWrite, kOwn.At(1), kPeers, kBytes}, QueueStatus::kLocalAccess},
      {{kWrite, kPeers, kPeers, 8}, QueueStatus::kLocalAccess},
      {{kWrite, AgentQueue::Local(2), kPeers, 8}, QueueStatus::kLocalAccess},
      {{kRead, AgentQueue::Local(1), kPeers, 8}, QueueStatus::kLocalAccess},
      {{kWrite, kOwn, kPeers.At(-1), 8}, QueueStatus::kRemoteAccess},
      {{kWrite, kOwn, kOwn, 8}, QueueStatus::kRemoteAccess},
      {{kFetchAdd, kOwn, kPeers.At(kBytes), 8, 1}, QueueStatus::kRemoteAccess},
      {{kWriteInline, {}, AgentQueue::Remote(1), 8, 1}, QueueStatus::kRemoteAccess},
      {{kSend, kOwn, {}, 8}, QueueStatus::kBadRequest}};
  for (const auto& [request, status] : cases) {
    ASSERT_OK_AND_ASSIGN(const AgentQueue queue,
                         AgentQueue::Create({&own.region, &own_constant}, {&open, &closed}));
    EXPECT_EQ(Execute(queue, request), status);
    EXPECT_THAT(std::string(queue.status().message()), ::testing::HasSubstr("agent 'peer'"));
  }
  EXPECT_THAT(peer.First(kWords), Each(0));
}

TEST_P(AgentQueueTest, ARequestThatOverlapsItselfIsRefused) {
  own.words[0] = 1;
  const AgentQueue queue = own.QueueTo(own);
  EXPECT_EQ(Execute(queue, {kWrite, kOwn, kPeers.At(8), 8}), QueueStatus::kOk);
  EXPECT_EQ(Execute(queue, {kWrite, kOwn, kPeers.At(8), 16}), QueueStatus::kBadRequest);
  EXPECT_TRUE(Refused(queue.status(), "source and destination overlap"));
  EXPECT_THAT(own.First(3), ElementsAre(1, 1, 0));
}

TEST_P(AgentQueueTest, ItKeepsAllocatedMemoryWhoseRegionIsDropped) {
  peer.words[0] = 7;
  const AgentQueue queue = [&] {
    const LocalRegion local = own.agent.Allocate(8).value();
    const RemoteRegion remote = own.agent.Attach(peer.region.Descriptor()).value();
    return AgentQueue::Create({&local}, {&remote}).value();
  }();
  EXPECT_EQ(Execute(queue, {kRead, kOwn, kPeers, 8}), QueueStatus::kOk);
  EXPECT_EQ(Execute(queue, {kWrite, kOwn, kPeers.At(8), 8}), QueueStatus::kOk);
  EXPECT_EQ(peer.words[1], 7);
}

TEST_P(AgentQueueTest, NothingLandsInARegionThatWasTakenBack) {
  own.words[0] = 1;
  const AgentQueue queue = own.QueueTo(peer);
  ASSERT_OK(peer.region.Deregister());
  EXPECT_EQ(Execute(queue, {kWrite, kOwn, kPeers, 8}), QueueStatus::kRemoteAccess);
  EXPECT_EQ(peer.words[0], 0);
}

TEST_P(AgentQueueTest, NothingLandsInALocalRegionThatWasTakenBack) {
  peer.words[0] = 1;
  const AgentQueue queue = own.QueueTo(peer);
  ASSERT_OK(own.region.Deregister());
  EXPECT_EQ(Execute(queue, {kFetchAdd, kOwn, kPeers, 8, 1}), QueueStatus::kLocalAccess);
  EXPECT_EQ(own.words[0], 0);
}

TEST_P(AgentQueueTest, AWaitEndsAtItsDeadlineOrWhenThePeerGoes) {
  const AgentQueue brief = own.QueueTo(peer, {.timeout = absl::Milliseconds(20)});
  EXPECT_EQ(WaitForSignal<kProxy>(brief.view(), own.words.data(), 1), QueueStatus::kTimeout);
  const AgentQueue queue = own.QueueTo(peer);
  ASSERT_OK(peer.agent.Close());
  EXPECT_EQ(WaitForSignal<kProxy>(queue.view(), own.words.data(), 1), QueueStatus::kPeerLost);
  EXPECT_TRUE(Fails(queue.status(), Code::kUnavailable, "agent 'peer'"));
}

TEST_P(AgentQueueTest, AnAbortEndsAStreamOfRequests) {
  const AgentQueue queue = own.QueueTo(peer, {.depth = 4});
  const std::jthread kernel([&] {
    while (PostWrite<kProxy>(queue.view(), kOwn, kPeers, kBytes)) {
    }
  });
  std::this_thread::sleep_for(std::chrono::milliseconds(5));
  queue.Abort();
  EXPECT_EQ(queue.status().code(), Code::kAborted);
}

TEST_P(AgentQueueTest, BadArgumentsAreNamed) {
  ASSERT_OK_AND_ASSIGN(const RemoteRegion remote, own.agent.Attach(peer.region.Descriptor()));
  ASSERT_OK_AND_ASSIGN(const RemoteRegion back, peer.agent.Attach(own.region.Descriptor()));
  EXPECT_TRUE(Refused(AgentQueue::Create({&own.region}, {}), "needs a remote region"));
  EXPECT_TRUE(Refused(AgentQueue::Create({}, {nullptr}), "remote region 0 is null"));
  EXPECT_TRUE(Refused(AgentQueue::Create({}, {&remote, &back}), "remote region 1"));
  EXPECT_TRUE(Refused(AgentQueue::Create({&peer.region}, {&remote}), "local region 0"));
  EXPECT_TRUE(Refused(AgentQueue::Create({}, {&remote}, {.depth = 0}), "depth"));
}

}  // namespace
}  // namespace mori::testing

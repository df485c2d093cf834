// Agents in other processes, which are stopped, killed and restarted.
#include <sys/resource.h>

#include <future>

#include "mori/device/device.h"
#include "mori/kernels/worker.h"
#include "tests/support/flags.h"
#include "tests/transfers/child.h"
#include "tests/transfers/resources.h"

namespace mori::testing {
namespace {

using enum absl::StatusCode;
using ::testing::HasSubstr;
constexpr int64_t kBytes = ChildOptions().bytes;

struct Case {
  const char* name;
  LinkKind kind;
  ChildOptions child;
};
constexpr int kHostCases = 3;
constexpr Case kCases[] = {{"shared_memory", LinkKind::kMapped, {"cpu", true}},
                           {"cross_memory", LinkKind::kCrossMemory},
                           {"tcp", LinkKind::kTcp, {.link = LinkChoice::kTcp}},
                           {"cuda_handles", LinkKind::kMapped, {"cuda"}},
                           {"cuda_segments", LinkKind::kMapped, {"cuda", true}},
                           {"hip_handles", LinkKind::kMapped, {"hip"}}};

class ProcessTest : public ::testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    const absl::StatusOr<Device*> opened = Device::Open(own().child.device);
    if (!opened.ok() && !TheFlags().require_gpu) GTEST_SKIP() << opened.status();
    ASSERT_OK_AND_ASSIGN(device_, opened);
    ASSERT_OK_AND_ASSIGN(local_, agent_.Allocate(kBytes, {device_}));
  }
  static const Case& own() { return kCases[GetParam()]; }

  // Reads a child's region, and returns which region the bytes are from, or the error.
  std::string Fetch(const RemoteRegion& remote) const {
    std::string bytes(kBytes, 0);
    EXPECT_OK(device_->Copy(local_->data(), bytes.data(), kBytes, nullptr));
    EXPECT_OK(device_->Synchronize(nullptr));
    const int64_t zero = 0;
    const absl::Status status =
        Done(agent_.Read({&*local_, &remote, {&zero, 1}, {&zero, 1}, {&kBytes, 1}}));
    if (!status.ok()) return status.ToString();
    EXPECT_OK(device_->Copy(bytes.data(), local_->data(), kBytes, nullptr));
    EXPECT_OK(device_->Synchronize(nullptr));
    static const std::string kContents[] = {Child::Contents(0, kBytes), Child::Contents(1, kBytes)};
    return bytes == kContents[0] ? "first" : bytes == kContents[1] ? "other" : "wrong bytes";
  }

  Device* device_ = nullptr;
  Agent agent_ = Agent::Create("parent").value();
  std::optional<LocalRegion> local_;
};
INSTANTIATE_TEST_SUITE_P(, ProcessTest, ::testing::Range<int>(0, std::size(kCases)),
                         [](const auto& info) { return kCases[info.param].name; });

TEST_P(ProcessTest, TwoRegionsOfOneAllocationAreReadAlsoAfterTheFirstHasGone) {
  Child child(own().child, agent_, "server");
  const RemoteRegion first = agent_.Attach(child.descriptors[0]).value();
  const RemoteRegion other = agent_.Attach(child.descriptors[1]).value();
  EXPECT_EQ(Fetch(first) + Fetch(other), "firstother");
  EXPECT_EQ(child.Deregister(), "OK");
  EXPECT_THAT(Fetch(first), HasSubstr("deregistered"));
  EXPECT_EQ(Fetch(other), "other");
  EXPECT_EQ(agent_.LinkBetween(*local_, other).value(), own().kind);
}

TEST_P(ProcessTest, APeerIsKilledInATransferAndComesBackOnItsAddress) {
  Child victim(own().child, agent_, "server");
  const Child bystander(own().child, agent_, "bystander");
  const RemoteRegion undisturbed = agent_.Attach(bystander.descriptors[0]).value();
  const RemoteRegion doomed = agent_.Attach(victim.descriptors[0]).value();
  // The write has terabytes, so it is under way when the victim is killed.
  const std::vector<int64_t> zeros(1'000'000);
  const auto transfer = agent_.Write({&*local_, &doomed, zeros, zeros, {&kBytes, 1}});
  EXPECT_FALSE(transfer->Wait(absl::Milliseconds(30)).value());
  victim.Kill();
  EXPECT_TRUE(Fails(transfer->Wait(absl::Seconds(2)), kUnavailable, "peer 'server': "));
  const std::vector<LostPeer> lost = agent_.LostPeers(absl::Seconds(2)).value();
  ASSERT_EQ(lost.size(), 1);
  EXPECT_EQ(lost[0].peer, "server");
  EXPECT_EQ(Fetch(undisturbed), "first");

  const Child again(own().child, agent_, "server", victim.address);
  EXPECT_TRUE(Fails(agent_.Attach(victim.descriptors[1]), kPermissionDenied,
                    "after a restart, get a new one"));
  EXPECT_THAT(Fetch(doomed), ::testing::StartsWith("UNAVAILABLE"));
  EXPECT_EQ(Fetch(agent_.Attach(again.descriptors[1]).value()), "other");
  EXPECT_TRUE(agent_.LostPeers(absl::ZeroDuration()).value().empty());
}

TEST(StoppedPeerTest, CanBeCancelledOnAndTimesOut) {
  const Holder parent("parent", kBytes, {.timeout = absl::Seconds(3)});
  const Child child(kCases[2].child, parent.agent, "server");
  const RemoteRegion remote = parent.agent.Attach(child.descriptors[0]).value();
  child.Stop();
  const auto cancelled = Write(parent.agent, parent.region, remote, 0, kBytes);
  const auto late = Write(parent.agent, parent.region, remote, 0, kBytes);
  EXPECT_FALSE(cancelled->Wait(absl::Milliseconds(50)).value());
  cancelled->Cancel();
  EXPECT_TRUE(Fails(cancelled->Poll(), kCancelled, "peer 'server'"));
  EXPECT_TRUE(Fails(Done(late), kDeadlineExceeded, "peer 'server': no byte has moved for 3s"));
}

TEST(StoppedPeerTest, IsOwedNoMoreThan64MiBOfNotifications) {
  const Holder parent("parent", 8);
  const Child child({.allocated = true, .bytes = 8}, parent.agent, "server");
  const RemoteRegion remote = parent.agent.Attach(child.descriptors[0]).value();
  child.Stop();
  const PostOptions options{.notify = std::string(1 << 20, 'n')};
  for (int i = 0; i < 64; ++i)
    ASSERT_FALSE(Write(parent.agent, parent.region, remote, 0, 8, options)->Poll().value());
  EXPECT_TRUE(Fails(Done(Write(parent.agent, parent.region, remote, 0, 8, options)),
                    kResourceExhausted, "'server': it has not kept up"));
  EXPECT_TRUE(parent.agent.LostPeers(absl::ZeroDuration()).value().empty());
  EXPECT_OK(parent.agent.Close());
}

TEST(StoppedPeerTest, HasNoNotificationSoNoneSucceeds) {
  const Holder parent("parent", 8, {.timeout = absl::Seconds(3)});
  const Child child({.allocated = true, .bytes = 8}, parent.agent, "server");
  const RemoteRegion remote = parent.agent.Attach(child.descriptors[0]).value();
  child.Stop();
  const auto cancelled = Write(parent.agent, parent.region, remote, 0, 8, {.notify = "one"});
  const auto late = Write(parent.agent, parent.region, remote, 0, 8, {.notify = "two"});
  cancelled->Cancel();
  EXPECT_TRUE(Fails(parent.agent.Notify("server", "three"), kDeadlineExceeded,
                    "peer 'server': it has not confirmed a notification for 3s"));
  EXPECT_TRUE(Fails(Done(cancelled), kCancelled, "may still arrive"));
  EXPECT_TRUE(Fails(Done(late), kDeadlineExceeded, "has not confirmed"));
}

// A thread that dialled in its turn would find the peer running again.
TEST(StoppedPeerTest, FailsAllThreadsThatAreConnectingAtOneTimeoutAndHoldsUpNoOtherPeer) {
  const Holder parent("parent", 8, {.timeout = absl::Seconds(3)});
  const Holder other("other", 8);
  const Child child({.bytes = 8}, parent.agent, "server");
  child.Stop();
  const auto attach = [&] {
    absl::Status status = parent.agent.Attach(child.descriptors[0]).status();
    child.Continue();
    return status;
  };
  std::future<absl::Status> attempts[] = {std::async(std::launch::async, attach),
                                          std::async(std::launch::async, attach)};
  EXPECT_OK(parent.agent.Attach(other.region.Descriptor()));
  EXPECT_EQ(attempts[0].wait_for(std::chrono::seconds(0)), std::future_status::timeout);
  for (auto& attempt : attempts)
    EXPECT_TRUE(Fails(attempt.get(), kDeadlineExceeded, "no answer came in time"));
}

TEST(DescriptorTest, ARemoteRegionHasNoneAndIsUnmappedWhenItAndItsTransfersHaveGone) {
  const Holder parent("parent", kBytes);
  const Child child({.allocated = true}, parent.agent, "server");
  const RemoteRegion kept = parent.agent.Attach(child.descriptors[0]).value();
  const int64_t descriptors = OpenDescriptors();
  const int64_t mappings = SharedMappings();
  absl::StatusOr<Transfer> transfer;
  {
    const RemoteRegion remote = parent.agent.Attach(child.descriptors[1]).value();
    EXPECT_EQ(std::pair(OpenDescriptors(), SharedMappings()), std::pair(descriptors, mappings + 1));
    transfer = Write(parent.agent, parent.region, remote, 0, kBytes);
  }
  EXPECT_OK(Done(transfer));
  EXPECT_TRUE(Eventually([&] { return SharedMappings() == mappings; }));
}

TEST(DescriptorTest, RunningOutFailsOneAttachAndBlamesNobody) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "the check of virtual calls needs descriptors of its own";
#endif
  const Holder parent("parent", 8);
  Child child({.allocated = true, .bytes = 8}, parent.agent, "server");
  const RemoteRegion kept = parent.agent.Attach(child.descriptors[1]).value();
  rlimit limit{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &limit), 0);
  const rlimit low{static_cast<rlim_t>(OpenDescriptors() + 20), limit.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &low), 0);
  std::vector<Fd> taken;
  while (taken.emplace_back(dup(STDOUT_FILENO)).valid()) {
  }
  const absl::Status attached = parent.agent.Attach(child.descriptors[0]).status();
  const absl::Status written = Done(Write(parent.agent, parent.region, kept, 0, 8));
  taken.clear();
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
  EXPECT_TRUE(Fails(attached, kResourceExhausted, "this process has no file descriptor left"));
  EXPECT_THAT(std::string(attached.message()), ::testing::Not(HasSubstr("server")));
  EXPECT_OK(written);
  EXPECT_OK(parent.agent.Attach(child.descriptors[0]));
  EXPECT_EQ(child.Deregister(), "OK");
  EXPECT_OK(Done(Write(parent.agent, parent.region, kept, 0, 8)));
  EXPECT_TRUE(parent.agent.LostPeers(absl::ZeroDuration()).value().empty());
}

// The child writes, and this process takes its memory back.
class InitiatorTest : public ::testing::TestWithParam<int> {
 protected:
  static constexpr int64_t kRegionBytes = 2 << 20;
  static const Case& own() { return kCases[GetParam()]; }
  static ChildOptions Options() { return {.link = own().child.link, .bytes = kRegionBytes}; }

  LocalRegion Flooded() {
    LocalRegion region = (own().child.allocated ? agent_.Allocate(kRegionBytes)
                                                : agent_.Register(memory_.data(), kRegionBytes))
                             .value();
    EXPECT_EQ(child_.Flood(region), LinkName(own().kind));
    return region;
  }

  std::string memory_ = std::string(kRegionBytes, 0);
  Agent agent_ = Agent::Create("parent", {.timeout = absl::Seconds(2)}).value();
  Child child_{Options(), agent_, "writer"};
};
INSTANTIATE_TEST_SUITE_P(, InitiatorTest, ::testing::Range(0, kHostCases),
                         [](const auto& info) { return kCases[info.param].name; });

TEST_P(InitiatorTest, OneThatIsKilledIsReportedAndHoldsNothing) {
  const LocalRegion region = Flooded();
  child_.Stop();
  child_.Kill();
  const std::vector<LostPeer> lost = agent_.LostPeers(absl::Seconds(2)).value();
  ASSERT_EQ(lost.size(), 1);
  EXPECT_TRUE(Fails(lost[0].reason, kUnavailable, "peer 'writer': "));
  EXPECT_FALSE(IsClear(region));
  Clear(region);
  EXPECT_OK(agent_.Revoke("writer"));
  EXPECT_OK(region.Deregister());
  EXPECT_TRUE(IsClear(region));
}

// A peer that copies is nearly always stopped in a copy, but can be between two.
constexpr int kTries = 20;

TEST_P(InitiatorTest, DeregisteringWaitsForOneThatIsStoppedOnlyInItsOwnCopy) {
  const bool copies = own().kind != LinkKind::kTcp;
  bool waited = false;
  for (int i = 0; i < (copies ? kTries : 1) && !waited; ++i) {
    const LocalRegion region = Flooded();
    child_.Stop();
    auto taken_back = std::async(std::launch::async, [&] {
      EXPECT_OK(region.Deregister());
      Clear(region);
    });
    waited = taken_back.wait_for(std::chrono::milliseconds(copies ? 100 : 4000)) !=
             std::future_status::ready;
    child_.Continue();
    taken_back.get();
    EXPECT_THAT(child_.Hear(), HasSubstr("deregistered"));
    EXPECT_TRUE(IsClear(region));
  }
  EXPECT_EQ(waited, copies);
}

TEST_P(InitiatorTest, RevokingTimesOutOnOneThatIsStoppedOnlyInItsOwnCopy) {
  const bool copies = own().kind != LinkKind::kTcp;
  absl::Status first;
  for (int i = 0; i < (copies ? kTries : 1) && first.ok(); ++i) {
    const LocalRegion region = Flooded();
    child_.Stop();
    first = agent_.Revoke("writer");
    if (!first.ok()) {
      EXPECT_OK(agent_.Allocate(8)->Deregister());  // which the peer has never had
      child_.Continue();
      EXPECT_THAT(child_.Hear(), HasSubstr("revoked"));
      EXPECT_TRUE(Fails(first, kDeadlineExceeded, "'writer': it is in the middle of a copy"));
      EXPECT_OK(agent_.Revoke("writer"));
      continue;
    }
    Clear(region);
    child_.Continue();
    EXPECT_THAT(child_.Hear(), HasSubstr("'parent': "));
    EXPECT_TRUE(IsClear(region));
  }
  EXPECT_EQ(first.ok(), !copies);
}

}  // namespace
}  // namespace mori::testing

// Making and connecting endpoints, and what is refused there.
#include "mori/queue/context.h"

#include "mori/base/tests/surroundings.h"
#include "mori/queue/device.h"
#include "mori/queue/proxy/handle.h"
#include "mori/queue/proxy/verbs_carrier.h"
#include "mori/queue/tests/endpoint_factory.h"
#include "mori/verbs/tests/fake_nic.h"
#include "tests/support/lane_device.h"
#include "tests/support/matchers.h"

namespace mori::testing {
namespace {

using Code = absl::StatusCode;
constexpr ProviderType kProxy = ProviderType::kProxy;

TEST(QueueContextTest, TheSelfTestPassesOverTcp) {
  EXPECT_OK(QueueContext::WithoutNic().SelfTest());
}

TEST(QueueContextTest, OverTcpARequestWithinARegionGivesTheRightBytesOrIsRefused) {
  constexpr int64_t kBytes = 1 << 20;
  const QueueContext context = QueueContext::WithoutNic();
  std::string memory(kBytes + 1, 0);
  for (int64_t i = 0; i <= kBytes; ++i) memory[i] = static_cast<char>(i % 251);
  ASSERT_OK_AND_ASSIGN(const QueueRegion region, context.Register(memory.data(), kBytes + 1));
  for (const QueueOp op : {QueueOp::kWrite, QueueOp::kRead}) {
    ASSERT_OK_AND_ASSIGN(const QueueEndpoint one, context.CreateEndpoint());
    ASSERT_OK_AND_ASSIGN(const QueueEndpoint other, context.CreateEndpoint());
    ASSERT_OK(one.Connect(other.Handle()));
    const auto move = [&](int64_t from, int64_t to) {
      if (op == QueueOp::kRead) std::swap(from, to);
      const QueueRequest request{op, region.local.At(from), region.remote.At(to), kBytes};
      return PollCq<kProxy>(one.view(), PostRequest<kProxy>(one.view(), request));
    };
    const std::string expected = memory.substr(1) + memory.back();
    EXPECT_EQ(move(1, 0), QueueStatus::kOk);
    EXPECT_EQ(move(0, 1), QueueStatus::kBadRequest);
    EXPECT_TRUE(Refused(one.status(), "source and destination overlap"));
    EXPECT_TRUE(memory == expected);
  }
}

TEST(QueueContextTest, BadOptionsAreNamed) {
  const QueueContext context = QueueContext::WithoutNic();
  EXPECT_TRUE(Refused(context.CreateEndpoint({.send_depth = 0}), "send_depth"));
  EXPECT_TRUE(Refused(context.CreateEndpoint({.receive_depth = 16385}), "receive_depth"));
  EXPECT_TRUE(Refused(context.CreateEndpoint({.timeout = -absl::Seconds(1)}), "timeout"));
  EXPECT_TRUE(Refused(context.CreateEndpoint({.listen = "127.0.0.1:port"}), "127.0.0.1:port"));
  EXPECT_TRUE(Refused(context.Register(nullptr, 8), "null"));
  EXPECT_TRUE(Refused(context.Register(&context, -1), "bytes"));
}

TEST(QueueContextTest, AnEndpointConnectsOnceAndOnlyWithItsPeersToken) {
  const QueueContext context = QueueContext::WithoutNic();
  ASSERT_OK_AND_ASSIGN(const QueueEndpoint one, context.CreateEndpoint());
  ASSERT_OK_AND_ASSIGN(const QueueEndpoint other, context.CreateEndpoint());
  std::string handle = other.Handle();
  EXPECT_TRUE(Refused(one.Connect("nonsense"), "handle"));
  EXPECT_TRUE(Refused(one.Connect(handle.substr(0, handle.size() - 1)), "cut short"));
  queue::NetHandle on_a_nic = queue::NetHandle::Parse(handle).value();
  on_a_nic.transport = Transport::kLibfabric;
  EXPECT_TRUE(
      Fails(one.Connect(on_a_nic.Serialize()), Code::kFailedPrecondition, "uses libfabric"));
  handle.back() ^= 1;
  EXPECT_TRUE(Fails(one.Connect(handle), Code::kPermissionDenied, "token"));
  EXPECT_OK(one.Connect(other.Handle()));
  EXPECT_TRUE(Fails(one.Connect(other.Handle()), Code::kFailedPrecondition, "already"));
}

TEST(QueueContextTest, ARequestNeedsAConnection) {
  ASSERT_OK_AND_ASSIGN(const QueueEndpoint alone, QueueContext::WithoutNic().CreateEndpoint());
  EXPECT_EQ(PollCq<kProxy>(alone.view(), PostSend<kProxy>(alone.view(), {}, 0)),
            QueueStatus::kBadRequest);
  EXPECT_TRUE(Refused(alone.status(), "not connected"));
}

TEST(QueueContextTest, AWaitForASignalEndsWhenThePeerGoes) {
  const QueueContext context = QueueContext::WithoutNic();
  ASSERT_OK_AND_ASSIGN(const QueueEndpoint one, context.CreateEndpoint());
  ASSERT_OK(one.Connect(context.CreateEndpoint()->Handle()));
  const uint64_t word = 0;
  EXPECT_EQ(WaitForSignal<kProxy>(one.view(), &word, 1), QueueStatus::kPeerLost);
  EXPECT_TRUE(Fails(one.status(), Code::kUnavailable, "the endpoint at '127.0.0.1:"));
}

TEST(QueueContextTest, AReadFailsWhoseRegionIsDroppedUnderIt) {
  const QueueContext context = QueueContext::WithoutNic();
  uint64_t words[] = {1, 2, 3};
  ASSERT_OK_AND_ASSIGN(QueueRegion own, context.Register(words, 8));
  ASSERT_OK_AND_ASSIGN(const QueueRegion peers, context.Register(words + 1, 16));
  ASSERT_OK_AND_ASSIGN(const QueueEndpoint one, context.CreateEndpoint());
  ASSERT_OK_AND_ASSIGN(const QueueEndpoint other, context.CreateEndpoint());
  ASSERT_OK(one.Connect(other.Handle()));
  // The send holds the read up at the peer.
  const QueueRequest requests[] = {{QueueOp::kWriteInline, {}, peers.remote.At(8), 8, 4},
                                   {QueueOp::kSend},
                                   {QueueOp::kRead, own.local, peers.remote, 8}};
  for (const QueueRequest& request : requests) PostRequest<kProxy>(one.view(), request);
  ASSERT_EQ(PollCq<kProxy>(one.view(), SendTicket{1}), QueueStatus::kOk);
  ASSERT_OK(context.Deregister(own));
  PostRecv<kProxy>(other.view(), {}, 0);
  EXPECT_EQ(PollCq<kProxy>(one.view(), SendTicket{3}), QueueStatus::kLocalAccess);
  EXPECT_EQ(words[0], 1);
}

TEST(QueueContextTest, LibfabricIsNotTakenAsVerbsOrTcp) {
  const ScopedVariables variables({{"MORI_TRANSPORT", "libfabric"}});
  const absl::StatusOr<QueueContext> context = QueueContext::CreateNear(**Device::Open("cpu"));
  EXPECT_THAT(context.ok() ? context->link() : std::string(context.status().message()),
              ::testing::HasSubstr("libfabric"));
}

TEST(QueueContextTest, AGpuThatReachesAnotherMachineByTcpSaysSoOnce) {
  CapturedLog log;
  static int runs = 0;  // a process gives each warning once, also with --gtest_repeat
  const std::string why = absl::StrCat("cable ", ++runs, " is out");
  const auto factory = NewProxyFactory({.why_no_nic = why}, {});
  const auto connect = [&](int side, Device& device, const char* node) {
    const QueueEndpointOptions options{.on_gpu = &device, .timeout = absl::Seconds(30)};
    ASSERT_OK_AND_ASSIGN(const QueueEndpoint one, factory->CreateEndpoint(side, options));
    ASSERT_OK_AND_ASSIGN(const QueueEndpoint other, factory->CreateEndpoint(1, options));
    queue::NetHandle handle = queue::NetHandle::Parse(other.Handle()).value();
    handle.node += node;
    ASSERT_OK(one.Connect(handle.Serialize()));
  };
  connect(0, **Device::Open("cpu"), "far");
  connect(0, LaneDevice(32), "");
  connect(1, LaneDevice(32), "far");  // this side has asked for TCP
  EXPECT_THAT(log.Take(), ::testing::IsEmpty());
  connect(0, LaneDevice(32), "far");
  connect(0, LaneDevice(32), "farther");
  EXPECT_THAT(log.Take(), ::testing::ElementsAre(::testing::EndsWith("by TCP: " + why)));
}

TEST(QueueContextTest, OverVerbsFewRequestsAreSignaled) {
  FakeNic nic;
  const RdmaDeviceContext device =
      nic.Open()->FindRdmaDevice("fake0")->CreateRdmaDeviceContext().value();
  const auto carrier = queue::NewVerbsCarrier(device, device.CreateRdmaEndpoint().value());
  ASSERT_OK(carrier->Connect(carrier->Handle()));
  std::vector<int> signaled;
  int posted = 0;
  nic.on_send = [&](const ibv_send_wr& work) {
    ++posted;
    if ((work.send_flags & IBV_SEND_SIGNALED) != 0) signaled.push_back(posted);
    return 0;
  };
  std::vector<QueueRequest> requests(40, {QueueOp::kWrite, {64, 1}, {64, 2}, 16});
  requests[4].op = QueueOp::kSend;
  queue::Report report;
  carrier->Start(requests, report);
  carrier->Poll(report);
  EXPECT_THAT(signaled, ::testing::ElementsAre(4, 5, 32, 40));
  EXPECT_EQ(report.sends, 40);
}

TEST(QueueContextTest, ANicsRefusalToDeregisterIsReported) {
  FakeNic nic;
  const QueueContext context =
      QueueContext::On(nic.Open()->FindRdmaDevice("fake0")->CreateRdmaDeviceContext().value());
  uint64_t word = 0;
  const int objects = nic.objects;
  ASSERT_OK_AND_ASSIGN(QueueRegion region, context.Register(&word, 8));
  QueueRegion copy = region;
  EXPECT_TRUE(Fails(context.Deregister(region), Code::kFailedPrecondition, "other copies"));
  copy = {};
  const auto works = std::exchange(nic.library.dereg_mr, [](ibv_mr*) { return EBUSY; });
  EXPECT_FALSE(context.Deregister(region).ok());
  EXPECT_EQ(nic.objects, objects + 1);
  nic.library.dereg_mr = works;
  EXPECT_OK(context.Deregister(region));
  EXPECT_EQ(nic.objects, objects);
}

TEST(QueueContextTest, DirectQueuesNeverFallBack) {
  EXPECT_TRUE(Fails(QueueContext::WithoutNic().CreateEndpoint({.direct = true}),
                    Code::kUnimplemented, "need an RDMA device"));
  for (const auto& [vendor, why] :
       {std::pair(0x14e4, "install Broadcom's own libbnxt_re"), {0x8086, "no mlx5"}}) {
    FakeNic nic;
    nic.devices[0].limits.vendor_id = vendor;
    const QueueContext context =
        QueueContext::On(nic.Open()->FindRdmaDevice("fake0")->CreateRdmaDeviceContext().value());
    EXPECT_TRUE(Fails(context.CreateEndpoint({.direct = true}), Code::kUnimplemented, why));
  }
}

}  // namespace
}  // namespace mori::testing

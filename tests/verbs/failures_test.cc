// Mistakes, peers that fail, and the ends of objects.
#include <algorithm>
#include <random>
#include <thread>

#include "absl/time/clock.h"
#include "mori/base/interrupt.h"
#include "tests/verbs/soft_roce.h"

namespace mori::testing {
namespace {

using enum RdmaOp;
using enum absl::StatusCode;

TEST(FailuresTest, ABadRequestIsRefusedWithItsWholeBatch) {
  ConnectedPair pair(100);
  const Side& a = pair.a;
  const Side& b = pair.b;
  const std::string before = b.memory;
  const auto post = [&](const RdmaRequest& bad) {
    const RdmaRequest batch[] = {a.Request(kWrite, 0, 0, 100), bad};
    return a.end.Post(batch);
  };
  EXPECT_TRUE(Refused(post({}), "request 1: op is 0"));
  EXPECT_TRUE(Refused(post(a.Request(kWrite, 0, 1, 100)),
                      "100 bytes at offset 1 leave the remote region, which has 100"));
  EXPECT_TRUE(Refused(post(a.Request(kRead, 1, 0, 100)), "leave the local region"));
  EXPECT_TRUE(Refused(post(a.Request(kRead, -1, 0, 1)), "offset -1"));
  EXPECT_TRUE(Refused(post(a.Request(kWrite, 0, INT64_MAX, INT64_MAX)), "leave the remote"));
  EXPECT_TRUE(Refused(post(a.Request(kWrite, 0, 0, -1)), "negative"));
  EXPECT_TRUE(Refused(post(a.Request(kFetchAdd, 0, 4, 8)), "at a multiple of 8"));
  EXPECT_TRUE(Refused(post({kWrite, a.region.At(0), {}, 1}), "no remote region"));
  EXPECT_TRUE(Refused(post({kSend, a.region.At(0), a.peer.At(0), 1}), "a send has no remote"));
  EXPECT_TRUE(Refused(post({kWrite, b.region.At(0), a.peer.At(0), 1}), "another device context"));
  EXPECT_TRUE(Refused(post({.op = kSend, .bytes = 5000, .inline_data = ""}),
                      "with inline data, bytes is 5000"));
  EXPECT_TRUE(Refused(post({.op = kReceive, .inline_data = ""}), "cannot have inline data"));
  EXPECT_TRUE(Refused(b.context.ConnectEndpoint(a.end, b.end.handle()), "another device context"));
  EXPECT_TRUE(
      Fails(a.context.ConnectEndpoint(a.end, b.end.handle()), kFailedPrecondition, "already"));
  EXPECT_TRUE(Fails(a.context.CreateRdmaEndpoint()->Post({.op = kSend}), kFailedPrecondition,
                    "not connected"));
  EXPECT_TRUE(Refused(a.context.CreateRdmaEndpoint({.send_depth = 0}), "send_depth is 0"));
  EXPECT_TRUE(a.Idle() && b.memory == before);
  EXPECT_OK(a.end.Execute(a.Request(kWrite, 0, 0, 100)));
}

TEST(FailuresTest, AccessRightsHold) {
  auto [a, b] = ConnectedPair(100);
  static constexpr char kConstant[] = "in a page that is read-only";
  EXPECT_TRUE(Refused(b.context.RegisterRdmaMemoryRegion(kConstant, 8), "need read-only access"));
  const auto constant =
      b.context.RegisterRdmaMemoryRegion(kConstant, 8, {RdmaAccess::kReadOnly}).value();
  const auto own =
      b.context.RegisterRdmaMemoryRegion(b.memory.data(), 8, {RdmaAccess::kLocal}).value();
  const auto request = [&, &a = a](RdmaOp op, const std::string& descriptor) {
    return a.end.Execute({op, a.region.At(0), RdmaRemoteRegion::Parse(descriptor)->At(0), 8});
  };
  EXPECT_OK(request(kRead, constant.Descriptor()));
  EXPECT_EQ(a.memory.substr(0, 8), "in a pag");
  EXPECT_TRUE(Fails(request(kWrite, constant.Descriptor()), kPermissionDenied,
                    "remote region is read-only"));
  EXPECT_TRUE(Fails(request(kRead, own.Descriptor()), kPermissionDenied, "not open to peers"));
  EXPECT_TRUE(Fails(b.end.Post({kReceive, constant.At(0), {}, 8}), kPermissionDenied,
                    "local region is read-only"));
  // The owner's NIC has the last word.
  std::string altered = own.Descriptor();
  altered[23] = altered[31] = 1;
  const std::string before = b.memory;
  EXPECT_TRUE(Fails(request(kWrite, altered), kPermissionDenied, "remote access error"));
  EXPECT_EQ(b.memory, before);
}

TEST(FailuresTest, AfterDeregisteringAWriteFailsAndSoDoesEveryLaterRequest) {
  auto [a, b] = ConnectedPair(100, {.send_depth = 8, .receive_depth = 2});
  const std::string before = b.memory;
  ASSERT_OK(b.context.DeregisterRdmaMemoryRegion(b.region));
  EXPECT_EQ(b.region.size(), 0);
  std::vector<RdmaRequest> batch(50, a.Request(kWrite, 0, 0, 100));
  for (int id = 0; id < 50; ++id) {
    if (id >= 45) batch[id] = {.op = kReceive};
    batch[id].id = id;
    batch[id].signaled = false;
  }
  ASSERT_OK(a.end.Post(batch));
  uint64_t next[] = {0, 45};
  for (int i = 0; i < 50; ++i) {
    const RdmaCompletion got = a.Next();
    ASSERT_EQ(got.id, next[got.op == kReceive ? 1 : 0]++);
    ASSERT_TRUE(Fails(got.status, kPermissionDenied,
                      "rxe1:1' at 192.0.2.2 failed: remote access error (vendor code 0). Most "
                      "likely the peer has deregistered"));
    EXPECT_THAT(
        std::string(got.status.message()),
        ::testing::HasSubstr(got.id == 0 ? "the write of 100 bytes to endpoint" : "was abandoned"));
  }
  EXPECT_TRUE(Fails(a.end.Post(batch[0]), kPermissionDenied, "deregistered"));
  EXPECT_TRUE(a.Idle() && b.memory == before);
}

TEST(FailuresTest, AnEndpointThatHasRefusedARequestFailsItsLaterReceives) {
  for (const bool asks : {false, true}) {
    auto [a, b] = ConnectedPair(100);
    b.region = {};
    EXPECT_FALSE(a.end.Execute(a.Request(kWrite, 0, 0, 1)).ok());
    if (!asks) {
      ASSERT_OK(b.end.Post({.op = kReceive}));
    }
    EXPECT_TRUE(Fails(asks ? b.end.status() : b.Next().status, kUnavailable, "was refused"));
  }
}

TEST(FailuresTest, AReceiveThatIsTooShortFailsBothSides) {
  auto [a, b] = ConnectedPair(100);
  const std::string before = b.memory;
  ASSERT_OK(b.end.Post(b.Request(kReceive, 0, 0, 10)));
  EXPECT_TRUE(Fails(a.end.Execute(a.Request(kSend, 0, 0, 11)), kFailedPrecondition,
                    "receive is too short"));
  EXPECT_TRUE(Fails(b.Next().status, kFailedPrecondition, "longer than the receive"));
  EXPECT_EQ(b.memory.substr(10), before.substr(10));
}

TEST(FailuresTest, APeerThatHasGoneIsNamed) {
  Side a(OpenSoftRoce(0), 100);
  {
    Side b(OpenSoftRoce(1), 100);
    Connect(a, b);
  }
  EXPECT_TRUE(Fails(a.end.Execute(a.Request(kRead, 0, 0, 1)), kUnavailable,
                    "at 192.0.2.2 failed: transport retry counter exceeded (vendor code 0). Most "
                    "likely the peer has ended"));
}

TEST(FailuresTest, APeerThatPostsNoReceiveEndsAFullQueuesWait) {
  auto [a, b] = ConnectedPair(100, {.send_depth = 2, .timeout = absl::Milliseconds(300)});
  ASSERT_OK(a.end.Post(std::vector<RdmaRequest>(5, {.op = kSend})));
  for (int i = 0; i < 5; ++i)
    EXPECT_TRUE(Fails(a.Next().status, kDeadlineExceeded, "posted no receive"));
  EXPECT_TRUE(a.Idle());
}

TEST(FailuresTest, AbortingEndsAnotherThreadsWait) {
  ConnectedPair pair(100);
  ASSERT_OK(pair.a.end.Post({.op = kReceive}));
  std::thread other([&] {
    absl::SleepFor(absl::Milliseconds(100));
    pair.a.end.Abort();
  });
  EXPECT_TRUE(Fails(pair.a.end.Execute({.op = kSend}), kAborted, "aborted"));
  other.join();
  EXPECT_TRUE(Fails(pair.a.Next().status, kAborted, "the receive of 0 bytes"));
}

TEST(FailuresTest, AnInterruptEndsAWaitForRoomOrForTheTurnToPost) {
  struct Asking : Interrupt {
    explicit Asking(std::function<bool()> given) : check(std::move(given)) {}
    bool Check() override { return check(); }
    std::function<bool()> check;
  };
  ConnectedPair pair(100, {.send_depth = 1});
  const RdmaEndpoint& end = pair.a.end;
  const Asking blocked([&] {
    EXPECT_TRUE(Fails(end.Post({.op = kSend}), kFailedPrecondition, "in the middle of posting"));
    std::jthread([&] {
      const Asking behind([] { return true; });
      EXPECT_TRUE(Fails(end.Post({.op = kSend}), kCancelled, "interrupted"));
    }).join();
    return true;
  });
  ASSERT_OK(end.Post(std::vector<RdmaRequest>(2, {.op = kSend})));
  RdmaCompletion got[3];
  ASSERT_EQ(end.completion_queue().Poll(got).value(), 2);
  EXPECT_TRUE(Fails(got[1].status, kCancelled, "interrupted"));
}

TEST(FailuresTest, APortThatGoesDownAndComesBackIsReported) {
  Side a(OpenSoftRoce(2), 100);
  Side b(OpenSoftRoce(3), 100);
  Connect(a, b);
  const auto await = [&](RdmaEventKind kind) {
    while (const auto event = b.context.NextEvent(kPatience).value()) {
      if (event->kind == kind) return absl::StrCat(event->port, " ", event->text);
    }
    return std::string("none");
  };
  Shell("ip link set veth3 down");
  EXPECT_EQ(await(RdmaEventKind::kPortDown), "1 rxe3: port error");
  EXPECT_TRUE(
      Fails(b.context.CreateRdmaEndpoint(), kFailedPrecondition, "every port of rxe3 is down"));
  EXPECT_TRUE(Fails(a.end.Execute(a.Request(kWrite, 0, 0, 1)), kUnavailable, "down"));
  Shell("ip link set veth3 up");
  EXPECT_EQ(await(RdmaEventKind::kPortUp), "1 rxe3: port active");
}

TEST(FailuresTest, SoftRoceRefusesTheMigrationThatItAdvertises) {
  auto [a, b] = ConnectedPair(100);
  ASSERT_TRUE(a.context.info().claims_path_migration);
  absl::Status status = a.end.LoadAlternatePath(1, b.end.HandleOnPort(1).value());
  if (status.ok()) status = a.end.ArmAlternatePath();
  EXPECT_TRUE(Fails(status, kUnimplemented, "rxe0 advertises path migration, but has refused it"));
  EXPECT_OK(a.end.Execute(a.Request(kWrite, 0, 0, 100)));
  EXPECT_EQ(a.memory, b.memory);
}

TEST(FailuresTest, AnyOrderOfDestructionReleasesEverything) {
  OpenSoftRoce(0);
  const std::pair before(PinnedKilobytes(), OpenDescriptors());
  std::string memory = RandomBytes(10000);
  std::mt19937 random(1);
  for (int round = 0; round < 12; ++round) {
    std::vector<std::shared_ptr<void>> objects;
    const auto keep = [&]<class T>(absl::StatusOr<T> made) -> T& {
      return *static_cast<T*>(
          objects.emplace_back(std::make_shared<T>(std::move(made).value())).get());
    };
    const auto& device = keep(keep(RdmaContext::Create()).FindRdmaDevice("rxe0"));
    const auto& context = keep(device.CreateRdmaDeviceContext());
    const auto& region = keep(context.RegisterRdmaMemoryRegion(memory.data(), 10000));
    const auto& layout = keep(RdmaMemoryRegion::Layout({{&region, 0, 8, 16}}, 2));
    const auto& one = keep(
        context.CreateRdmaEndpoint({.completion_queue = keep(context.CreateCompletionQueue())}));
    const auto& other = keep(context.CreateRdmaEndpoint(
        {.shared_receive_queue = keep(context.CreateSharedReceiveQueue({2}))}));
    ASSERT_OK(context.ConnectEndpoint(one, other.handle()));
    ASSERT_OK(context.ConnectEndpoint(other, one.handle()));
    ASSERT_OK(one.completion_queue().Arm());
    ASSERT_OK(one.Post(std::vector<RdmaRequest>(4, {kSend, layout.At(0), {}, 16})));
    ASSERT_OK(one.Post({kReceive, layout.At(0), {}, 16}));
    EXPECT_GT(PinnedKilobytes(), before.first);
    std::ranges::shuffle(objects, random);
    while (!objects.empty()) objects.pop_back();
    ASSERT_EQ(std::pair(PinnedKilobytes(), OpenDescriptors()), before);
  }
}

}  // namespace
}  // namespace mori::testing

// Each operation, and the ways to post and to complete it.
#include <poll.h>

#include <random>
#include <thread>

#include "tests/verbs/soft_roce.h"

namespace mori::testing {
namespace {

using enum RdmaOp;

TEST(OperationsTest, ListsTheDevicesAndTheirPorts) {
  ASSERT_OK_AND_ASSIGN(const RdmaContext context, RdmaContext::Create(RdmaBackendType::kIbVerbs));
  ASSERT_EQ(context.GetRdmaDeviceList().size(), 4);
  ASSERT_OK_AND_ASSIGN(const auto ports, context.GetActivePorts());
  ASSERT_EQ(ports.size(), 4);
  EXPECT_EQ(ports[1].device.info().name, "rxe1");
  EXPECT_EQ(ports[1].port.mtu, 4096);
  EXPECT_EQ(ports[1].port.gids.at(0).ToString(), "192.0.2.2");
}

TEST(OperationsTest, TheSampleOfTheDocsRuns) {
  std::stringbuf printed;
  std::streambuf* const before = std::cout.rdbuf(&printed);
  const absl::Status status = [] {
#include "tests/docs/verbs_1.inc"
    return absl::OkStatus();
  }();
  std::cout.rdbuf(before);
  EXPECT_EQ(printed.str(), "hellohello") << status;
}

TEST(OperationsTest, AMessageFillsTheStartOfItsReceive) {
  auto [a, b] = ConnectedPair(20000);
  for (const int64_t bytes : {0, 1, 4095, 4096, 4097, 15000}) {
    std::string expected = b.memory;
    expected.replace(7, bytes, a.memory, bytes % 100, bytes);
    RdmaRequest receive = b.Request(kReceive, 7, 0, 15000);
    receive.id = ~uint64_t{0} - bytes;
    ASSERT_OK(b.end.Post(receive));
    ASSERT_OK(a.end.Execute(a.Request(kSend, bytes % 100, 0, bytes)));
    const RdmaCompletion got = b.Next();
    ASSERT_OK(got.status);
    EXPECT_EQ(std::tuple(got.id, got.op, got.endpoint, got.bytes, got.immediate),
              std::tuple(receive.id, kReceive, b.end.handle().number, bytes, std::nullopt));
    EXPECT_TRUE(b.memory == expected) << bytes;
  }
  EXPECT_TRUE(a.Idle());
}

TEST(OperationsTest, ReadsAndWritesTouchOnlyTheirBytes) {
  auto [a, b] = ConnectedPair(40000);
  std::string models[] = {a.memory, b.memory};
  std::mt19937 random(1);
  for (int round = 0; round < 100; ++round) {
    const int64_t bytes = round < 2 ? 0 : random() % 20000;
    const int64_t at[] = {round < 6 ? 40000 - bytes : static_cast<int64_t>(random() % 20000),
                          round < 10 ? 40000 - bytes : static_cast<int64_t>(random() % 20000)};
    const int to = round % 2;
    models[to].replace(at[to], bytes, models[1 - to], at[1 - to], bytes);
    ASSERT_OK(a.end.Post(a.Request(to == 0 ? kRead : kWrite, at[0], at[1], bytes)));
    const RdmaCompletion got = a.Next();
    ASSERT_OK(got.status);
    ASSERT_EQ(got.bytes, bytes);
    ASSERT_TRUE(a.memory == models[0] && b.memory == models[1]) << round;
  }
}

TEST(OperationsTest, AnImmediateArrivesAfterItsWrite) {
  auto [a, b] = ConnectedPair(9000);
  for (const int64_t bytes : {9000, 0}) {
    RdmaRequest write =
        bytes > 0 ? a.Request(kWriteWithImmediate, 0, 0, bytes) : RdmaRequest{kWriteWithImmediate};
    write.immediate = 0x01020304;
    ASSERT_OK(a.end.Post(write));
    ASSERT_OK(b.end.Post({.op = kReceive}));
    const RdmaCompletion got = b.Next();
    EXPECT_EQ(got.immediate, 0x01020304) << got.status;
    EXPECT_TRUE(b.memory == a.memory);
    EXPECT_EQ(a.Next().op, kWriteWithImmediate);
  }
}

TEST(OperationsTest, AtomicsGiveWhatTheWordWas) {
  auto [a, b] = ConnectedPair(64);
  const auto word = [](const Side& side, int index) {
    return reinterpret_cast<const uint64_t*>(side.memory.data())[index];
  };
  const uint64_t start = word(b, 7);
  RdmaRequest batch[] = {a.Request(kFetchAdd, 0, 56, 0), a.Request(kCompareSwap, 8, 56, 0),
                         a.Request(kCompareSwap, 16, 56, 0)};
  batch[0].operand = ~uint64_t{0};
  std::tie(batch[1].expected, batch[1].operand) = std::pair(start, 5);
  std::tie(batch[2].expected, batch[2].operand) = std::pair(start - 1, 0x0102030405060708);
  ASSERT_OK(a.end.Post(batch));
  for (const RdmaRequest& request : batch) EXPECT_EQ(a.Next().op, request.op);
  EXPECT_EQ(std::tuple(word(a, 0), word(a, 1), word(a, 2), word(b, 7)),
            std::tuple(start, start - 1, start - 1, 0x0102030405060708));
}

TEST(OperationsTest, InlineDataIsFreeWhenPostReturns) {
  auto [a, b] = ConnectedPair(1000);
  ASSERT_GE(a.end.inline_bytes(), 64);
  const std::string expected = RandomBytes(128);
  std::string data = expected;
  // The send cannot finish before there is a receive, and the write is behind it.
  const RdmaRequest batch[] = {
      {.op = kSend, .bytes = 64, .inline_data = &data[0], .signaled = false},
      {.op = kWrite, .remote = a.peer.At(64), .bytes = 64, .inline_data = &data[64]}};
  ASSERT_OK(a.end.Post(batch));
  std::ranges::fill(data, 0);
  ASSERT_OK(b.end.Post(b.Request(kReceive, 0, 0, 64)));
  EXPECT_OK(a.Next().status);
  EXPECT_EQ(b.memory.substr(0, 128), expected);
}

TEST(OperationsTest, AFencedWriteCarriesWhatWasJustRead) {
  auto [a, b] = ConnectedPair(60000);
  RdmaRequest batch[] = {a.Request(kRead, 0, 0, 30000), a.Request(kWrite, 0, 30000, 30000)};
  batch[0].signaled = false;
  batch[1].fenced = true;
  ASSERT_OK(a.end.Post(batch));
  EXPECT_EQ(a.Next().op, kWrite);
  EXPECT_TRUE(b.memory.substr(0, 30000) == b.memory.substr(30000));
}

class DepthTest : public ::testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, DepthTest, ::testing::Values(1, 2, 5, 16, 100));

TEST_P(DepthTest, AFullQueueHoldsABatchBackAndOnlySignaledRequestsComplete) {
  auto [a, b] = ConnectedPair(1500, {.send_depth = GetParam()});
  EXPECT_EQ(a.end.room(), GetParam());
  std::vector<RdmaRequest> batch(500);
  for (int64_t i = 0; i < 500; ++i) {
    batch[i] = a.Request(kWrite, 3 * i, 3 * i, 3);
    batch[i].id = i;
    batch[i].signaled = i % 250 == 249 || i < 3;
  }
  ASSERT_OK(a.end.Post(batch));
  for (const int id : {0, 1, 2, 249, 499}) EXPECT_EQ(a.Next().id, id);
  EXPECT_TRUE(a.memory == b.memory && a.Idle());
  EXPECT_EQ(a.end.room(), GetParam());
}

TEST(OperationsTest, MoreReceivesThanTheDepthCanBePostedBeforeConnecting) {
  Side a(OpenSoftRoce(0), 400, {.send_depth = 4});
  Side b(OpenSoftRoce(1), 400, {.receive_depth = 4});
  for (int64_t i = 0; i < 100; ++i) ASSERT_OK(b.end.Post(b.Request(kReceive, 4 * i, 0, 4)));
  Connect(a, b);
  std::thread sender([&] {
    for (int64_t i = 0; i < 100; ++i) EXPECT_OK(a.end.Post(a.Request(kSend, 4 * i, 0, 4)));
  });
  for (int i = 0; i < 100; ++i) EXPECT_EQ(b.Next().bytes, 4);
  sender.join();
  EXPECT_TRUE(a.memory == b.memory);
}

TEST(OperationsTest, ThreadsShareAShallowEndpoint) {
  ConnectedPair pair(4000, {.send_depth = 16});
  const Side& a = pair.a;
  std::vector<std::thread> threads;
  threads.reserve(4);
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&a, thread] {
      std::vector<RdmaRequest> batch;
      for (int64_t at = thread; at < 4000; at += 4)
        (batch.emplace_back() = a.Request(kWrite, at, at, 1)).id = at;
      EXPECT_OK(a.end.Post(std::span(batch).first(999)));
      EXPECT_OK(a.end.Execute(batch.back()));
    });
  }
  uint64_t next[] = {0, 1, 2, 3};
  for (int i = 0; i < 4 * 999 && !HasFailure(); ++i) {
    const RdmaCompletion got = a.Next();
    EXPECT_OK(got.status);
    EXPECT_EQ(got.id, std::exchange(next[got.id % 4], got.id + 4));
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_TRUE(a.memory == pair.b.memory && a.Idle());
}

TEST(OperationsTest, EndpointsShareACompletionQueueThatGrows) {
  const RdmaDeviceContext context = OpenSoftRoce(0);
  const RdmaEndpointOptions options{.completion_queue = context.CreateCompletionQueue(1).value()};
  Side one(context, 64, options);
  Side two(context, 64, options);
  Connect(one, two);
  {
    Side gone(context, 64, options);
    ASSERT_OK(context.ConnectEndpoint(gone.end, gone.end.handle()));
    ASSERT_OK(gone.end.Post({.op = kReceive}));
  }
  ASSERT_OK(two.end.Post(two.Request(kReceive, 0, 0, 64)));
  ASSERT_OK(one.end.Post(one.Request(kSend, 0, 0, 64)));
  for (int i = 0; i < 2; ++i) {
    const RdmaCompletion got = one.Next();
    EXPECT_OK(got.status);
    EXPECT_EQ(got.endpoint, (got.op == kSend ? one : two).end.handle().number);
  }
  EXPECT_TRUE(one.memory == two.memory && one.Idle());
}

TEST(OperationsTest, AWaitSleepsUntilTheNicsInterrupt) {
  ConnectedPair pair(64, {}, {.message_bytes = 5000});
  const int before = Interrupts();
  for (int round = 0; round < 20 && Interrupts() == before; ++round) {
    ASSERT_OK(pair.b.end.Post({.op = kReceive}));
    const std::jthread sender([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(75));
      EXPECT_OK(pair.a.end.Post({.op = kSend, .signaled = false}));
    });
    EXPECT_OK(pair.b.Next().status);
  }
  EXPECT_GT(Interrupts(), before);
}

TEST(OperationsTest, AnEventLoopIsWokenForEveryCompletion) {
  auto [a, b] = ConnectedPair(64);
  const RdmaCompletionQueue queue = b.end.completion_queue();
  pollfd entry{queue.Arm().value(), POLLIN, 0};
  RdmaCompletion completion;
  for (const bool taken_by_another_call : {false, true, false}) {
    ASSERT_OK(b.end.Post({.op = kReceive}));
    ASSERT_EQ(queue.Arm().value(), entry.fd);
    EXPECT_EQ(poll(&entry, 1, 20), 0);
    ASSERT_OK(a.end.Execute({.op = kSend}));
    if (taken_by_another_call) {
      ASSERT_OK(b.end.Execute(b.Request(kRead, 0, 0, 8)));
    }
    EXPECT_EQ(poll(&entry, 1, 10000), 1);
    ASSERT_OK(queue.Arm());
    EXPECT_EQ(poll(&entry, 1, 0), 1);
    EXPECT_EQ(queue.Poll({&completion, 1}).value(), 1);
  }
}

}  // namespace
}  // namespace mori::testing

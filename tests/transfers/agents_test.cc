// Agents without RDMA: addresses, mistakes and streams.
#include <sys/resource.h>

#include <thread>

#include "mori/base/interfaces.h"
#include "mori/base/log.h"
#include "mori/base/message_socket.h"
#include "mori/base/socket.h"
#include "tests/transfers/agents.h"
#include "tests/transfers/huge.h"
#include "tests/transfers/lazy_gpu.h"

namespace mori::testing {

std::vector<AgentCase> AgentCases() {
  return {{"mapped", LinkKind::kMapped}, {"tcp", LinkKind::kTcp, {.link = LinkChoice::kTcp}}};
}

namespace {

using enum absl::StatusCode;

TEST(AddressTest, IsReadAsTyped) {
  const Agent client = Agent::Create("client").value();
  std::vector<std::string> typed = {"localhost:0", " 127.0.0.1 ", "TCP://localhost", "0.0.0.0"};
  if (const auto ipv6 = ListenTcp({"::1"}); ipv6.ok()) {
    const Fd reserved = ReserveTcp({"::1"}).value();
    typed.insert(typed.end(), {"::1", "[::]:0", absl::StrCat("[::1]:", PortOf(reserved).value())});
  }
  for (const std::string& listen : typed) {
    for (const LinkChoice link : {LinkChoice::kAuto, LinkChoice::kTcp}) {
      ASSERT_OK_AND_ASSIGN(const Agent server,
                           Agent::Create(listen, {.listen = listen, .link = link}));
      const Address address = Address::Parse(server.address()).value();
      EXPECT_TRUE(IsOwn(address.host) && !IsWildcard(address.host)) << server.address();
      EXPECT_EQ(client.Connect(" " + server.address() + "\n").value(), listen);
    }
  }
  const Agent server = Agent::Create("server").value();
  const std::string by_name = absl::StrCat("localhost:", Address::Parse(server.address())->port);
  EXPECT_EQ(client.Connect(by_name).value(), "server");
  EXPECT_TRUE(Refused(Agent::Create("x", {.listen = "localhost:65536"}), "from 0 to 65535"));
  EXPECT_TRUE(Refused(client.Connect("localhost"), "has no port"));
  EXPECT_FALSE(Agent::Create("x", {.listen = server.address()}).ok());
  EXPECT_TRUE(Refused(HostForPeers("0.0.0.0", "nothing0"), "the interfaces that are up are"));
  EXPECT_EQ(HostForPeers("0.0.0.0", "nothing0, lo").value(), "127.0.0.1");
}

TEST(AddressTest, CanBeThisMachinesName) {
  char name[256] = {};
  ASSERT_EQ(gethostname(name, sizeof(name) - 1), 0);
  const auto hosts = Resolve(name);
  if (!hosts.ok() || !std::ranges::all_of(*hosts, IsLoopback))
    GTEST_SKIP() << name << " does not stand for loopback";
  for (const LinkChoice link : {LinkChoice::kAuto, LinkChoice::kTcp}) {
    const Agents agents(100, {}, {.listen = absl::StrCat(name, ":0"), .link = link});
    ASSERT_OK(Done(agents.WriteAll()));
    EXPECT_EQ(agents.a.memory, agents.b.memory);
    const int port = Address::Parse(agents.b.agent.address())->port;
    EXPECT_EQ(Agent::Create("other")->Connect(absl::StrCat(name, ":", port)).value(), "decode");
  }
}

// NOLINTBEGIN(concurrency-mt-unsafe): idle agents read no variable.
TEST(AddressTest, AnAgentOnAnotherNodeNeedsItsToken) {
  setenv("MORI_NODE_ID", "elsewhere", 1);
  setenv("MORI_TRANSPORT", " TCP ", 1);
  const Holder server("server", 8, {.token = "open sesame"});
  unsetenv("MORI_NODE_ID");
  const Holder client("client", 8);
  unsetenv("MORI_TRANSPORT");
  const std::string address = server.agent.address();
  EXPECT_TRUE(Fails(client.agent.Connect(address), kPermissionDenied, "give its token"));
  EXPECT_TRUE(
      Fails(client.agent.Connect(address, "open barley"), kPermissionDenied, "token is wrong"));
  EXPECT_OK(client.agent.Connect(address, "open sesame"));
  EXPECT_OK(Agent::Create("other", {.token = "open sesame"})->Connect(address));
  const RemoteRegion remote = client.agent.Attach(server.region.Descriptor()).value();
  EXPECT_EQ(client.agent.LinkBetween(client.region, remote).value(), LinkKind::kTcp);
  EXPECT_TRUE(
      Fails(Agent::Create("x", {.link = LinkChoice::kLocal})->Connect(address, "open sesame"),
            kFailedPrecondition, "must be local"));
}

TEST(LinkTest, GpuMemoryThatGoesByTcpForLackOfNicsSaysSoOnce) {
  if (Agent::Create("probe", {.link = LinkChoice::kVerbs}).ok()) GTEST_SKIP() << "there are NICs";
  setenv("MORI_NODE_ID", "elsewhere", 1);
  const Holder server("server", 8);
  const LocalRegion on_gpu = server.agent.Allocate(8, {&LazyGpu::Get()}).value();
  unsetenv("MORI_NODE_ID");
  std::vector<std::string> lines;
  ASSERT_OK(SetLogCallback([&](const LogRecord& record) { lines.push_back(record.message); },
                           LogLevel::kWarning));
  const auto write = [&](LinkChoice link, Device* device, const LocalRegion& to) {
    const Agent client = Agent::Create("client", {.link = link}).value();
    EXPECT_OK(Done(Write(client, client.Allocate(8, {device}).value(),
                         client.Attach(to.Descriptor()).value(), 0, 8)));
  };
  write(LinkChoice::kAuto, nullptr, server.region);
  write(LinkChoice::kTcp, &LazyGpu::Get(), server.region);
  EXPECT_TRUE(lines.empty());
  write(LinkChoice::kAuto, nullptr, on_gpu);
  EXPECT_EQ(lines.size(), 1);
  write(LinkChoice::kAuto, &LazyGpu::Get(), server.region);
  EXPECT_OK(SetLogCallback(nullptr));
  EXPECT_THAT(lines, ::testing::ElementsAre(
                         ::testing::ContainsRegex("GPU memory goes to other machines by TCP: .")));
}
// NOLINTEND(concurrency-mt-unsafe)

TEST(AddressTest, IsFreeAsSoonAsItsAgentHasClosed) {
  std::vector<Agent> others;  // which keep the loops running
  others.reserve(8);
  for (int i = 0; i < 8; ++i) others.push_back(Agent::Create("other").value());
  std::string address = "127.0.0.1";
  for (int i = 0; i < 50; ++i) {
    ASSERT_OK_AND_ASSIGN(const Agent agent, Agent::Create("server", {.listen = address}));
    address = agent.address();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

TEST(LinkTest, LibfabricThatWasAskedForIsNeverReplaced) {
  const Agent server = Agent::Create("server", {.link = LinkChoice::kTcp}).value();
  const auto client = Agent::Create("client", {.link = LinkChoice::kLibfabric});
  EXPECT_THAT(
      (client.ok() ? client->Connect(server.address()).status() : client.status()).ToString(),
      ::testing::HasSubstr("libfabric"));
}

TEST(MistakeTest, AClientThatSaysNothingIsRefusedAtTheTimeout) {
  const Agent agent = Agent::Create("decode", {.timeout = absl::Milliseconds(50)}).value();
  MessageSocket silent(
      ConnectTcp(Address::Parse(agent.address()).value(), Deadline(kLong)).value());
  EXPECT_THAT(silent.Await(Deadline(kLong)).value().bytes,
              ::testing::HasSubstr("no token was proved in 50ms"));
  EXPECT_TRUE(Fails(silent.Await(Deadline(kLong)), kUnavailable, ""));
}

TEST(MistakeTest, IsRefusedAndTheAgentKeepsServing) {
  const Agents agents(100);
  const Holder& a = agents.a;
  const Holder& b = agents.b;
  const std::string before = b.memory;
  const Fd silent = ConnectTcp(Address::Parse(b.agent.address()).value(), Deadline(kLong)).value();
  const Agent stranger = Agent::Create("stranger").value();
  EXPECT_TRUE(
      Fails(stranger.Connect(b.agent.address(), "wrong"), kPermissionDenied, "token is wrong"));
  const std::string good = b.region.Descriptor();
  for (size_t size = 0; size < good.size(); ++size)
    ASSERT_TRUE(Refused(stranger.Attach(good.substr(0, size)), "descriptor"));

  const LocalRegion constant =
      b.agent.Register(const_cast<char*>(b.memory.data()), 100, {.writable = false}).value();
  EXPECT_TRUE(Fails(Write(a.agent, a.region, a.agent.Attach(constant.Descriptor()).value(), 0, 1),
                    kPermissionDenied, "read-only"));
  const auto write = [&](std::vector<int64_t> from, std::vector<int64_t> to,
                         std::vector<int64_t> sizes) {
    return a.agent.Write({&a.region, &agents.remote, from, to, sizes});
  };
  EXPECT_TRUE(Refused(write({0, 0}, {0, 1}, {100}),
                      "piece 1 has 100 bytes at remote offset 1, but that region has 100"));
  EXPECT_TRUE(Refused(write({0}, {INT64_MAX}, {2}), "remote offset"));
  EXPECT_TRUE(Refused(write({-1}, {0}, {1}), "local offset -1"));
  EXPECT_TRUE(Refused(write({0}, {0}, {-1}), "-1 bytes"));
  EXPECT_TRUE(Refused(write({0, 1}, {0}, {1}), "2 local offsets, 1 remote ones"));
  EXPECT_TRUE(Refused(Write(a.agent, b.region, agents.remote, 0, 1), "not this agent's"));
  EXPECT_TRUE(Refused(a.agent.Register(reinterpret_cast<void*>(4096), 1), "not all memory"));
  EXPECT_TRUE(
      Refused(a.agent.Notify("decode", std::string((1 << 20) + 1, ' ')), "notification's size"));
  EXPECT_TRUE(
      Fails(a.agent.Notify("nobody", ""), kUnavailable, "peer 'nobody': it is not connected"));
  EXPECT_EQ(b.memory, before);
  EXPECT_OK(Done(agents.WriteAll()));
  EXPECT_EQ(b.memory, a.memory);
}

TEST(NotificationTest, AllArriveInOrderThoughTheSenderClosesAtOnce) {
  for (const LinkChoice link : {LinkChoice::kAuto, LinkChoice::kTcp}) {
    const Agents agents(1, {.link = link});
    for (int i = 0; i < 300; ++i)
      ASSERT_OK(agents.a.agent.Notify("decode", absl::StrCat(i, std::string(10000, ' '))));
    ASSERT_OK(agents.a.agent.Close());
    EXPECT_EQ(agents.b.agent.LostPeers(kLong).value().at(0).peer, "prefill");
    const std::vector<std::string> heard = agents.Heard();
    ASSERT_EQ(heard.size(), 300);
    for (int i = 0; i < 300; ++i)
      ASSERT_TRUE(heard[i].starts_with(absl::StrCat("prefill: ", i, " ")));
  }
}

TEST(NotificationTest, OneThatEndsATransferIsNotLostToAClose) {
  const Holder b("decode", 100'000, {.link = LinkChoice::kLocal});
  for (int round = 0; round < 100; ++round) {
    {
      const Holder a("prefill", 100'000);
      ASSERT_OK(Done(Write(a.agent, a.region, a.agent.Attach(b.region.Descriptor()).value(), 0,
                           100'000, {.notify = ""})));
    }
    ASSERT_EQ(b.agent.Notifications(kLong).value().size(), 1);
  }
}

TEST(NotificationTest, HasUpToAMebibyteOfAnyBytes) {
  for (const LinkChoice link : {LinkChoice::kAuto, LinkChoice::kTcp}) {
    const Agents agents(100, {.link = link});
    const std::string most = RandomBytes(1 << 20);
    EXPECT_TRUE(Refused(agents.WriteAll({.notify = most + "!"}), "notification's size"));
    EXPECT_NE(agents.a.memory, agents.b.memory);
    ASSERT_OK(Done(agents.WriteAll({.notify = most})));
    EXPECT_TRUE(agents.Heard() == std::vector{"prefill: " + most});
    ASSERT_OK(agents.b.agent.Notify("prefill", most));
    EXPECT_TRUE(agents.a.agent.Notifications(kLong).value().at(0).message == most);
  }
}

TEST(NotificationTest, IsThereAsSoonAsItsSenderHasSucceeded) {
  for (const LinkChoice link : {LinkChoice::kAuto, LinkChoice::kTcp}) {
    const Agents agents(8, {.link = link});
    for (int i = 0; i < 100; ++i) {
      ASSERT_OK(Done(agents.WriteAll({.notify = "written"})));
      ASSERT_EQ(agents.Heard(absl::ZeroDuration()).size(), 1);
      ASSERT_OK(Done(agents.a.agent.Write({&agents.a.region, &agents.remote}, {.notify = ""})));
      ASSERT_EQ(agents.Heard(absl::ZeroDuration()).size(), 1);
      ASSERT_OK(agents.b.agent.Notify("prefill", "thanks"));
      ASSERT_EQ(agents.a.agent.Notifications(absl::ZeroDuration()).value().size(), 1);
    }
  }
}

TEST(NotificationTest, IsRefusedWhile256MiBAreUnreadAndNoneThatHasSucceededIsLost) {
#ifdef MORI_SANITIZER
  GTEST_SKIP() << "its shadow would take gigabytes";
#endif
  const Agents agents(1);
  const auto& [a, b, remote] = agents;
  const std::string message(1 << 20, 'n');
  for (int sent = 0; sent < 256; ++sent) ASSERT_OK(a.agent.Notify("decode", message));
  for (const absl::Status& status :
       {a.agent.Notify("decode", ""), Done(agents.WriteAll({.notify = ""}))})
    EXPECT_TRUE(Fails(status, kResourceExhausted, "notifications have not been taken"));
  EXPECT_OK(Done(agents.WriteAll()));
  EXPECT_EQ(b.agent.Notifications(kLong).value().size(), 256);
  ASSERT_OK(Done(agents.WriteAll({.notify = "again"})));
  EXPECT_EQ(agents.Heard(), std::vector<std::string>{"prefill: again"});
  for (const Holder* side : {&a, &b})
    EXPECT_TRUE(side->agent.LostPeers(absl::ZeroDuration()).value().empty());
}

// A long batch of mapped memory is copied in steps, which read ahead into the next piece.
TEST(MappedTest, ManyMegabytesInPiecesOfAnySizeMoveExactlyTheirBytes) {
  constexpr int64_t kBytes = 10 << 20;
  const Agents agents(kBytes);
  std::string expected = agents.b.memory;
  std::mt19937 random(1);
  std::vector<int64_t> from;
  std::vector<int64_t> to;
  std::vector<int64_t> sizes;
  for (int64_t at = 0; at < kBytes - 50'000; at += sizes.back() + 1) {
    sizes.push_back(std::uniform_int_distribution(1, at % 2 == 0 ? 40'000 : 1500)(random));
    from.push_back(kBytes - at - sizes.back());
    to.push_back(at);
    agents.a.memory.copy(&expected[at], sizes.back(), from.back());
  }
  ASSERT_OK(Done(agents.a.agent.Write({&agents.a.region, &agents.remote, from, to, sizes})));
  EXPECT_TRUE(agents.b.memory == expected);
}

TEST(StreamTest, ATransferStartsAfterItsStreamOrEvent) {
  LazyGpu& gpu = LazyGpu::Get();
  const Agents agents(100);
  const Stream stream = gpu.NewStream().value();
  EXPECT_TRUE(Refused(agents.WriteAll({.after_stream = stream.get()}), "give the device"));
  for (const bool by_event : {false, true}) {
    const std::string late = RandomBytes(100);
    gpu.paused = true;
    ASSERT_OK(gpu.Copy(agents.a.region.data(), late.data(), 100, stream.get()));
    const Event event = gpu.RecordEvent(stream.get()).value();
    const PostOptions options = by_event
                                    ? PostOptions{.after_event = event.get(), .device = &gpu}
                                    : PostOptions{.after_stream = stream.get(), .device = &gpu};
    const auto transfer = agents.WriteAll(options);
    const auto cancelled = agents.WriteAll(options);
    EXPECT_FALSE(transfer->Wait(absl::Milliseconds(20)).value());
    cancelled->Cancel();
    EXPECT_TRUE(Fails(cancelled->Poll(), kCancelled, ""));
    gpu.paused = false;
    ASSERT_OK(Done(transfer));
    EXPECT_EQ(agents.b.memory, late);
  }
}

TEST(StreamTest, ATransferGoesOnAfterItsCallerStopsPolling) {
  LazyGpu& gpu = LazyGpu::Get();
  const Agents agents(100);
  const Stream stream = gpu.NewStream().value();
  gpu.paused = true;
  ASSERT_OK(gpu.Copy(agents.a.region.data(), agents.b.memory.data(), 1, stream.get()));
  const auto transfer =
      agents.WriteAll({.notify = "done", .after_stream = stream.get(), .device = &gpu});
  for (int i = 0; i < 100; ++i) ASSERT_FALSE(transfer->Poll().value());
  gpu.paused = false;
  EXPECT_EQ(agents.Heard(), std::vector<std::string>{"prefill: done"});
}

TEST(IdleTest, NoThreadWakes) {
  for (const LinkChoice link : {LinkChoice::kAuto, LinkChoice::kTcp}) {
    const Agents agents(1 << 20, {.link = link});
    ASSERT_OK(Done(agents.WriteAll()));
    const auto usage = [] {
      std::this_thread::sleep_for(std::chrono::milliseconds(300));
      rusage now{};
      getrusage(RUSAGE_SELF, &now);
      return std::pair(now.ru_nvcsw, absl::DurationFromTimeval(now.ru_utime) +
                                         absl::DurationFromTimeval(now.ru_stime));
    };
    const auto before = usage();
    const auto after = usage();
    EXPECT_LE(after.first - before.first, 6);  // this one's, and a sanitizer's
    EXPECT_LT(after.second - before.second, absl::Milliseconds(100));  // nor does one spin
  }
}

TEST(HugeTest, APieceOfFourGibibytesAndOneByte) {
#ifdef MORI_SANITIZER
  GTEST_SKIP() << "its shadow would take gigabytes";
#endif
  constexpr int64_t kBytes = HugeSides::kBytes;
  for (const LinkChoice link : {LinkChoice::kAuto, LinkChoice::kTcp}) {
    const HugeSides sides;
    const Agent agent = Agent::Create("both", {.link = link}).value();
    const LocalRegion from = agent.Register(sides.from.get(), kBytes).value();
    const LocalRegion to = agent.Register(sides.to.get(), kBytes).value();
    ASSERT_OK(Done(Write(agent, from, agent.Attach(to.Descriptor()).value(), 0, kBytes)));
    EXPECT_TRUE(sides.Copied());
  }
}

}  // namespace
}  // namespace mori::testing

// Connections over NICs in software: which rails they take, and what happens when one fails.
#include <thread>

#include "mori/base/log.h"
#include "mori/net/rails/pairing.h"
#include "mori/net/tests/conformance.h"
#include "tests/support/soft_network.h"

namespace mori::testing {
namespace {

using net::OpCode;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

TransportCase Soft(const std::string& name, const SoftNetworkOptions& options) {
  return {name, [options] {
            const SoftNetwork network(options);
            return std::pair(network.Open(0), network.Open(1));
          }};
}

INSTANTIATE_TEST_SUITE_P(, Conformance,
                         ::testing::ValuesIn(WithAndWithoutGpu(
                             {Soft("delaying", {.nics = 1}), Soft("striped", {.nics = 3}),
                              Soft("shuffling", {.shuffles = true})})),
                         CaseName);

constexpr int64_t kBytes = 8 << 20;

struct Machines {
  explicit Machines(const SoftNetworkOptions& shape, net::ConnectionOptions options = {},
                    Device* gpu = nullptr)
      : network(shape),
        here((options.nics = network.Open(0), options)),
        there((options.nics = network.Open(1), options)),
        local(here.NewMemory(kBytes, gpu)),
        remote(there.NewMemory(kBytes, gpu)) {
    Join(here, there);
  }

  // Puts new bytes, and returns the percentage of them that each of four NICs has sent.
  std::vector<int64_t> Shares() {
    for (uint64_t& word : local.words) ++word;
    std::vector<int64_t> shares(4);
    for (int nic = 0; nic < 4; ++nic) shares[nic] = network.CountsOf(0, nic).bytes;
    here.Post(local.Move(OpCode::kPut, 0, remote.At(0), kBytes));
    EXPECT_OK(here.Quiet());
    EXPECT_TRUE(remote.words == local.words);
    for (int nic = 0; nic < 4; ++nic)
      shares[nic] = (network.CountsOf(0, nic).bytes - shares[nic]) * 100 / kBytes;
    return shares;
  }

  SoftNetwork network;
  End here;
  End there;
  TestMemory& local;
  TestMemory& remote;
};

// Four NICs a machine, of which those in a mask are near.
SoftNetworkOptions Near(int own, int peers, bool isolated = false) {
  return {.nics = 4, .isolated = isolated, .distance = [=](int machine, int nic, Device* /*gpu*/) {
            return ((machine == 0 ? own : peers) >> nic & 1) == 1 ? 0 : 1;
          }};
}

// A NIC that has only an address, which is its subnet's letter. It reaches no NIC that has none.
class AddressedNic final : public net::Nic {
 public:
  explicit AddressedNic(std::string subnet) : Nic({std::move(subnet)}) {}

  int DistanceFrom(Device* /*gpu*/) override { return 0; }
  std::string Address() const override { return info().name; }
  std::optional<int> DistanceTo(absl::string_view address) const override {
    if (address.empty() || Address().empty()) return std::nullopt;
    return address == Address() ? 0 : 1;
  }
  absl::StatusOr<std::unique_ptr<net::Registration>> Register(std::span<char> /*memory*/,
                                                              Device* /*gpu*/,
                                                              RdmaAccess /*access*/) override {
    return nullptr;
  }
  absl::StatusOr<std::unique_ptr<net::RemoteKey>> ParseKey(absl::string_view /*key*/,
                                                           int64_t /*bytes*/) const override {
    return nullptr;
  }
  absl::StatusOr<std::unique_ptr<net::Rail>> NewRail(const net::RailOptions& /*options*/) override {
    return nullptr;
  }
};

TEST(RailsTest, NicsPairByAddressAndThenByPlace) {
  const auto pair = [](const std::vector<std::string>& own, const std::vector<std::string>& peer) {
    net::Nics nics;
    for (const std::string& subnet : own) nics.push_back(std::make_shared<AddressedNic>(subnet));
    return net::PairNics(nics, peer);
  };
  using Pairs = std::vector<std::pair<int, int>>;
  EXPECT_EQ(pair({"a", "b"}, {"b", "a"}), (Pairs{{0, 1}, {1, 0}}));
  EXPECT_EQ(pair({"a", "a"}, {"a", "a"}), (Pairs{{0, 0}, {1, 1}}));
  EXPECT_EQ(pair({"a"}, {"a", "a", "b"}), (Pairs{{0, 0}, {0, 1}}));
  EXPECT_EQ(pair({"", "b"}, {"a", "b"}), (Pairs{{1, 1}}));
}

TEST(RailsTest, TrafficTakesTheNearestNicAndNoOtherIsEvenRegisteredWith) {
  Machines machines(Near(0b0100, 0b0001));
  EXPECT_THAT(machines.Shares(), ElementsAre(0, 0, 100, 0));
  for (int nic = 0; nic < 4; ++nic) {
    EXPECT_EQ(machines.network.CountsOf(0, nic).registrations > 0, nic == 2);
    EXPECT_EQ(machines.network.CountsOf(1, nic).registrations > 0, nic == 0);
  }
}

TEST(RailsTest, EquallyNearNicsShareTheTraffic) {
  Machines machines(Near(0b0110, 0b0110));
  machines.Shares();
  const auto some = ::testing::Ge(20);
  EXPECT_THAT(machines.Shares(), ElementsAre(0, some, some, 0));
}

TEST(RailsTest, ItWorksWhereANicReachesOnlyItsCounterpart) {
  for (const bool cross_nic : {true, false}) {
    Machines machines(Near(0b0100, 0b0001, /*isolated=*/true), {.rdma = {.cross_nic = cross_nic}});
    const std::vector<int64_t> shares = machines.Shares();
    EXPECT_EQ(std::max(shares[0], shares[2]), 100);
    EXPECT_EQ(machines.network.failures(), cross_nic ? 1 : 0);
  }
}

TEST(RailsTest, AFarNicStandsInUntilTheNearOneIsBack) {
  Machines machines(Near(0b0001, 0b0001));
  machines.Shares();
  machines.network.SetDown(0, true);
  machines.Shares();
  EXPECT_GT(machines.here.traffic().replays, 0);
  const std::vector<int64_t> shares = machines.Shares();
  EXPECT_EQ(std::ranges::max(shares), 100);
  EXPECT_EQ(shares[0], 0);
  machines.network.SetDown(0, false);
  for (const Deadline deadline(absl::Seconds(30)); machines.Shares()[0] != 100;)
    ASSERT_FALSE(deadline.passed());
}

TEST(RailsTest, WithoutRailsItSaysSoAndTakesTheSocketUnlessRailsAreRequired) {
  std::string log;
  ASSERT_OK(SetLogCallback([&](const LogRecord& record) { log += record.message + "\n"; }));
  Machines machines({.nics = 1});
  machines.network.SetDown(0, true);
  machines.Shares();
  machines.Shares();
  ASSERT_OK(SetLogCallback(nullptr));
  EXPECT_EQ(log, "a peer is reached by TCP for now: the peer does not answer\n");

  Machines strict({.nics = 1}, {.patience_for_rails = absl::Milliseconds(100)});
  strict.network.SetDown(0, true);
  strict.here.Post(StoreOf(strict.remote.At(0), 1));
  EXPECT_THAT(strict.here.AwaitFailure().ToString(), HasSubstr("the peer does not answer"));
  EXPECT_NE(strict.remote.Word(0), 1);
}

TEST(RailsTest, GpuMemoryThatNicsRefuseGoesAnotherWayAndSaysSo) {
  if (PlayedGpu() == nullptr) GTEST_SKIP() << "the lane simulator does not run under a sanitizer";
  std::string log;
  ASSERT_OK(SetLogCallback([&](const LogRecord& record) { log += record.message + "\n"; }));
  Machines machines({.nics = 1, .refuses_gpus = true}, {}, PlayedGpu());
  EXPECT_EQ(machines.Shares()[0], 0);
  TestMemory& host = machines.there.NewMemory(kBytes);
  machines.here.Post(machines.local.Move(OpCode::kPut, 0, host.At(0), kBytes));
  EXPECT_OK(machines.here.Quiet());
  ASSERT_OK(SetLogCallback(nullptr));
  EXPECT_TRUE(host.words == machines.local.words);
  EXPECT_EQ(machines.here.traffic().nic_bytes, kBytes);
  EXPECT_THAT(log, HasSubstr("a region is reached by TCP: the peer's NIC refuses its memory"));
  EXPECT_THAT(log, HasSubstr("through host memory: this NIC cannot reach a GPU"));
}

TEST(RailsTest, BytesInFlightAreBounded) {
  Machines machines({.nics = 1}, {.rdma = {.bytes_in_flight = 512 << 10}});
  machines.Shares();
  EXPECT_LE(machines.network.CountsOf(0, 0).most_in_flight, (512 << 10) + 100);
}

TEST(RailsTest, PutsAndTheirFlagsGoAsOneChain) {
  Machines machines({.nics = 1});
  machines.Shares();
  const SoftNetwork::Counts before = machines.network.CountsOf(0, 0);
  {
    const std::scoped_lock lock(machines.here.loop());
    for (int64_t i = 0; i < 30; ++i) {
      machines.here.connection().Post(
          i < 20 ? machines.local.Move(OpCode::kPut, 0, machines.remote.At(2000 * i), 1000)
                 : StoreOf(machines.remote.At(2000 * i), 1, /*is_flag=*/true));
    }
  }
  ASSERT_OK(machines.here.Complete());
  const SoftNetwork::Counts after = machines.network.CountsOf(0, 0);
  EXPECT_EQ(after.chains - before.chains, 1);
  EXPECT_EQ(after.requests - before.requests, 32);  // with two markers
}

TEST(RailsTest, QueuedSignalsShareOneWaitForTheirData) {
  for (const bool shuffles : {false, true}) {
    Machines machines({.nics = 1, .shuffles = shuffles}, {}, PlayedGpu());
    const auto put_and_signal = [&](int64_t count) {
      const std::scoped_lock lock(machines.here.loop());
      for (int64_t at = 0; at < 2000 * count; at += 2000) {
        machines.here.connection().Post(
            machines.local.Move(OpCode::kPut, at, machines.remote.At(at), 1000));
        machines.here.connection().Post(StoreOf(machines.remote.At(at + 1000), count));
      }
    };
    put_and_signal(1);
    ASSERT_OK(machines.here.Quiet());
    const int64_t before = machines.network.CountsOf(0, 0).chains;
    put_and_signal(32);
    ASSERT_OK(machines.here.Quiet());
    EXPECT_LE(machines.network.CountsOf(0, 0).chains - before, 4);
    EXPECT_EQ(machines.remote.Word(63'000), 32);
    EXPECT_EQ(machines.remote.Bytes(62'000, 1000), machines.local.Bytes(62'000, 1000));
  }
}

TEST(RailsTest, OpsTakeEffectOnceWhileRailsKeepFailing) {
  constexpr int64_t kRounds = 300;
  constexpr int64_t kStride = 2000;
  for (const bool shuffles : {false, true}) {
    Machines machines({.nics = 8, .shuffles = shuffles});
    TestMemory& words = machines.there.NewMemory(16);
    words.words[0] = words.words[1] = 0;
    machines.network.FailRailsEvery(150);
    for (int64_t round = 0; round < kRounds; ++round) {
      const int64_t at = round * kStride;
      machines.here.Post(machines.local.Move(OpCode::kPut, at, machines.remote.At(at), kStride));
      machines.here.Post(StoreOf(words.At(0), round + 1, /*is_flag=*/true));
      machines.here.Post(AddOf(words.At(8), 1));
      const int64_t back = kBytes / 2 + at;
      machines.here.Post(
          machines.local.Move(OpCode::kGet, back, machines.remote.At(back), kStride));
      for (const Deadline deadline(absl::Seconds(30)); std::cmp_less_equal(words.Word(0), round);) {
        ASSERT_FALSE(deadline.passed());
        std::this_thread::yield();
      }
      ASSERT_TRUE(machines.remote.Bytes(at, kStride) == machines.local.Bytes(at, kStride)) << round;
    }
    ASSERT_OK(machines.here.Quiet());
    EXPECT_EQ(words.Word(8), kRounds);
    EXPECT_TRUE(machines.remote.Bytes(kBytes / 2, kRounds * kStride) ==
                machines.local.Bytes(kBytes / 2, kRounds * kStride));
    EXPECT_GT(machines.here.traffic().replays, 0);
    EXPECT_EQ(machines.here.TakeRefusals().size(), 0);
  }
}

TEST(RailsTest, WhatThePeerMayHaveActedOnIsNotSentAgain) {
  Machines machines({.nics = 1});
  machines.Shares();
  machines.network.FailRailAfterWord(99);
  {
    const std::scoped_lock lock(machines.here.loop());
    net::Connection& connection = machines.here.connection();
    connection.Post(machines.local.Move(OpCode::kPut, 0, machines.remote.At(16), 1000));
    connection.Post(StoreOf(machines.remote.At(0), 1));
    connection.Post(machines.local.Move(OpCode::kPut, 0, machines.remote.At(2000), 1000));
    connection.Post(StoreOf(machines.remote.At(8), 99, /*is_flag=*/true));
  }
  ASSERT_OK(machines.here.Quiet());
  EXPECT_EQ(machines.here.traffic().replays, 1);  // the flag, and not its put
  EXPECT_EQ(machines.remote.Word(0), 1);
  EXPECT_EQ(machines.here.TakeRefusals().size(), 0);
}

TEST(RailsTest, AStoreThatIsInDoubtIsRefusedWithTheSignalsAfterIt) {
  for (const bool shuffles : {false, true}) {
    Machines machines({.nics = 1, .shuffles = shuffles});
    machines.Shares();
    const uint64_t before = machines.remote.Word(8);
    machines.network.FailRailAfterWord(99);
    {
      const std::scoped_lock lock(machines.here.loop());
      machines.here.connection().Post(StoreOf(machines.remote.At(0), 99));
      machines.here.connection().Post(AddOf(machines.remote.At(8), 1));
    }
    ASSERT_OK(machines.here.Quiet());
    const std::vector<net::Refusal> refusals = machines.here.TakeRefusals();
    ASSERT_EQ(refusals.size(), 2);
    EXPECT_EQ(refusals[0].verdict, net::Verdict::kInDoubt);
    EXPECT_EQ(machines.remote.Word(8), before);
  }
}

TEST(RailsTest, APeerThatReturnsNoKeyIsShutOut) {
  Machines machines({.nics = 1});
  machines.Shares();
  std::unique_lock stopped(machines.here.loop());
  machines.there.Withdraw(machines.remote);
  stopped.unlock();
  TestMemory& other = machines.there.NewMemory(1000);
  machines.here.Post(machines.local.Move(OpCode::kPut, 0, other.At(0), 1000));
  ASSERT_OK(machines.here.Quiet());
  EXPECT_EQ(other.Bytes(0, 1000), machines.local.Bytes(0, 1000));
  EXPECT_EQ(machines.network.failures(), 1);
}

}  // namespace
}  // namespace mori::testing

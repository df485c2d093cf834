// Regions and messages beyond a device's limits, layouts, and ports that differ.
#include <sys/resource.h>

#include <random>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "mori/verbs/multicast.h"
#include "tests/verbs/soft_roce.h"

namespace mori::testing {
namespace {

using enum RdmaOp;

TEST(LimitsTest, ARegionAndAMessageOverTheMaximumAreSplit) {
  constexpr int64_t kSize = 100'000;
  auto [a, b] =
      ConnectedPair(kSize, {.send_depth = 4}, {.region_bytes = 16384, .message_bytes = 5000});
  const int64_t boundary = 16384 - reinterpret_cast<intptr_t>(b.memory.data()) % 4096;
  const std::pair<int64_t, int64_t> cases[] = {
      {0, kSize}, {boundary - 1, 2}, {boundary, 1}, {kSize - 1, 1}, {3, 5001}};
  for (const RdmaOp op : {kWrite, kRead}) {
    for (const auto& [offset, bytes] : cases) {
      Side& to = op == kRead ? a : b;
      RandomBytes(kSize).copy(to.memory.data(), kSize);
      std::string expected = to.memory;
      expected.replace(offset, bytes, (op == kRead ? b : a).memory, offset, bytes);
      ASSERT_OK(a.end.Post(a.Request(op, offset, offset, bytes)));
      EXPECT_EQ(a.Next().bytes, bytes);
      EXPECT_TRUE(to.memory == expected) << offset << " " << bytes;
    }
  }
  EXPECT_OK(a.end.Execute(a.Request(kFetchAdd, 0, boundary - 8, 8)));
  EXPECT_OK(a.end.Execute(a.Request(kFetchAdd, 0, boundary, 8)));
  EXPECT_TRUE(a.Idle());
}

TEST(LimitsTest, LongAndShortSendsEachFillTheirOwnReceive) {
  Side a(OpenSoftRoce(0), 30000, {.send_depth = 3});
  Side b(OpenSoftRoce(1, {.region_bytes = 8192, .message_bytes = 5000}), 240000);
  Connect(a, b);
  const int64_t sizes[] = {30000, 10, 5000, 5001, 10000, 0, 29999, 4999};
  std::string expected = b.memory;
  for (int64_t i = 0; i < 8; ++i) {
    expected.replace(i * 30000, sizes[i], a.memory, 0, sizes[i]);
    ASSERT_OK(b.end.Post(b.Request(kReceive, i * 30000, 0, i % 2 == 0 ? 30000 : sizes[i])));
  }
  std::thread sender([&] {
    for (const int64_t bytes : sizes) EXPECT_OK(a.end.Post(a.Request(kSend, 0, 0, bytes)));
  });
  for (const int64_t bytes : sizes) {
    const RdmaCompletion got = b.Next();
    EXPECT_EQ(std::pair(got.bytes, got.immediate.has_value()), std::pair(bytes, false))
        << got.status;
  }
  sender.join();
  EXPECT_TRUE(b.memory == expected);

  // A receive that ends between two parts of a send fails, and does not cut the message short.
  for (const int64_t room : {5000, 10000}) {
    auto [from, to] = ConnectedPair(20000, {}, {.message_bytes = 5000});
    for (int i = 0; i < 2; ++i) ASSERT_OK(to.end.Post(to.Request(kReceive, 0, 0, room)));
    ASSERT_OK(from.end.Post(from.Request(kSend, 0, 0, room + 1)));
    for (int i = 0; i < 2; ++i)
      EXPECT_TRUE(Fails(to.Next().status, absl::StatusCode::kFailedPrecondition,
                        "longer than the receive"));
    EXPECT_FALSE(from.Next().status.ok());
  }
}

TEST(LimitsTest, ALowMemlockLimitIsNamedAndNothingLeaks) {
  const RdmaDeviceContext context = OpenSoftRoce(0, {.region_bytes = 16384});
  const std::string memory = RandomBytes(1 << 20);
  const int64_t pinned = PinnedKilobytes();
  const int64_t descriptors = OpenDescriptors();
  const absl::Cleanup restore = [] {
    const rlimit none{RLIM_INFINITY, RLIM_INFINITY};
    EXPECT_EQ(seteuid(0) + setrlimit(RLIMIT_MEMLOCK, &none), 0);
  };
  for (const rlim_t limit : {65536, 0}) {
    const rlimit low{limit, RLIM_INFINITY};
    ASSERT_EQ(seteuid(0) + setrlimit(RLIMIT_MEMLOCK, &low), 0);
    ASSERT_EQ(seteuid(1000), 0);  // the limit does not bind root
    const auto region = context.RegisterRdmaMemoryRegion(memory.data(), 1 << 20);
    EXPECT_TRUE(
        Fails(region, absl::StatusCode::kResourceExhausted,
              absl::StrCat("only ", limit, " bytes in all. Raise it: `ulimit -l unlimited`")));
    EXPECT_EQ(context.RegisterRdmaMemoryRegion(memory.data(), 40000).ok(), limit > 0);
  }
  ASSERT_EQ(seteuid(0), 0);
  EXPECT_EQ(std::pair(PinnedKilobytes(), OpenDescriptors()), std::pair(pinned, descriptors));
}

TEST(LimitsTest, PortsWithDifferentMtusAndOnlyIpv6Connect) {
  Shell(
      "ip link set veth3 mtu 1500 && ip address flush dev veth3 scope global && "
      "ip address add fd00::1/64 dev veth2 && ip address add fd00::2/64 dev veth3");
  const absl::Cleanup restore = [] {
    Shell(
        "ip link set veth3 mtu 4200 && ip address add 198.51.100.2/24 dev veth3 && "
        "ip address del fd00::1/64 dev veth2 && ip address del fd00::2/64 dev veth3");
  };
  // The kernel updates the GIDs in the background.
  Shell(
      "timeout 20 sh -c 'until grep -qs ^fd00 /sys/class/infiniband/rxe2/ports/1/gids/? && "
      "grep -qs ^fd00 /sys/class/infiniband/rxe3/ports/1/gids/? && "
      "! grep -qs ffff:c633 /sys/class/infiniband/rxe3/ports/1/gids/?; do sleep 0.1; done'");
  Side a(OpenSoftRoce(2), 20000);
  Side b(OpenSoftRoce(3), 20000);
  EXPECT_EQ(std::pair(a.end.handle().mtu, b.end.handle().mtu), std::pair(4096, 1024));
  EXPECT_EQ(b.end.handle().gids.at(0).ToString(), "fd00::2");
  Connect(a, b);
  EXPECT_OK(a.end.Execute(a.Request(kWrite, 0, 0, 10000)));
  EXPECT_OK(b.end.Execute(b.Request(kWrite, 10000, 10000, 10000)));
  EXPECT_TRUE(a.memory == b.memory);
  EXPECT_TRUE(Fails(RdmaMulticastGroup::Join(OpenSoftRoce(3), {"ff05::1234"}),
                    absl::StatusCode::kUnimplemented, "the group must be of IPv4"));
}

// A random layout over one side's memory, with each byte's offset there.
struct Scattered {
  template <class Region>
  Region Over(const Region& whole) const {
    std::vector<RdmaRun<Region>> listed;
    listed.reserve(runs.size());
    for (const auto& run : runs) listed.push_back({&whole, run.offset, run.bytes, run.stride});
    return Region::Layout(listed, repeats).value();
  }

  Scattered(std::mt19937& random, int64_t count, int64_t times) : repeats(times) {
    // The runs keep to a share each, from the last share to the first.
    const int64_t share = 40000 / count;
    for (int64_t i = count - 1; i >= 0; --i) {
      const int64_t stride = share / repeats;
      runs.push_back({nullptr, i * share, 1 + static_cast<int64_t>(random()) % stride, stride});
    }
    for (int64_t repeat = 0; repeat < repeats; ++repeat) {
      for (const auto& run : runs) {
        for (int64_t i = 0; i < run.bytes; ++i)
          offsets.push_back(run.offset + repeat * run.stride + i);
      }
    }
  }

  int64_t repeats;
  std::vector<RdmaRun<void>> runs;
  std::vector<int64_t> offsets;
};

TEST(LayoutTest, StridedListedAndInterleavedBytesGoWhereTheyBelong) {
  auto [a, b] = ConnectedPair(40000, {.send_depth = 8, .pieces = 4}, {.region_bytes = 16384});
  std::mt19937 random(1);
  const std::pair<int, int> shapes[] = {{1, 1}, {1, 70}, {50, 1}, {3, 20}};
  for (int round = 0; round < 32; ++round) {
    const Scattered here(random, shapes[round % 4].first, shapes[round % 4].second);
    const Scattered there(random, shapes[round / 4 % 4].first, shapes[round / 4 % 4].second);
    const RdmaMemoryRegion local = here.Over(a.region);
    // The owner can describe its layout, or the peer can lay one over the whole.
    const RdmaRemoteRegion remote =
        random() % 2 == 0 ? RdmaRemoteRegion::Parse(there.Over(b.region).Descriptor()).value()
                          : there.Over(a.peer);
    ASSERT_EQ(remote.size(), there.offsets.size());
    const bool reads = round >= 16;
    const int64_t bytes = std::min(local.size(), remote.size()) - 1;
    std::string expected[] = {a.memory, b.memory};
    for (int64_t i = 0; i < bytes; ++i) {
      char& mine = expected[0][here.offsets[i + 1]];
      char& theirs = expected[1][there.offsets[i]];
      (reads ? mine : theirs) = reads ? theirs : mine;
    }
    ASSERT_OK(a.end.Execute({reads ? kRead : kWrite, local.At(1), remote.At(0), bytes}));
    ASSERT_TRUE(a.memory == expected[0] && b.memory == expected[1]) << round;
  }
}

TEST(LayoutTest, AMessageGathersFromTwoRegionsAndScatters) {
  auto [a, b] = ConnectedPair(100, {.pieces = 6});
  const std::string keys = "ABC";
  const std::string values = "aabbcc";
  auto key_region = a.context.RegisterRdmaMemoryRegion(keys.data(), 3).value();
  std::optional value_region = a.context.RegisterRdmaMemoryRegion(values.data(), 6).value();
  std::optional pairs =
      RdmaMemoryRegion::Layout({{&key_region, 0, 1, 1}, {&*value_region, 0, 2, 2}}, 3).value();
  value_region.reset();
  const auto rows = RdmaMemoryRegion::Layout({{&b.region, 0, 3, 4}}, 7).value();
  std::ranges::fill(b.memory, '.');
  EXPECT_TRUE(Refused(b.end.Post({kReceive, rows.At(0), {}, 19}), "can have 6 pieces"));
  ASSERT_OK(b.end.Post({kReceive, rows.At(0), {}, 18}));
  ASSERT_OK(a.end.Execute({kSend, pairs->At(0), {}, 9}));
  EXPECT_EQ(b.Next().bytes, 9);
  EXPECT_EQ(b.memory.substr(0, 14), "Aaa.Bbb.Ccc...");

  EXPECT_TRUE(Refused(RdmaMemoryRegion::Layout({{&*pairs, 0, 1}}), "in another layout"));
  EXPECT_TRUE(Refused(RdmaMemoryRegion::Layout({{&a.region, 0, 1}, {&b.region, 0, 1}}),
                      "different device contexts"));
  EXPECT_TRUE(Fails(a.context.DeregisterRdmaMemoryRegion(key_region),
                    absl::StatusCode::kFailedPrecondition, "a layout still uses"));
  pairs.reset();
  EXPECT_OK(a.context.DeregisterRdmaMemoryRegion(key_region));
}

}  // namespace
}  // namespace mori::testing

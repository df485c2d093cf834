// A site's settings, as the wire and the guest's interfaces show them.
#include <linux/if_packet.h>
#include <net/ethernet.h>
#include <net/if.h>
#include <netinet/ip.h>
#include <netinet/udp.h>
#include <sys/socket.h>

#include <set>

#include "mori/base/interfaces.h"
#include "mori/base/tests/surroundings.h"
#include "tests/verbs/soft_roce.h"

namespace mori::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

// The DSCPs of the RoCE packets that a write and a read put on the first cable, in both directions.
std::set<int> DscpsOf(const RdmaEndpointOptions& options) {
  constexpr int kRocePort = 4791;
  const Fd tap(socket(AF_PACKET, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  const sockaddr_ll cable{.sll_family = AF_PACKET,
                          .sll_protocol = htons(ETH_P_ALL),
                          .sll_ifindex = static_cast<int>(if_nametoindex("veth1"))};
  EXPECT_EQ(bind(tap.get(), reinterpret_cast<const sockaddr*>(&cable), sizeof(cable)), 0);
  const ConnectedPair pair(64, options);
  for (const RdmaOp op : {RdmaOp::kWrite, RdmaOp::kRead})
    EXPECT_OK(pair.a.end.Execute(pair.a.Request(op, 0, 0, 64)));

  std::set<int> dscps;
  std::set<uint32_t> senders;
  struct {
    iphdr ip;
    udphdr udp;
  } packet{};
  while (recv(tap.get(), &packet, sizeof(packet), 0) >= 0) {
    if (packet.ip.version != 4 || packet.ip.protocol != IPPROTO_UDP ||
        ntohs(packet.udp.dest) != kRocePort)
      continue;
    dscps.insert(packet.ip.tos >> 2);
    senders.insert(packet.ip.saddr);
  }
  EXPECT_EQ(senders.size(), 2);
  return dscps;
}

TEST(SiteTest, TheDscpOnTheWireIsTheProgramsOrMorisOrNccls) {
  EXPECT_THAT(DscpsOf({}), ElementsAre(0));
  const ScopedVariables nccl{{"NCCL_IB_TC", "106"}};
  EXPECT_THAT(DscpsOf({}), ElementsAre(26));
  const ScopedVariables own{{"MORI_RDMA_TC", "0xa0"}};
  EXPECT_THAT(DscpsOf({}), ElementsAre(40));
  EXPECT_THAT(DscpsOf({.traffic_class = 32}), ElementsAre(8));
  EXPECT_THAT(DscpsOf({.traffic_class = 0}), ElementsAre(0));
}

TEST(SiteTest, AnotherClustersNcclSettingsOnlyWarn) {
  CapturedLog log;
  const ScopedVariables set{{"NCCL_IB_GID_INDEX", "7"}, {"NCCL_IB_PKEY", "3"}};
  const ConnectedPair pair(64);
  EXPECT_OK(pair.a.end.Execute(pair.a.Request(RdmaOp::kWrite, 0, 0, 64)));
  EXPECT_THAT(
      log.Take(),
      ElementsAre(HasSubstr("rxe0 has no such GID"), HasSubstr("rxe0 is in no such partition"),
                  HasSubstr("rxe1 has no such GID"), HasSubstr("rxe1 is in no such partition")));
}

TEST(SiteTest, SevenRetriesEndAlsoOnSoftRoce) {
  const ScopedVariables set{
      {"NCCL_IB_TIMEOUT", "12"}, {"NCCL_IB_RETRY_CNT", "7"}, {"MORI_RDMA_PKEY", "0x7fff"}};
  const ConnectedPair pair(64, {.timeout = kPatience});
  pair.b.end.Abort();
  EXPECT_TRUE(Fails(pair.a.end.Execute(pair.a.Request(RdmaOp::kWrite, 0, 0, 64)),
                    absl::StatusCode::kUnavailable, "retry counter exceeded"));
}

TEST(SiteTest, ARelaxedRegionTakesWrites) {
  ConnectedPair pair(64);
  std::string target(64, 0);
  ASSERT_OK_AND_ASSIGN(
      const RdmaMemoryRegion region,
      pair.b.context.RegisterRdmaMemoryRegion(target.data(), 64, {.relaxed_ordering = true}));
  ASSERT_OK_AND_ASSIGN(pair.a.peer, RdmaRemoteRegion::Parse(region.Descriptor()));
  ASSERT_OK(pair.a.end.Execute(pair.a.Request(RdmaOp::kWrite, 0, 0, 64)));
  EXPECT_EQ(target, pair.a.memory);
}

TEST(SiteTest, NcclsInterfacesNarrowTheDefault) {
  CapturedLog log;
  const auto host = [](const char* list, const char* own = "") {
    const ScopedVariables set{{"NCCL_SOCKET_IFNAME", list}};
    EXPECT_EQ(HostForPeers("0.0.0.0", own), HostForMachines(own));
    return HostForMachines(own).value();
  };
  EXPECT_EQ(host("=veth0,veth"), "192.0.2.1");
  EXPECT_EQ(host("eth,veth1"), "192.0.2.2");
  EXPECT_EQ(host("^veth0,veth1,veth3"), "198.51.100.1");
  EXPECT_EQ(host("veth2", "veth3"), "198.51.100.2");
  EXPECT_EQ(host("lo"), host(""));
  EXPECT_THAT(log.Take(), IsEmpty());
  EXPECT_EQ(host("bond0"), host(""));
  EXPECT_THAT(log.Take(), ElementsAre(HasSubstr("NCCL_SOCKET_IFNAME is 'bond0', but")));
}

}  // namespace
}  // namespace mori::testing

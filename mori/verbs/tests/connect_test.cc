// What two ports agree on, for kinds of port that Soft-RoCE does not have.
#include <net/if.h>

#include <random>

#include "mori/base/tests/surroundings.h"
#include "mori/verbs/internal/path.h"
#include "mori/verbs/tests/fake_nic.h"
#include "tests/support/matchers.h"

namespace mori::testing {
namespace {

using enum absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Gids = std::vector<ibv_gid_entry>;
constexpr auto kGid = FakeNic::Gid;
constexpr auto kV1 = IBV_GID_TYPE_ROCE_V1;
constexpr auto kV2 = IBV_GID_TYPE_ROCE_V2;

class ConnectTest : public ::testing::Test {
 protected:
  FakeNic::Port& port(int side) { return nic_.devices[side].ports[0]; }

  // Connects an endpoint on each device, and keeps what each was told for receiving.
  absl::Status Connect(const RdmaEndpointOptions& options = {}) {
    MORI_ASSIGN_OR_RETURN(const RdmaContext context, nic_.Open());
    contexts_.clear();
    ends_.clear();
    for (const RdmaDevice& device : context.GetRdmaDeviceList()) {
      MORI_ASSIGN_OR_RETURN(const auto opened, device.CreateRdmaDeviceContext());
      MORI_ASSIGN_OR_RETURN(const auto end, opened.CreateRdmaEndpoint(options));
      contexts_.push_back(opened);
      ends_.push_back(end);
    }
    for (int side : {0, 1}) {
      MORI_ASSIGN_OR_RETURN(const auto peer,
                            RdmaEndpointHandle::Parse(ends_[1 - side].handle().Serialize()));
      MORI_RETURN_IF_ERROR(contexts_[side].ConnectEndpoint(ends_[side], peer));
      told_[side] = nic_.modifications.end()[-2].first;
    }
    return absl::OkStatus();
  }

  // The GIDs that both sides choose, each as "own index > peer's address".
  std::string Chosen(Gids first, Gids second) {
    port(0).gids = std::move(first);
    port(1).gids = std::move(second);
    if (const absl::Status status = Connect(); !status.ok()) return std::string(status.message());
    const auto text = [&](int side) {
      const ibv_global_route& route = told_[side].ah_attr.grh;
      return absl::StrCat(route.sgid_index, ">", RdmaGid{std::to_array(route.dgid.raw)}.ToString());
    };
    return text(0) + " " + text(1);
  }

  void UseInfiniBand(const char* second_gid) {
    for (int side : {0, 1}) {
      port(side).attributes.link_layer = IBV_LINK_LAYER_INFINIBAND;
      port(side).attributes.lid = 7 + side;
      port(side).gids = {kGid(0, side == 0 ? "fe80::1" : second_gid, IBV_GID_TYPE_IB),
                         kGid(1, "fe80::", IBV_GID_TYPE_IB)};
    }
  }

  FakeNic nic_{{{"fake0"}, {"fake1"}}};
  std::vector<RdmaDeviceContext> contexts_;
  std::vector<RdmaEndpoint> ends_;
  ibv_qp_attr told_[2];
};

TEST_F(ConnectTest, PicksARoutableRoceV2Gid) {
  EXPECT_EQ(Chosen({kGid(0, "fe80::1", kV2), kGid(1, "fd00::1", kV2)},
                   {kGid(0, "fe80::2", kV2), kGid(1, "fd00::2", kV2)}),
            "1>fd00::2 1>fd00::1");
  // The GIDs are in the order in which mlx5 lists them, and have gaps.
  EXPECT_EQ(
      Chosen({kGid(0, "fe80::1", kV1), kGid(1, "fe80::1", kV2), kGid(2, "10.0.0.1", kV1),
              kGid(3, "10.0.0.1", kV2)},
             {kGid(1, "fe80::2", kV2), kGid(200, "10.1.0.2", kV1), kGid(255, "10.1.0.2", kV2)}),
      "3>10.1.0.2 255>10.0.0.1");
  EXPECT_EQ(Chosen({kGid(0, "fd00::1", kV2), kGid(1, "10.0.0.1", kV2)},
                   {kGid(0, "fd00::2", kV2), kGid(1, "10.1.0.2", kV2)}),
            "1>10.1.0.2 1>10.0.0.1");
  // One port has only IPv6.
  EXPECT_EQ(Chosen({kGid(1, "10.0.0.1", kV2), kGid(5, "2001:db8::1", kV2)},
                   {kGid(0, "fe80::2", kV2), kGid(3, "2001:db8::2", kV2)}),
            "5>2001:db8::2 3>2001:db8::1");
  // An address that no server gave out is the last resort, and a shared subnet the first.
  EXPECT_EQ(
      Chosen({kGid(0, "169.254.0.1", kV2), kGid(1, "10.9.0.1", kV2), kGid(2, "10.2.0.1", kV2)},
             {kGid(0, "169.254.0.2", kV2), kGid(1, "10.2.0.2", kV2)}),
      "2>10.2.0.2 1>10.2.0.1");
  EXPECT_EQ(Chosen({kGid(0, "fe80::1", kV2), kGid(1, "10.0.0.1", kV2)}, {kGid(4, "fe80::2", kV2)}),
            "0>fe80::2 4>fe80::1");
  EXPECT_THAT(Chosen({kGid(0, "10.0.0.1", kV2)}, {kGid(0, "fd00::2", kV2)}),
              ::testing::HasSubstr("This one has 10.0.0.1 (RoCE v2), and the peer's has fd00::2"));
}

TEST(PathTest, BothSidesChooseTheSamePair) {
  std::mt19937 random(1);
  const char* const prefixes[] = {"10.0.0.", "10.0.1.", "169.254.0.", "fe80::", "fd00::", "fd01::"};
  int agreed = 0;
  for (int round = 0; round < 2000; ++round) {
    RdmaEndpointHandle sides[2];
    for (RdmaEndpointHandle& side : sides) {
      for (int index = random() % 5; index > 0; --index) {
        const auto entry = kGid(0, absl::StrCat(prefixes[random() % 6], random() % 8), kV2);
        side.gids.push_back({std::to_array(entry.gid.raw), RdmaProtocol(2 + random() % 2), index});
      }
    }
    const auto one = verbs::ChooseGids(sides[0], sides[1]);
    const auto other = verbs::ChooseGids(sides[1], sides[0]);
    ASSERT_EQ(one.ok(), other.ok());
    if (!one.ok()) continue;
    ++agreed;
    ASSERT_EQ((*one)->own.bytes, (*other)->peer.bytes);
    ASSERT_EQ((*one)->peer.bytes, (*other)->own.bytes);
    ASSERT_EQ((*one)->own.protocol, (*other)->own.protocol);
  }
  EXPECT_GT(agreed, 500);
}

TEST_F(ConnectTest, TheUserCanNameTheGidAndTheClass) {
  for (int side : {0, 1}) port(side).gids = {kGid(0, "fe80::1", kV2), kGid(3, "10.0.0.1", kV2)};
  ASSERT_OK(
      Connect({.gid_index = 0, .traffic_class = 104, .service_level = 3, .partition_index = 2}));
  EXPECT_EQ(nic_.modifications[0].first.pkey_index, 2);
  EXPECT_EQ(told_[0].ah_attr.grh.sgid_index, 0);
  EXPECT_EQ(told_[0].ah_attr.grh.traffic_class, 104);
  EXPECT_EQ(told_[0].ah_attr.sl, 3);
  EXPECT_TRUE(Refused(Connect({.gid_index = 2}), "gid_index is 2, but fake0 has no such GID"));
}

TEST_F(ConnectTest, TheSitesSettingsAreTheDefaults) {
  for (int side : {0, 1}) {
    port(side).gids = {kGid(0, "fe80::1", kV2), kGid(3, "10.0.0.1", kV2)};
    port(side).partition_keys = {0xffff, 0x0012, 0x8012};
  }
  // The last endpoint's attributes, from its three changes of state.
  const auto attributes = [&](const RdmaEndpointOptions& options) {
    nic_.modifications.clear();
    EXPECT_OK(Connect(options));
    const ibv_ah_attr& path = told_[1].ah_attr;
    const ibv_qp_attr& sending = nic_.modifications.back().first;
    return absl::StrCat(
        "class ", path.grh.traffic_class, " level ", path.sl, " gid ", path.grh.sgid_index,
        " partition ", nic_.modifications.at(1).first.pkey_index, " mtu ", 128 << told_[1].path_mtu,
        " timeout ", sending.timeout, " retries ", sending.retry_cnt);
  };
  EXPECT_EQ(attributes({}), "class 0 level 0 gid 3 partition 0 mtu 4096 timeout 16 retries 6");
  const ScopedVariables nccl{{"NCCL_IB_TC", "106"},      {"NCCL_IB_SL", "3"},
                             {"NCCL_IB_GID_INDEX", "0"}, {"NCCL_IB_PKEY", "1"},
                             {"NCCL_IB_TIMEOUT", "20"},  {"NCCL_IB_RETRY_CNT", "7"}};
  EXPECT_EQ(attributes({}), "class 106 level 3 gid 0 partition 1 mtu 4096 timeout 20 retries 7");
  const ScopedVariables own{{"MORI_RDMA_PKEY", "0x12"}, {"MORI_IB_PATH_MTU", "1024"}};
  EXPECT_EQ(attributes({}), "class 106 level 3 gid 0 partition 2 mtu 1024 timeout 20 retries 7");
  EXPECT_EQ(
      attributes({.gid_index = 3, .traffic_class = 0, .service_level = 0, .partition_index = 0}),
      "class 0 level 0 gid 3 partition 0 mtu 1024 timeout 20 retries 7");
}

TEST_F(ConnectTest, WhatAPortLacksIsAnErrorForMorisVariableAndAWarningForNccls) {
  CapturedLog log;
  for (int side : {0, 1}) port(side).partition_keys = {0xffff, 0};
  const auto connect = [&](const char* name, const char* value) {
    const ScopedVariables set{{name, value}};
    return Connect();
  };
  EXPECT_TRUE(Refused(connect("MORI_IB_GID_INDEX", "3"),
                      "MORI_IB_GID_INDEX is '3', but fake0 has no such GID"));
  EXPECT_TRUE(Refused(connect("MORI_RDMA_PKEY", "0x8012"),
                      "MORI_RDMA_PKEY is '0x8012', but port 1 of fake0 is in no such partition"));
  for (const auto& [name, value] : {std::pair("NCCL_IB_GID_INDEX", "3"),
                                    {"NCCL_IB_PKEY_VALUE", "0x8012"},
                                    {"NCCL_IB_PKEY", "1"},
                                    {"NCCL_IB_PKEY", "2"}}) {
    nic_.modifications.clear();
    EXPECT_OK(connect(name, value));
    EXPECT_EQ(nic_.modifications.at(0).first.pkey_index, 0);
    EXPECT_THAT(log.Take(), ElementsAre(HasSubstr(name), HasSubstr("fake1")));
  }
  UseInfiniBand("fe80::2");
  ASSERT_OK(connect("NCCL_IB_GID_INDEX", "0"));
  EXPECT_EQ(told_[0].ah_attr.is_global, 0);
  EXPECT_TRUE(log.records.empty());
}

TEST_F(ConnectTest, AnotherContainersGidIsTakenOnlyByItsIndex) {
  // Every namespace has 127.0.0.1. Another container's interface may have the same number.
  Gids shared = {kGid(0, "fe80::9", kV2), kGid(1, "fe80::1", kV2), kGid(2, "203.0.113.8", kV2),
                 kGid(3, "127.0.0.1", kV2)};
  for (int i : {1, 2, 3}) shared[i].ndev_ifindex = if_nametoindex("lo");
  EXPECT_EQ(Chosen(shared, {kGid(0, "203.0.113.9", kV2)}), "3>203.0.113.9 0>127.0.0.1");
  EXPECT_EQ(Chosen(shared, {kGid(0, "fe80::8", kV2)}), "1>fe80::8 0>fe80::1");
  port(1).gids = shared;
  ASSERT_OK(Connect({.gid_index = 2}));
  EXPECT_EQ(told_[0].ah_attr.grh.sgid_index, 2);
  const CapturedLog log;
  const ScopedVariables set{{"NCCL_IB_GID_INDEX", "2"}};
  ASSERT_OK(Connect());
  EXPECT_EQ(told_[0].ah_attr.grh.sgid_index, 3);
  EXPECT_EQ(log.records.size(), 2);
}

TEST_F(ConnectTest, TheAlternatePathHasItsOwnPortsIndexOfThePartition) {
  UseInfiniBand("fe80::2");
  for (const int side : {0, 1}) port(side).partition_keys = {0xffff, 0x8012};
  nic_.devices[0].ports.push_back(port(0));
  nic_.devices[0].ports[1].partition_keys = {0xffff, 0, 0x0012};
  nic_.devices[0].limits.device_cap_flags = IBV_DEVICE_AUTO_PATH_MIG;
  const ScopedVariables set{{"MORI_RDMA_PKEY", "0x8012"}, {"MORI_RDMA_ACK_TIMEOUT", "18"}};
  ASSERT_OK(Connect());
  ASSERT_OK(ends_[0].LoadAlternatePath(2, ends_[1].handle()));
  EXPECT_EQ(nic_.modifications.back().first.alt_pkey_index, 2);
  EXPECT_EQ(nic_.modifications.back().first.alt_timeout, 18);
}

TEST_F(ConnectTest, InfiniBandUsesLidsAndGidsOnlyWhereItMust) {
  UseInfiniBand("fe80::2");
  ASSERT_OK(Connect());
  EXPECT_EQ(ends_[0].handle().gids.size(), 1);
  for (int side : {0, 1}) {
    EXPECT_EQ(told_[side].ah_attr.dlid, 8 - side);
    EXPECT_EQ(told_[side].ah_attr.is_global, 0);
  }
  port(1).attributes.flags = IBV_QPF_GRH_REQUIRED;
  ASSERT_OK(Connect());
  EXPECT_TRUE(told_[0].ah_attr.is_global && told_[1].ah_attr.is_global);
  port(1).attributes.flags = 0;
  UseInfiniBand("fec0:0:0:1::2");
  EXPECT_TRUE(Fails(Connect(), kUnimplemented, "different InfiniBand subnets"));
  port(1) = {};
  EXPECT_TRUE(Fails(Connect(), kFailedPrecondition, "(InfiniBand), and the peer's has 192.0.2.1"));
}

TEST_F(ConnectTest, BothSidesKeepToTheLesserLimits) {
  port(1).attributes.active_mtu = IBV_MTU_512;
  nic_.devices[0].limits.max_qp_rd_atom = 4;
  ASSERT_OK(Connect());
  EXPECT_EQ(told_[0].path_mtu, IBV_MTU_512);
  EXPECT_EQ(told_[1].path_mtu, IBV_MTU_512);
  EXPECT_EQ(nic_.modifications.back().first.max_rd_atomic, 4);
}

TEST_F(ConnectTest, TakesTheFirstActivePortAndAsMuchInlineDataAsThereIs) {
  nic_.devices[0].ports.resize(2);
  port(0).attributes.state = IBV_PORT_DOWN;
  nic_.on_create_qp = [](const ibv_qp_cap& cap) { return cap.max_inline_data > 48 ? EINVAL : 0; };
  ASSERT_OK(Connect());
  EXPECT_EQ(told_[0].ah_attr.port_num, 2);
  EXPECT_EQ(ends_[0].inline_bytes(), 32);
  EXPECT_TRUE(Fails(Connect({.port = 1}), kFailedPrecondition, "port 1 of fake0 is down"));
  EXPECT_TRUE(Refused(Connect({.port = 3}), "the port of fake0 is 3, but must be from 1 to 2"));
}

TEST_F(ConnectTest, NoRouteFailsTheEndpointAndNamesThePeer) {
  nic_.on_modify = [](const ibv_qp_attr& to, int) {
    return to.qp_state == IBV_QPS_RTR ? ETIMEDOUT : 0;
  };
  EXPECT_TRUE(Fails(Connect(), kUnavailable, "fake1:1' at 192.0.2.1: finding a route"));
  EXPECT_FALSE(ends_[0].status().ok());
}

TEST_F(ConnectTest, MigratesWhereTheDeviceCan) {
  UseInfiniBand("fe80::2");
  for (const int side : {0, 1}) nic_.devices[side].ports.push_back(port(side));
  nic_.devices[1].ports[1].attributes.lid = 99;
  nic_.devices[0].limits.device_cap_flags = IBV_DEVICE_AUTO_PATH_MIG;
  ASSERT_OK(Connect());
  EXPECT_TRUE(Fails(ends_[1].LoadAlternatePath(2, ends_[0].handle()), kUnimplemented,
                    "fake1 has no path migration"));
  EXPECT_TRUE(Fails(ends_[0].ArmAlternatePath(), kFailedPrecondition, "no alternate path"));

  const auto last = [&] { return nic_.modifications.back(); };
  ASSERT_OK(ends_[0].LoadAlternatePath(2, ends_[1].HandleOnPort(2).value()));
  EXPECT_EQ(last().second, IBV_QP_STATE | IBV_QP_ALT_PATH);
  EXPECT_EQ(last().first.alt_port_num, 2);
  EXPECT_EQ(last().first.alt_ah_attr.dlid, 99);
  ASSERT_OK(ends_[0].ArmAlternatePath());
  EXPECT_EQ(last().first.path_mig_state, IBV_MIG_REARM);
  nic_.migration_state = IBV_MIG_REARM;
  EXPECT_EQ(ends_[0].migration_state().value(), RdmaMigrationState::kRearming);
  EXPECT_TRUE(Fails(ends_[0].MigrateToAlternatePath(), kFailedPrecondition, "is not armed"));
  nic_.migration_state = IBV_MIG_ARMED;
  ASSERT_OK(ends_[0].MigrateToAlternatePath());
  EXPECT_EQ(last().second, IBV_QP_STATE | IBV_QP_PATH_MIG_STATE);
  EXPECT_EQ(last().first.path_mig_state, IBV_MIG_MIGRATED);

  nic_.events = {{{.qp = nic_.last_qp}, IBV_EVENT_PATH_MIG},
                 {{.qp = nic_.last_qp}, IBV_EVENT_PATH_MIG_ERR}};
  for (const RdmaEventKind kind :
       {RdmaEventKind::kPathMigrated, RdmaEventKind::kPathMigrationFailed}) {
    const RdmaEvent event = contexts_[1].NextEvent(absl::ZeroDuration()).value().value();
    EXPECT_EQ(event.kind, kind);
    EXPECT_EQ(event.endpoint, ends_[1].handle().number);
  }
  EXPECT_FALSE(contexts_[1].NextEvent(absl::Milliseconds(1)).value());
}

TEST_F(ConnectTest, AChangedAddressIsAnEvent) {
  ASSERT_OK(Connect());
  for (const ibv_event_type type : {IBV_EVENT_GID_CHANGE, IBV_EVENT_LID_CHANGE}) {
    nic_.events = {{{.port_num = 1}, type}};
    const RdmaEvent event = contexts_[0].NextEvent(absl::ZeroDuration()).value().value();
    EXPECT_EQ(std::pair(event.kind, event.port), std::pair(RdmaEventKind::kAddressChanged, 1));
  }
}

TEST_F(ConnectTest, AHandleIsReadWholeOrRefused) {
  ASSERT_OK(Connect());
  std::string bytes = ends_[0].handle().Serialize();
  EXPECT_EQ(RdmaEndpointHandle::Parse(bytes).value(), ends_[0].handle());
  for (size_t size = 0; size < bytes.size(); ++size)
    EXPECT_TRUE(Refused(RdmaEndpointHandle::Parse(bytes.substr(0, size)), "endpoint handle"));
  bytes[15] = 2;
  EXPECT_TRUE(Refused(RdmaEndpointHandle::Parse(bytes), "has version 2, but this mori reads 1"));
  EXPECT_TRUE(Refused(RdmaEndpointHandle({.number = 1, .mtu = 1500}).Check(), "mtu is 1500"));
}

}  // namespace
}  // namespace mori::testing

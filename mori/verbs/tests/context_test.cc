// Finding devices, and choosing among them, on made-up machines.
#include <filesystem>
#include <fstream>

#include "absl/strings/str_join.h"
#include "mori/base/tests/surroundings.h"
#include "mori/device/device.h"
#include "mori/verbs/internal/topology.h"
#include "mori/verbs/tests/fake_nic.h"
#include "tests/support/matchers.h"

namespace mori::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

// NOLINTBEGIN(concurrency-mt-unsafe): there is no other thread.
class ContextTest : public ::testing::Test {
 protected:
  void SetUp() override { fs::remove_all(sysfs_); }
  void TearDown() override { unsetenv("MORI_RDMA_DEVICES"); }

  fs::path AddPci(const std::string& path, const char* kind, int numa_node) {
    fs::path device = sysfs_ / "devices" / path;
    fs::create_directories(device);
    fs::create_directories(sysfs_ / "bus/pci/devices");
    fs::create_directory_symlink(device, sysfs_ / "bus/pci/devices" / device.filename());
    std::ofstream(device / "class") << kind << "\n";
    std::ofstream(device / "vendor") << "0x10de\n";
    std::ofstream(device / "numa_node") << numa_node << "\n";
    return device;
  }
  void AddGpu(const std::string& path, int numa_node = 0) { AddPci(path, "0x030200", numa_node); }
  void AddNic(const std::string& name, const std::string& path, int numa_node = 0) {
    fs::create_directories(sysfs_ / "class/infiniband" / name);
    fs::create_directory_symlink(AddPci(path, "0x020700", numa_node),
                                 sysfs_ / "class/infiniband" / name / "device");
  }

  std::string Ports(const FakeNic& nic, const char* allowed, const char* bus_id = "") {
    setenv("MORI_RDMA_DEVICES", allowed, 1);
    const absl::StatusOr<RdmaContext> context = nic.Open(sysfs_);
    if (!context.ok()) return std::string(context.status().message());
    const auto ports = context->GetActivePortsNear({.bus_id = bus_id});
    if (!ports.ok()) return std::string(ports.status().message());
    return absl::StrJoin(*ports, " ", [](std::string* text, const RdmaActivePort& active) {
      absl::StrAppend(text, active.device.info().name, ":", active.port.number);
    });
  }

  // Each device's name with its distance.
  std::string Distances(const FakeNic& nic, const char* bus_id) {
    return absl::StrJoin(nic.Open(sysfs_)->GetActivePortsNear({.bus_id = bus_id}).value(), " ",
                         [](std::string* text, const RdmaActivePort& active) {
                           absl::StrAppend(text, active.device.info().name, "=", active.distance);
                         });
  }

  const fs::path sysfs_ = fs::path(::testing::TempDir()) / "sys";
};
// NOLINTEND(concurrency-mt-unsafe)

TEST_F(ContextTest, TheNearestNicComesFirst) {
  const std::string first_switch = "pci0000:10/0000:10:01.0/0000:11:00.0/";
  AddGpu(first_switch + "0000:12:00.0/0000:1b:00.0");
  AddNic("e", first_switch + "0000:12:01.0/0000:1c:00.0");
  AddNic("d", first_switch + "0000:12:02.0/0000:13:00.0/0000:14:00.0/0000:1d:00.0");
  AddNic("c", "pci0000:10/0000:10:02.0/0000:20:00.0");
  AddNic("b", "pci0000:30/0000:30:01.0/0000:31:00.0");
  AddNic("a", "pci0000:80/0000:80:01.0/0000:81:00.0", 1);
  AddGpu("pci0000:90/0000:90:01.0/0000:91:00.0", 1);
  const FakeNic nic({{"a"}, {"b"}, {"c"}, {"d"}, {"e"}, {"0"}});
  // CUDA gives a bus id in capitals.
  EXPECT_EQ(Ports(nic, "", "0000:1B:00.0"), "e:1 d:1 c:1 b:1 a:1 0:1");
  EXPECT_EQ(Ports(nic, "", "0000:91:00.0"), "a:1 e:1 d:1 c:1 b:1 0:1");
  EXPECT_EQ(Ports(nic, "", "0000:ff:00.0"), "0:1 e:1 d:1 c:1 b:1 a:1");
  EXPECT_EQ(Ports(nic, "a,c", "0000:1b:00.0"), "c:1 a:1");
}

TEST_F(ContextTest, GpusUnderOneSwitchShareItsFastestNics) {
  for (const char* slot : {"0", "1", "2"}) {
    const std::string port = absl::StrCat("pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:0", slot);
    AddGpu(absl::StrCat(port, ".0/0000:2", slot, ":00.0"));
    AddNic(absl::StrCat("n", slot), absl::StrCat(port, ".1/0000:3", slot, ":00.0"));
  }
  FakeNic nic({{"n0"}, {"n1"}, {"n2"}});
  nic.devices[0].ports[0].attributes.active_speed = 32;
  EXPECT_EQ(Ports(nic, "", "0000:20:00.0"), "n1:1 n2:1 n0:1");
  EXPECT_EQ(Ports(nic, "", "0000:21:00.0"), "n2:1 n1:1 n0:1");
  EXPECT_EQ(Ports(nic, "", "0000:22:00.0"), "n1:1 n2:1 n0:1");
}

TEST_F(ContextTest, DistanceGoesByClassThenSpeedAndTiesByAddress) {
  const std::string first_switch = "pci0000:10/0000:10:01.0/0000:11:00.0/";
  const std::string second_switch = first_switch + "0000:12:02.0/0000:13:00.0/";
  AddGpu(first_switch + "0000:12:00.0/0000:1b:00.0");
  AddNic("slow", first_switch + "0000:12:01.0/0000:1c:00.0");
  AddNic("y", second_switch + "0000:14:00.0/0000:1d:00.0");
  AddNic("x", second_switch + "0000:14:01.0/0000:1e:00.0");
  AddNic("far", "pci0000:80/0000:80:01.0/0000:81:00.0", 1);
  FakeNic nic({{"slow"}, {"x"}, {"y"}, {"far"}});
  nic.devices[0].ports[0].attributes.active_speed = 32;
  EXPECT_EQ(Distances(nic, "0000:1b:00.0"), "y=0 x=0 slow=1 far=2");
  EXPECT_EQ(Distances(nic, ""), "y=0 x=0 far=0 slow=1");

  // Link-local addresses count against a port only beside one that is as fast and has another.
  for (const int fast : {1, 2}) nic.devices[fast].ports[0].gids[0] = FakeNic::Gid(0, "fe80::1");
  EXPECT_EQ(Distances(nic, "0000:1b:00.0"), "slow=0 far=1 y=2 x=2");
  nic.devices[3].ports[0].gids[0] = FakeNic::Gid(0, "fe80::1");
  EXPECT_EQ(Distances(nic, "0000:1b:00.0"), "y=0 x=0 slow=1 far=2");
  nic.devices[2].ports[0].gids.clear();
  EXPECT_EQ(Distances(nic, "0000:1b:00.0"), "x=0 slow=1 far=2 y=3");
}

TEST_F(ContextTest, ADeviceKnowsTheCoresNearIt) {
  AddNic("a", "pci0000:10/0000:10:01.0");
  std::ofstream(sysfs_ / "class/infiniband/a/device/local_cpulist") << "2-4,66\n";
  const FakeNic nic({{"a"}, {"b"}});
  const std::vector<RdmaDevice> devices = nic.Open(sysfs_)->GetRdmaDeviceList();
  EXPECT_THAT(devices[0].CreateRdmaDeviceContext()->info().near_cores, ElementsAre(2, 3, 4, 66));
  EXPECT_THAT(devices[1].info().near_cores, IsEmpty());
  for (const char* list : {"", "x", "-1", "3-2", "1-", "1-2-3", "0-2147483647", "0-9,0-9"})
    EXPECT_THAT(verbs::ParseCoreList(list), IsEmpty()) << list;
}

TEST_F(ContextTest, NcclsListNarrowsTheChoiceWhereItCan) {
  CapturedLog log;
  FakeNic nic({{"mlx5_10"}, {"mlx5_1", {{}, {}}}, {"mlx5_2"}});
  nic.devices[2].ports[0].attributes.state = IBV_PORT_DOWN;
  const auto ports = [&](const char* list, const char* own = "") {
    const ScopedVariables set{{"NCCL_IB_HCA", list}};
    return Ports(nic, own);
  };
  EXPECT_EQ(ports("mlx5_1:1,mlx5_7"), "mlx5_1:1 mlx5_10:1");
  EXPECT_EQ(ports("^=mlx5_1"), "mlx5_10:1");
  EXPECT_EQ(ports("=mlx5_1", "mlx5_10"), "mlx5_10:1");
  EXPECT_THAT(log.Take(), IsEmpty());
  for (const char* list : {"bnxt", "mlx5_2"}) {
    EXPECT_EQ(ports(list), "mlx5_1:1 mlx5_1:2 mlx5_10:1");
    EXPECT_THAT(log.Take(), ElementsAre(HasSubstr("allows no port that is up here")));
  }
}

TEST_F(ContextTest, EfaIsLeftToLibfabric) {
  FakeNic nic({{"rdmap16s27"}, {"mlx5_0"}});
  nic.devices[0].limits.vendor_id = 0x1d0f;
  EXPECT_EQ(Ports(nic, ""), "mlx5_0:1");
  EXPECT_THAT(Ports(nic, "rdmap16s27"), HasSubstr("reach it through libfabric"));
}

TEST_F(ContextTest, PreparesForForkOnlyWhereTheKernelNeedsIt) {
  CapturedLog log;
  FakeNic nic;
  ASSERT_OK(nic.Open());
  EXPECT_EQ(nic.fork_status, IBV_FORK_UNNEEDED);
  for (int old_rdma_core = 0; old_rdma_core < 2; ++old_rdma_core) {
    nic.fork_status = IBV_FORK_DISABLED;
    ASSERT_OK(nic.Open());
    EXPECT_EQ(nic.fork_status, IBV_FORK_ENABLED);
    nic.library.is_fork_initialized = nullptr;
  }
  EXPECT_THAT(log.Take(), IsEmpty());
  nic.fork_error = EINVAL;
  ASSERT_OK(nic.Open());
  EXPECT_THAT(log.Take(), ElementsAre(HasSubstr("RDMAV_FORK_SAFE=1")));
}

TEST_F(ContextTest, TheListOfDevicesIsReadAsTyped) {
  FakeNic nic({{"mlx5_10"}, {"mlx5_1", {{}, {}}}, {"mlx5_2"}});
  nic.devices[2].ports[0].attributes.state = IBV_PORT_DOWN;
  EXPECT_EQ(Ports(nic, ""), "mlx5_1:1 mlx5_1:2 mlx5_10:1");
  EXPECT_EQ(Ports(nic, "mlx5_1"), "mlx5_1:1 mlx5_1:2");
  EXPECT_EQ(Ports(nic, " MLX5_10 , mlx5_1:2,"), "mlx5_1:2 mlx5_10:1");
  EXPECT_EQ(Ports(nic, "^mlx5_1:1, ^mlx5_10, elsewhere"), "mlx5_1:2");
  EXPECT_EQ(Ports(nic, "mlx5_3"),
            "MORI_RDMA_DEVICES names 'mlx5_3', but the ports here are mlx5_1:1, mlx5_1:2, "
            "mlx5_2:1, mlx5_10:1");
  nic.devices[1].ports[0].gids[0] = FakeNic::Gid(0, "fe80::1");
  EXPECT_EQ(Ports(nic, "", "0000:1b:00.0"), "mlx5_1:2 mlx5_10:1 mlx5_1:1");
  EXPECT_THAT(Ports(nic, "mlx5_2"), HasSubstr("port 1 of mlx5_2 is down"));
  EXPECT_THAT(Ports(nic, "^mlx5_1 mlx5_2 mlx5_10"), HasSubstr("leaves out every port"));
  EXPECT_EQ(nic.Open().value().FindRdmaDevice(" MLX5_2").value().info().name, "mlx5_2");
  EXPECT_TRUE(Refused(nic.Open().value().FindRdmaDevice("eth0"), "but there are: mlx5_1, mlx5_2"));
}

TEST_F(ContextTest, SaysWhyThereIsNoDevice) {
  const auto why = [&] { return Ports(FakeNic(std::vector<FakeNic::Device>()), ""); };
  EXPECT_THAT(why(), HasSubstr("RDMA is unavailable: the kernel has no RDMA device"));
  AddNic("mlx5_0", "pci0000:10/0000:10:01.0");
  EXPECT_THAT(why(), HasSubstr("modprobe ib_uverbs"));
  fs::create_directories(sysfs_ / "class/infiniband_verbs/uverbs0");
  EXPECT_THAT(why(), HasSubstr("install its providers"));
  EXPECT_THAT(Ports(FakeNic({{.name = "a", .open_error = EACCES}}), ""),
              HasSubstr("a: opening it: Permission denied. This user needs"));
  EXPECT_EQ(Ports(FakeNic({{.name = "a", .open_error = EACCES}, {"b"}}), ""), "b:1");
}

}  // namespace
}  // namespace mori::testing

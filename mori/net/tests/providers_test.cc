// What only EFA and Slingshot would exercise, with a made-up libfabric and a made-up sysfs.
#include <fcntl.h>

#include <filesystem>
#include <fstream>
#include <set>

#include "mori/net/fabric/format.h"
#include "mori/net/fabric/nic.h"
#include "mori/net/loop.h"
#include "mori/net/tests/fake_fabric.h"
#include "tests/support/forwarding_device.h"
#include "tests/support/matchers.h"

namespace mori::testing {
namespace {

namespace fs = std::filesystem;
using absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

class ExportingGpu final : public ForwardingDevice {
 public:
  explicit ExportingGpu(DeviceKind kind)
      : ForwardingDevice(*Device::Open("cpu").value(),
                         {.kind = kind, .ordinal = 3, .bus_id = "0000:2A:00.0"}) {}

  absl::StatusOr<DmaBuf> ExportDmaBuf(const void* /*data*/, int64_t /*bytes*/) override {
    return DmaBuf{Fd(open("/dev/null", O_RDONLY | O_CLOEXEC)), 16};
  }
  absl::StatusOr<SegmentList> ExportSegments(const void* data, int64_t bytes) override {
    if (segment_bytes == 0) return ForwardingDevice::ExportSegments(data, bytes);
    return SegmentList{.fds = {}, .segment_bytes = segment_bytes, .offset = 16};
  }

  int64_t segment_bytes = 0;
};

class ProvidersTest : public ::testing::Test {
 protected:
  ProvidersTest() {
    fs::create_directories(sysfs_ / "bus/pci/devices");
    fabric_.ports = {{"efa", "rdmap1-rdm"}};
  }
  ~ProvidersTest() override { fs::remove_all(sysfs_); }

  absl::StatusOr<net::Nics> Open() {
    return net::OpenFabricNics(settings_, {}, {&fabric_.library(), sysfs_});
  }
  std::vector<std::string> Names() {
    std::vector<std::string> names;
    for (const auto& nic : Open().value_or(net::Nics())) names.push_back(nic->info().name);
    return names;
  }
  // Opens the first NIC, and registers `memory_` with it.
  void Start() {
    nic_ = Open().value()[0];
    local_ = nic_->Register(memory_, nullptr, RdmaAccess::kReadWrite).value();
    key_ = nic_->ParseKey(local_->Key(), std::ssize(memory_)).value();
  }
  std::unique_ptr<net::Rail> RailTo(const std::string& name, net::RailOptions options = {}) {
    std::unique_ptr<net::Rail> rail = nic_->NewRail(options).value();
    EXPECT_OK(rail->Connect(net::fabric::Handle{nic_->Address(), name}.Serialize()));
    return rail;
  }
  void Post(net::Rail& rail, int count, bool reads = false) {
    const net::RailRequest request{.reads = reads,
                                   .local = local_.get(),
                                   .local_offset = 8,
                                   .remote = key_.get(),
                                   .remote_offset = 24,
                                   .bytes = 16};
    rail.Post(std::vector(count, request));
  }
  // A rail leaves the reading to another one that has just done it, but not twice.
  static absl::StatusOr<uint64_t> Completed(net::Rail& rail) {
    uint64_t completed = 0;
    for (int i = 0; i < 2; ++i) MORI_RETURN_IF_ERROR(rail.Poll(completed));
    return completed;
  }
  void AddToBus(const std::string& root, const std::string& id, const std::string& cores) {
    const fs::path place = sysfs_ / "devices" / root / "0000:00:01.0" / id;
    fs::create_directories(place);
    std::ofstream(place / "local_cpulist") << cores;
    fs::create_symlink(place, sysfs_ / "bus/pci/devices" / id);
  }

  const fs::path sysfs_ = fs::path(::testing::TempDir()) / absl::StrCat("sysfs", getpid());
  FakeFabric fabric_;
  Settings settings_{.transport = Transport::kLibfabric};
  std::vector<char> memory_ = std::vector<char>(64);
  std::shared_ptr<net::Nic> nic_;
  std::unique_ptr<net::Registration> local_;
  std::unique_ptr<net::RemoteKey> key_;
};

TEST_F(ProvidersTest, AutoAsksLibfabricOnlyWhereThereIsSuchANic) {
  settings_.transport = Transport::kAuto;
  fabric_.ports.push_back({"cxi", "cxi0"});
  const auto add_driver = [&](const std::string& device, const std::string& driver) {
    fs::create_directories(sysfs_ / "class/infiniband" / device / "device");
    fs::create_symlink("../" + driver, sysfs_ / "class/infiniband" / device / "device/driver");
  };
  add_driver("mlx5_0", "mlx5_core");
  fs::create_directories(sysfs_ / "class/infiniband/rxe0");
  fs::create_directories(sysfs_ / "class/cxi");
  EXPECT_TRUE(Fails(Open(), StatusCode::kFailedPrecondition, "no EFA or Slingshot"));
  EXPECT_EQ(fabric_.questions, 0);
  fs::create_directories(sysfs_ / "class/cxi/cxi0");
  EXPECT_THAT(Names(), ElementsAre("cxi0"));
  add_driver("rdmap1", "efa");
  EXPECT_THAT(Names(), ElementsAre("rdmap1"));
}

TEST_F(ProvidersTest, TakesEachAllowedPortOnceAndOpensItWhenUsed) {
  fabric_.ports = {{"efa", "a-rdm", 1, "efa-direct"},
                   {"efa", "b-rdm", 2, "efa-direct"},
                   {"efa", "c-rdm", 3, "efa-direct", "", /*is_up=*/false},
                   {"efa", "a-rdm", 1},
                   {"efa", "d-rdm", 4}};
  EXPECT_THAT(Names(), ElementsAre("a", "b"));
  EXPECT_EQ(fabric_.domains, 1);
  const auto nic = Open().value()[1];
  EXPECT_EQ(nic->info().details, "provider efa-direct, 200 Gb/s");
  EXPECT_TRUE(nic->info().keeps_words_whole && !nic->info().ordered);
  EXPECT_EQ(nic->DistanceTo("efa-direct"), 0);
  EXPECT_EQ(nic->DistanceTo("efa"), std::nullopt);
  EXPECT_TRUE(Refused(nic->NewRail({}).value()->Connect(net::fabric::Handle{"efa"}.Serialize()),
                      "the peer uses"));
  settings_.rdma_devices = "^a";
  EXPECT_THAT(Names(), ElementsAre("b"));
  settings_.rdma_devices = "mlx5_0";
  EXPECT_TRUE(Refused(Open(), "MORI_RDMA_DEVICES names"));
}

TEST_F(ProvidersTest, SaysWhyThereIsNoNic) {
  fabric_.max_bytes = 8192;
  EXPECT_TRUE(Fails(Open(), StatusCode::kUnimplemented, "rdmap1: its puts have at most 8192"));
  fabric_.domain_error = FI_EACCES;
  EXPECT_TRUE(Fails(Open(), StatusCode::kInternal, "rdmap1: opening a domain: Permission denied"));
  fabric_.ports.clear();
  EXPECT_TRUE(Fails(Open(), StatusCode::kFailedPrecondition, "FI_PROVIDER"));
}

TEST_F(ProvidersTest, AGpuTakesAllTheNicsOfItsSwitch) {
  fabric_.ports = {{"cxi", "cxi0", 0x10}, {"cxi", "cxi1", 0x2b}, {"cxi", "cxi2", 0x2c}};
  AddToBus("pci0000:10", "0000:10:00.0", "0-1");
  for (const char* const id : {"0000:2a:00.0", "0000:2b:00.0", "0000:2c:00.0"})
    AddToBus("pci0000:20", id, "4,6");
  ExportingGpu gpu(DeviceKind::kCuda);
  const net::Nics nics = Open().value();
  EXPECT_EQ(net::Nearest(nics, &gpu), 0b110);
  EXPECT_EQ(net::Nearest(nics, nullptr), 0b111);
  EXPECT_THAT(nics[1]->info().near_cores, ElementsAre(4, 6));
}

TEST_F(ProvidersTest, EfaGetsVirtualAddressesAndItsOwnKeys) {
  Start();
  const auto rail = RailTo("peer0001");
  Post(*rail, 1);
  const FakeFabric::Operation put = fabric_.operations.at(0);
  EXPECT_EQ(put.peer, "peer0001");
  EXPECT_EQ(put.local.iov_base, &memory_[8]);
  EXPECT_EQ(put.memory, fabric_.memories.at(0));
  EXPECT_EQ(std::tuple(put.remote.addr, put.remote.len, put.remote.key),
            std::tuple(reinterpret_cast<uintptr_t>(&memory_[24]), 16, 1001));
  EXPECT_EQ(put.flags, FI_COMPLETION | FI_DELIVERY_COMPLETE);
  EXPECT_TRUE(put.endpoint->has_events);
  EXPECT_EQ(put.endpoint->options, (std::map<int, bool>{{FI_OPT_CUDA_API_PERMITTED, false},
                                                        {FI_OPT_SHARED_MEMORY_PERMITTED, false}}));
  fabric_.End(0);
}

TEST_F(ProvidersTest, CxiGetsOffsetsAndRandomKeysThatAreBoundToTheTarget) {
  fabric_.ports = {{"cxi", "cxi0"}};
  Start();
  const auto constant = nic_->Register(memory_, nullptr, RdmaAccess::kReadOnly).value();
  const auto hidden = nic_->Register(memory_, nullptr, RdmaAccess::kLocal).value();
  const auto passive = RailTo("peer0001", {.passive = true});
  std::set<uint64_t> keys;
  std::vector<uint64_t> rights;
  for (const FakeFabric::Memory* memory : fabric_.memories) {
    ASSERT_TRUE(memory->is_enabled);
    EXPECT_THAT(passive->Handle(), HasSubstr(memory->bound_to->name));
    keys.insert(memory->key);
    rights.push_back(memory->attributes.access & (FI_READ | FI_REMOTE_READ | FI_REMOTE_WRITE));
  }
  EXPECT_EQ(keys.size(), 3);
  EXPECT_THAT(*keys.rbegin(), ::testing::AllOf(::testing::Gt(1 << 16), ::testing::Le(UINT32_MAX)));
  EXPECT_THAT(rights,
              ElementsAre(FI_READ | FI_REMOTE_READ | FI_REMOTE_WRITE, FI_REMOTE_READ, FI_READ));
  const auto rail = RailTo("peer0001");
  Post(*rail, 1, /*reads=*/true);
  EXPECT_EQ(fabric_.operations.at(0).remote.addr, 24);
}

TEST_F(ProvidersTest, OnCxiARailThatMustFenceHasKeysOfItsOwn) {
  fabric_.ports = {{"cxi", "cxi0"}};
  Start();
  const auto hidden = nic_->Register(memory_, nullptr, RdmaAccess::kLocal).value();
  auto passive = RailTo("peer0001", {.passive = true, .must_fence = true});
  const auto other = RailTo("peer0002", {.passive = true, .must_fence = true});
  EXPECT_TRUE(passive->fences());
  auto later = nic_->Register(memory_, nullptr, RdmaAccess::kReadWrite).value();
  EXPECT_EQ(fabric_.memories.size(), 7);
  const auto active = nic_->NewRail({}).value();
  ASSERT_OK(active->Connect(passive->Handle()));
  Post(*active, 1);
  key_ = nic_->ParseKey(later->Key(), std::ssize(memory_)).value();
  Post(*active, 1);
  const auto open_ones = [&] {
    return std::ranges::count_if(fabric_.operations, [&](const FakeFabric::Operation& put) {
      return std::ranges::any_of(fabric_.memories, [&](const FakeFabric::Memory* memory) {
        return memory->is_enabled && memory->key == put.remote.key;
      });
    });
  };
  EXPECT_EQ(open_ones(), 2);
  passive.reset();
  EXPECT_EQ(open_ones(), 0);
  EXPECT_EQ(fabric_.memories.size(), 5);
  later.reset();
  EXPECT_EQ(fabric_.memories.size(), 3);
}

TEST_F(ProvidersTest, GpuMemoryGoesAsADmaBufOrElseByItsAddress) {
  ExportingGpu cuda(DeviceKind::kCuda);
  ExportingGpu hip(DeviceKind::kHip);
  const auto add = [&](Device& gpu) {
    return Open().value()[0]->Register(std::span(memory_).subspan(16), &gpu, RdmaAccess::kLocal);
  };
  const auto registered = [&](Device& gpu) {
    const auto registration = add(gpu).value();
    return *fabric_.memories.back();
  };
  const FakeFabric::Memory memory = registered(cuda);
  EXPECT_EQ(std::tuple(memory.dma_buf.base_addr, memory.dma_buf.offset, memory.dma_buf.len),
            std::tuple(memory_.data(), 16, 48));
  EXPECT_EQ(std::pair(memory.attributes.iface, memory.attributes.device.cuda),
            std::pair(FI_HMEM_CUDA, 3));
  fabric_.ports[0].device_id = "0xefa1";
  EXPECT_EQ(registered(cuda).dma_buf.len, 0);
  fabric_.ports[0].device_id = "0xefa3";
  fabric_.takes_dma_buf = false;
  EXPECT_EQ(registered(cuda).dma_buf.len, 0);

  fabric_.avoids_cuda = false;
  EXPECT_TRUE(Fails(add(cuda), StatusCode::kUnimplemented, "GPUDirect"));
  EXPECT_EQ(registered(hip).attributes.iface, FI_HMEM_ROCR);
  fabric_.has_gpus = false;
  EXPECT_TRUE(Fails(add(hip), StatusCode::kUnimplemented, "takes no GPU's memory"));
  EXPECT_THAT(Open().value()[0]->info().details, HasSubstr("host memory only"));
}

TEST_F(ProvidersTest, CxiGetsGpuMemoryByItsAddressAndNeedsNoGdrCopy) {
  fabric_.ports = {{"cxi", "cxi0", 0, "cxi", "0x501"}};
  ExportingGpu gpu(DeviceKind::kCuda);
  for (const bool has_gdrcopy : {false, true}) {
    fabric_.avoids_cuda = has_gdrcopy;
    const auto registration = Open().value()[0]->Register(memory_, &gpu, RdmaAccess::kReadWrite);
    ASSERT_OK(registration.status());
    const FakeFabric::Memory& memory = *fabric_.memories.at(0);
    EXPECT_EQ(memory.dma_buf.len, 0);
    EXPECT_EQ(memory.attributes.iface, FI_HMEM_CUDA);
    EXPECT_FALSE(memory.bound_to->options.contains(FI_OPT_CUDA_API_PERMITTED));
  }
}

TEST_F(ProvidersTest, OnlyCxiIsRefusedGpuMemoryThatSpansSegments) {
  ExportingGpu gpu(DeviceKind::kCuda);
  const auto add = [&] { return Open().value()[0]->Register(memory_, &gpu, RdmaAccess::kLocal); };
  gpu.segment_bytes = 16 + std::ssize(memory_) - 1;
  EXPECT_OK(add().status());
  fabric_.ports = {{"cxi", "cxi0"}};
  EXPECT_TRUE(Fails(add(), StatusCode::kUnimplemented, "several segments"));
  ++gpu.segment_bytes;
  EXPECT_OK(add().status());
}

TEST_F(ProvidersTest, AKeyThatIsTakenIsDrawnAgain) {
  fabric_.ports = {{"cxi", "cxi0"}};
  Start();
  fabric_.taken_keys = 2;
  EXPECT_OK(nic_->Register(memory_, nullptr, RdmaAccess::kReadWrite).status());
  fabric_.taken_keys = 100;
  EXPECT_TRUE(Fails(nic_->Register(memory_, nullptr, RdmaAccess::kReadWrite),
                    StatusCode::kAlreadyExists, "registering"));
}

TEST_F(ProvidersTest, TheInitiatorRemembersOnlyEndpointsThatItCanMeetAgain) {
  Start();
  for (const bool must_fence : {false, false, true}) {
    const auto passive = nic_->NewRail({.passive = true, .must_fence = must_fence}).value();
    auto active = nic_->NewRail({}).value();
    ASSERT_OK(active->Connect(passive->Handle()));
    EXPECT_EQ(fabric_.addresses, must_fence ? 2 : 1);
    active.reset();
    EXPECT_EQ(fabric_.addresses, 1);
  }
}

TEST_F(ProvidersTest, AnErrorAboutNoRequestInFlightFailsNoRail) {
  Start();
  auto gone = RailTo("peer0001");
  const auto rail = RailTo("peer0002");
  Post(*gone, 1);
  Post(*rail, 2);
  std::vector<void*> contexts = {nullptr, memory_.data(), fabric_.operations[0].context,
                                 fabric_.operations[1].context,
                                 static_cast<char*>(fabric_.operations[2].context) + 8};
  fabric_.End(0);
  fabric_.End(0);
  EXPECT_EQ(Completed(*rail).value(), 1);
  gone.reset();
  for (void* const context : contexts) fabric_.Complain(context);
  EXPECT_EQ(Completed(*rail).value(), 0);
  fabric_.End(0);
  EXPECT_EQ(Completed(*rail).value(), 1);
}

TEST_F(ProvidersTest, CountsRequestsInOrderAndKeepsThoseThatAreRefused) {
  Start();
  fabric_.max_operations = 3;
  const auto rail = RailTo("peer0001", {.depth = 8});
  for (int round = 0; round < 3; ++round) {
    Post(*rail, 5);
    EXPECT_EQ(rail->room(), 3);
    fabric_.End(2);
    fabric_.End(1);
    EXPECT_EQ(Completed(*rail).value(), 0);
    ASSERT_EQ(fabric_.operations.size(), 3);
    fabric_.End(2);
    fabric_.End(0);
    EXPECT_EQ(Completed(*rail).value(), 3);
    fabric_.End(0);
    EXPECT_EQ(Completed(*rail).value(), 2);
  }
}

TEST_F(ProvidersTest, AnErrorFailsOnlyItsRail) {
  Start();
  const auto one = RailTo("peer0001");
  const auto other = RailTo("peer0002");
  const auto third = RailTo("peer0003");
  for (net::Rail* const rail : {one.get(), other.get(), third.get()}) Post(*rail, 1);
  fabric_.End(0, FI_EHOSTUNREACH);
  fabric_.End(1, FI_EACCES);
  fabric_.End(0);
  EXPECT_EQ(Completed(*other).value(), 1);
  EXPECT_TRUE(Fails(Completed(*one), StatusCode::kUnavailable, "unresponsive"));
  EXPECT_TRUE(Fails(Completed(*third), StatusCode::kPermissionDenied, "denied"));
}

TEST_F(ProvidersTest, AThousandPeersTakeTwoEndpointsAndOneReadForATurn) {
  Start();
  std::vector<std::unique_ptr<net::Rail>> rails;
  for (int peer = 0; peer < 1000; ++peer) {
    for (const bool passive : {false, true, true})
      rails.push_back(RailTo(absl::StrCat("peer", 1000 + peer), {passive, 8}));
  }
  EXPECT_EQ(fabric_.endpoints.size(), 2);
  EXPECT_EQ(fabric_.addresses, 2000);
  EXPECT_FALSE(rails[1]->fences());
  uint64_t steps = 0;
  for (int turn = 0; turn < 5; ++turn) {
    for (const auto& rail : rails) ASSERT_OK(rail->Poll(steps));
  }
  EXPECT_EQ(fabric_.reads, 5);
  rails.clear();
  EXPECT_EQ(fabric_.addresses, 0);
}

TEST_F(ProvidersTest, APassiveEndHasItsOwnEndpointToFenceOrToEmulate) {
  for (const bool emulates : {false, true}) {
    fabric_.emulates_writes = emulates;
    Start();
    const size_t before = fabric_.endpoints.size();
    auto rail = RailTo("peer0001", {.passive = true, .must_fence = !emulates});
    EXPECT_TRUE(rail->fences());
    EXPECT_EQ(fabric_.endpoints.size(), before + 1);
    rail.reset();
    EXPECT_EQ(fabric_.endpoints.size(), before);
  }
}

TEST_F(ProvidersTest, ASleepingLoopWakesForAProviderWithoutADescriptor) {
  Start();
  struct Passive final : net::Task {
    void Watch(net::Poller& poller) override {
      if (poller.sleeps()) rail->Watch(poller);
    }
    net::Pace Progress(int64_t /*slice*/) override {
      ++turns;
      return net::Pace::kIdle;
    }
    std::unique_ptr<net::Rail> rail;
    int turns = 0;
  } task;
  task.rail = RailTo("peer0001", {.passive = true});
  const auto loop = net::Loop::Start().value();
  const auto start = absl::Now();
  const std::scoped_lock lock(*loop);
  loop->Add(task);
  EXPECT_TRUE(loop->Await(Deadline(absl::Seconds(30)), [&] { return task.turns > 8; }).value());
  loop->Remove(task);
  EXPECT_GE(fabric_.reads, 8);
  EXPECT_GT(absl::Now() - start, absl::Milliseconds(40));
}

TEST_F(ProvidersTest, ARailThatIsDestroyedWaitsForItsRequestsOrClosesTheInitiator) {
  Start();
  auto quick = RailTo("peer0001");
  auto stuck = RailTo("peer0002");
  const auto healthy = RailTo("peer0003");
  Post(*quick, 2);
  const std::string first = fabric_.operations[0].endpoint->name;
  fabric_.on_read = [&] {
    if (!fabric_.operations.empty() && fabric_.operations.back().peer != "peer0002")
      fabric_.End(fabric_.operations.size() - 1);
  };
  quick.reset();
  EXPECT_EQ(fabric_.operations.size(), 0);

  fabric_.max_operations = 2;
  Post(*stuck, 1);
  Post(*healthy, 2);
  EXPECT_EQ(fabric_.operations[0].endpoint->name, first);
  stuck.reset();
  EXPECT_EQ(fabric_.operations.size(), 0);
  fabric_.on_read = [] {};
  EXPECT_EQ(Completed(*healthy).value(), 1);
  EXPECT_EQ(fabric_.operations.at(0).peer, "peer0003");
  EXPECT_NE(fabric_.operations.at(0).endpoint->name, first);
  fabric_.End(0);
  EXPECT_EQ(Completed(*healthy).value(), 1);
}

TEST_F(ProvidersTest, ClosingTheInitiatorFailsTheOtherRailsThatAreStuck) {
  Start();
  auto one = RailTo("peer0001");
  const auto other = RailTo("peer0002");
  Post(*one, 1);
  Post(*other, 1);
  one.reset();
  EXPECT_TRUE(Fails(Completed(*other), StatusCode::kUnavailable, "does not answer"));
}

TEST_F(ProvidersTest, RequestsDoNotOutliveTheirRegistration) {
  Start();
  fabric_.max_operations = 1;
  const auto rail = RailTo("peer0001");
  Post(*rail, 2);
  local_.reset();
  EXPECT_TRUE(Fails(Completed(*rail), StatusCode::kCancelled, "deregistered"));
  EXPECT_EQ(fabric_.operations.size(), 0);
}

}  // namespace
}  // namespace mori::testing

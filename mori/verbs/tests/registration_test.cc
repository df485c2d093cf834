// Registering what the guest does not have: GPU memory, and gigabytes.
#include <sys/eventfd.h>
#include <unistd.h>

#include "mori/device/cpu_device.h"
#include "mori/verbs/extras/receive_pool.h"
#include "mori/verbs/tests/fake_nic.h"
#include "tests/support/matchers.h"

namespace mori::testing {
namespace {

using ::testing::ElementsAre;
using Registered = FakeNic::Registered;
constexpr uint64_t kAllocation = 0x7f0000000000;

// A GPU whose dma-buf is of the whole allocation, as ROCm's is.
class FakeGpu final : public CpuDevice {
 public:
  FakeGpu() : CpuDevice({.kind = DeviceKind::kCuda}) {}

  absl::StatusOr<DmaBuf> ExportDmaBuf(const void* data, int64_t /*bytes*/) override {
    if (!exports) return absl::UnimplementedError("the driver is too old");
    return DmaBuf{Fd(eventfd(0, 0)),
                  static_cast<int64_t>(reinterpret_cast<uintptr_t>(data) - kAllocation)};
  }

  bool exports = true;
};

class RegistrationTest : public ::testing::Test {
 protected:
  absl::StatusOr<RdmaMemoryRegion> Register(int64_t offset, int64_t bytes, Device* device,
                                            bool relaxed = false) {
    nic_.registered.clear();
    return nic_.Open()->GetRdmaDeviceList()[0].CreateRdmaDeviceContext()->RegisterRdmaMemoryRegion(
        reinterpret_cast<void*>(kAllocation + offset), bytes,
        {.device = device, .relaxed_ordering = relaxed});
  }
  void TearDown() override { EXPECT_EQ(nic_.objects, 0); }

  FakeNic nic_;
  FakeGpu gpu_;
};

TEST_F(RegistrationTest, ASliceGoesByDmaBufAtItsOffsetInEveryChunk) {
  nic_.devices[0].limits.max_mr_size = 8192 + 100;
  EXPECT_EQ(Register(5000, 10000, &gpu_).value().kind(), RdmaMemoryKind::kDmaBuf);
  EXPECT_THAT(nic_.registered, ElementsAre(Registered{kAllocation + 5000, 7288, 5000},
                                           Registered{kAllocation + 12288, 2712, 12288}));
}

TEST_F(RegistrationTest, WithoutDmaBufItIsPeerMemory) {
  const auto expect_peer_memory = [&] {
    EXPECT_EQ(Register(5000, 100, &gpu_).value().kind(), RdmaMemoryKind::kPeerMemory);
    EXPECT_THAT(nic_.registered, ElementsAre(Registered{kAllocation + 5000, 100, -1}));
  };
  nic_.on_register = [](const Registered& what) {
    return what.dma_buf_offset < 0 ? 0 : EOPNOTSUPP;
  };
  expect_peer_memory();
  gpu_.exports = false;
  expect_peer_memory();
  gpu_.exports = true;
  nic_.library.reg_dmabuf_mr = nullptr;
  expect_peer_memory();
}

TEST_F(RegistrationTest, OrderingIsRelaxedWhereItIsAskedForAndTheProviderHasIt) {
  for (const bool has_it : {true, false}) {
    nic_.on_register = [&](const Registered& what) { return what.relaxed && !has_it ? EINVAL : 0; };
    ASSERT_OK(Register(8, 100, nullptr, /*relaxed=*/true));
    EXPECT_THAT(nic_.registered, ElementsAre(Registered{kAllocation + 8, 100, -1, has_it}));
    ASSERT_OK(Register(8, 100, &gpu_, /*relaxed=*/true));
    EXPECT_THAT(nic_.registered, ElementsAre(Registered{kAllocation + 8, 100, 8, has_it}));
  }
}

TEST_F(RegistrationTest, MorisOwnBuffersStartAPage) {
  const RdmaDeviceContext context =
      nic_.Open()->GetRdmaDeviceList()[0].CreateRdmaDeviceContext().value();
  ASSERT_OK(verbs::ReceivePool::Create(context.domain(), 3, 10));
  ASSERT_EQ(nic_.registered.size(), 1);
  EXPECT_EQ(nic_.registered[0].address % getpagesize(), 0);
}

TEST_F(RegistrationTest, WithNeitherTheCallerMustStage) {
  gpu_.exports = false;
  nic_.on_register = [](const Registered&) { return EFAULT; };
  EXPECT_TRUE(Fails(
      Register(0, 100, &gpu_), absl::StatusCode::kUnimplemented,
      "so stage it through host memory (the driver is too old; as peer memory: Bad address)"));
  EXPECT_TRUE(Refused(Register(0, 100, nullptr), "on a GPU that the options do not name"));
}

TEST_F(RegistrationTest, ANicThatTakesLessThanItClaimsGetsGibibytes) {
  constexpr uint64_t kGib = 1 << 30;
  nic_.on_register = [](const Registered& what) { return what.bytes > 2 * kGib ? EINVAL : 0; };
  EXPECT_EQ(Register(0, 4 * kGib + 1, nullptr).value().size(), 4 * kGib + 1);
  ASSERT_EQ(nic_.registered.size(), 5);
  EXPECT_EQ(nic_.registered.back(), (Registered{kAllocation + 4 * kGib, 1, -1}));
}

}  // namespace
}  // namespace mori::testing

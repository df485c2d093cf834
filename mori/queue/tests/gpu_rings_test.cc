// Where the rings of direct queues go, and how they share a GPU's segments.
#include "mori/queue/host/gpu_rings.h"

#include "mori/queue/tests/pretend_gpu.h"
#include "tests/support/matchers.h"

namespace mori::testing {
namespace {

using queue::GpuRings;
using Place = std::optional<GpuRings::Way>;  // nothing for host memory

Place PlaceOf(const GpuRings* rings) { return rings == nullptr ? Place() : rings->way(); }

TEST(GpuRingsTest, TheFirstPlaceThatPassesTheSelfTestIsChosen) {
  PretendGpu gpu;
  const std::vector<Place> places = {GpuRings::Way::kDmaBuf, GpuRings::Way::kPeerMemory, {}};
  for (size_t failures = 0; failures <= places.size(); ++failures) {
    std::vector<Place> tried;
    const auto chosen = GpuRings::Choose(gpu, [&](const GpuRings* rings) {
      tried.push_back(PlaceOf(rings));
      if (tried.size() > failures) return absl::OkStatus();
      return absl::DataLossError(rings == nullptr ? "in host memory" : "on the GPU");
    });
    EXPECT_EQ(tried, std::vector(places.begin(), places.begin() + std::min<int>(failures + 1, 3)));
    if (failures == places.size()) {
      EXPECT_TRUE(Fails(chosen, absl::StatusCode::kDataLoss, "in host memory"));
    } else {
      ASSERT_OK(chosen);
      EXPECT_EQ(PlaceOf(chosen->get()), places[failures]);
    }
  }
}

TEST(GpuRingsTest, ACpuTriesOnlyHostMemory) {
  int tries = 0;
  ASSERT_OK_AND_ASSIGN(const auto chosen,
                       GpuRings::Choose(*Device::Open("cpu").value(), [&](const GpuRings* rings) {
                         ++tries;
                         EXPECT_EQ(rings, nullptr);
                         return absl::OkStatus();
                       }));
  EXPECT_EQ(chosen, nullptr);
  EXPECT_EQ(tries, 1);
}

TEST(GpuRingsTest, RingsShareSegmentsThatGoWithTheLastOfThem) {
  constexpr int64_t kBytes = 64 << 10;
  PretendGpu gpu;
  GpuRings rings(gpu, GpuRings::Way::kDmaBuf);
  std::vector<Memory> taken;
  for (int i = 0; i < 34; ++i) {
    const int64_t bytes = i == 33 ? 64 * kBytes : kBytes;
    ASSERT_OK_AND_ASSIGN(const Memory pages, rings.Take(bytes));
    ASSERT_EQ(std::count(pages.get(), pages.get() + bytes, 0), bytes);
    std::fill_n(pages.get(), bytes, 1);
    taken.push_back(pages);
    EXPECT_EQ(gpu.CountSegments(), i < 32 ? 1 : i - 30);
  }
  taken.resize(1);
  EXPECT_EQ(gpu.CountSegments(), 1);
  ASSERT_OK_AND_ASSIGN(const Memory fresh, rings.Take(kBytes));
  EXPECT_EQ(std::count(fresh.get(), fresh.get() + kBytes, 0), kBytes);
}

}  // namespace
}  // namespace mori::testing

// The primitives for rows give the same bits on every device.
#include "tests/support/ranks.h"
#include "tests/support/row_cases.h"

namespace mori::testing {
namespace {

class PrimitivesTest : public RanksTest {};

TEST_P(PrimitivesTest, CopySumAndQuantizeAnyBitsAtAnyAlignment) {
  Run({1}, [](Rank& rank) {
    for (int i = 0; i < (OnGpu() ? 2100 : 336); ++i) {
      const RowCase test(i, 70);
      char* memory = rank.Upload(test.memory());
      ASSERT_OK(rank.Launch<RowsKernel>(test.ArgsAt(memory)));
      ASSERT_TRUE(test.IsDone(rank.Read(memory, std::ssize(test.memory()))));
      rank.FreeAll();
    }
  });
}

TEST_P(PrimitivesTest, AGraphRunsWhenReplayedAndNotWhenCaptured) {
  Run({1}, [](Rank& rank) {
    char* from = rank.Upload({1, 2});
    char* to = rank.Upload({0, 0});
    ASSERT_OK_AND_ASSIGN(const Graph graph, rank.device().Capture(rank.stream(), [&] {
      EXPECT_TRUE(rank.device().IsCapturing(rank.stream()).value());
      EXPECT_FALSE(rank.device().IsIdle(rank.stream()).value());
      return rank.SlowCopy(to, from, 2);
    }));
    EXPECT_FALSE(rank.device().IsCapturing(rank.stream()).value());
    EXPECT_EQ(rank.Read(to, 2), (Bytes{0, 0}));
    rank.Write(from, {3, 4});
    ASSERT_OK(graph(rank.stream()));
    EXPECT_EQ(rank.Read(to, 2), (Bytes{3, 4}));
  });
}

TEST_P(PrimitivesTest, ADmaBufHoldsTheSliceOrIsRefusedAsUnsupported) {
  Run({1}, [](Rank& rank) {
    const char* slice = rank.Upload(Bytes(1 << 20)) + 5000;
    const absl::StatusOr<DmaBuf> exported = rank.device().ExportDmaBuf(slice, 9000);
    RecordProperty("dma_buf", exported.status().ToString());
    if (!exported.ok()) {
      EXPECT_TRUE(Fails(exported, absl::StatusCode::kUnimplemented, "dma-buf"));
      return;
    }
    EXPECT_EQ(exported->offset % 4096, reinterpret_cast<intptr_t>(slice) % 4096);
    EXPECT_GE(lseek(exported->fd.get(), 0, SEEK_END), exported->offset + 9000);
  });
}

MORI_TEST_ON(PrimitivesTest, ThreadPlatforms());

TEST(OpenTest, ReadsNamesAsTypedAndNeverFallsBack) {
  EXPECT_EQ(Device::Open(" CPU:0 ").value()->name(), "cpu");
  EXPECT_TRUE(Refused(Device::Open("gpu"), "must be one of: cpu, cuda, hip"));
  EXPECT_TRUE(Refused(Device::Open("cuda:first"), "a number must follow"));
  EXPECT_TRUE(Refused(Device::Open("cpu:1"), "the last one is number 0"));
  for (const char* name : {"cuda", "hip"}) {
    const absl::StatusOr<Device*> device = Device::Open(name);
    EXPECT_THAT(device.ok() ? (*device)->name() : std::string(device.status().message()),
                ::testing::StartsWith(name));
  }
}

}  // namespace
}  // namespace mori::testing

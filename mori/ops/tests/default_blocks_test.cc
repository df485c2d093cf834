// The default blocks of a MoE plan and of a Collectives, on GPUs that are only described.
#include <ostream>

#include "gtest/gtest.h"
#include "mori/ops/collectives/sizing.h"
#include "mori/ops/moe/host/sizing.h"
#include "tests/support/matchers.h"

namespace mori::testing {
namespace {

using collectives::Sizing;

struct Gpu {
  const char* name;
  DeviceKind kind;
  int multiprocessors;
  int blocks;  // by default, with 8 of them on one node

  DeviceInfo info() const {
    return {.kind = kind,
            .resident_blocks = multiprocessors,
            .workers_per_block = kind == DeviceKind::kHip ? 16 : 32};
  }
};

void PrintTo(const Gpu& gpu, std::ostream* out) { *out << gpu.name; }

class DefaultBlocksTest : public ::testing::TestWithParam<Gpu> {
 protected:
  static int ForMoe(const MoeOptions& options, int room, bool one_node = true) {
    return moe::ChooseBlocks(options, GetParam().info(), room, one_node).value();
  }
  static int ForCollectives(const CollectivesOptions& options, int room, int ranks = 8,
                            bool one_node = true) {
    return Sizing::OwnBlocks(options, GetParam().info(), room, ranks, one_node);
  }
  static int whole() { return GetParam().multiprocessors; }
};

TEST_P(DefaultBlocksTest, FollowTheGpuOnOneNode) {
  EXPECT_EQ(ForMoe({}, whole()), GetParam().blocks);
  EXPECT_EQ(ForCollectives({}, whole()), GetParam().blocks);
}

TEST_P(DefaultBlocksTest, AreNoMoreThanUsualAcrossNodes) {
  EXPECT_EQ(ForMoe({}, whole(), /*one_node=*/false), Min(32, GetParam().blocks));
  EXPECT_EQ(ForCollectives({}, whole(), 2, /*one_node=*/false), Min(32, GetParam().blocks));
}

TEST_P(DefaultBlocksTest, GiveWayToTheOption) {
  EXPECT_EQ(ForMoe({.blocks = 100}, whole()), Min(100, whole()));
  EXPECT_EQ(ForCollectives({.blocks = 100}, whole()), Min(100, whole()));
}

TEST_P(DefaultBlocksTest, FitTogetherInAnyShareOfTheGpu) {
  for (const int slots : {1, 2, 3, 16}) {
    for (int room = 2 * slots; room <= whole(); ++room) {
      ASSERT_LE(slots * ForMoe({.slots = slots}, room) + ForCollectives({}, room), room)
          << slots << " slots";
    }
  }
}

TEST_P(DefaultBlocksTest, ExceedTheUsualOnlyIfTheWorkspaceLeavesThemLargeSlots) {
  for (const int64_t workspace_bytes : {1 << 20, 16 << 20, 32 << 20, 256 << 20}) {
    for (const int ranks : {1, 2, 8, 16, 32}) {
      const int blocks = ForCollectives({.workspace_bytes = workspace_bytes}, whole(), ranks);
      ASSERT_OK_AND_ASSIGN(const Sizing sizing,
                           Sizing::Create(GetParam().info(), ranks, blocks, workspace_bytes));
      EXPECT_GE(blocks, Min(32, GetParam().blocks));
      EXPECT_TRUE(blocks <= 32 || sizing.layout().slot_bytes() >= 16 << 10) << ranks << " ranks";
    }
  }
}

// A one-shot needs room for its packets, which more blocks must not take away.
TEST_P(DefaultBlocksTest, KeepTheOneShotsLimit) {
  ASSERT_OK_AND_ASSIGN(const Sizing sizing,
                       Sizing::Create(GetParam().info(), 8, ForCollectives({}, whole()),
                                      CollectivesOptions().workspace_bytes));
  EXPECT_EQ(sizing.AlgorithmFor(27 << 10), AllReduceAlgorithm::kOneShot);
  EXPECT_EQ(sizing.AlgorithmFor(28 << 10), AllReduceAlgorithm::kTwoShot);
}

constexpr Gpu kGpus[] = {
    {"A100", DeviceKind::kCuda, 108, 32},  {"H100", DeviceKind::kCuda, 132, 32},
    {"L40S", DeviceKind::kCuda, 142, 32},  {"B200", DeviceKind::kCuda, 148, 48},
    {"MI210", DeviceKind::kHip, 104, 34},  {"MI300A", DeviceKind::kHip, 228, 76},
    {"MI300X", DeviceKind::kHip, 304, 80}, {"MI300X_CPX", DeviceKind::kHip, 38, 19},
    {"MI355X", DeviceKind::kHip, 256, 80}};
INSTANTIATE_TEST_SUITE_P(, DefaultBlocksTest, ::testing::ValuesIn(kGpus),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace mori::testing

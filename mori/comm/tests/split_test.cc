// Splitting a communicator into groups.
#include "mori/comm/communicator.h"
#include "tests/support/ranks.h"

namespace mori::testing {
namespace {

class SplitTest : public RanksTest {};
MORI_TEST_ON(SplitTest, RealPlatforms());

// The ranks that `group` has, by their numbers in the whole, as its own memory shows them.
Bytes MembersOf(Rank& rank, Communicator& group) {
  const absl::StatusOr<SymmetricMemory> memory = group.Allocate(1);
  EXPECT_OK(memory);
  if (!memory.ok()) return {};
  rank.Write(memory->data(), {static_cast<uint8_t>(rank.rank())});
  EXPECT_OK(group.HostBarrier());
  Bytes members;
  for (int peer = 0; peer < group.size(); ++peer)
    members.push_back(rank.Read(memory->PeerPointer(peer), 1)[0]);
  EXPECT_EQ(members[group.rank()], rank.rank());
  return members;
}

TEST_P(SplitTest, GroupsAreOrderedByKeyAndThenByRank) {
  Run({5}, [](Rank& rank) {
    constexpr int kColors[] = {7, 0, 7, -1, 7};
    constexpr int kKeys[] = {3, 0, -2, 0, 3};
    const int color = kColors[rank.rank()];
    ASSERT_OK_AND_ASSIGN(std::optional<Communicator> group,
                         rank.comm().Split(color, kKeys[rank.rank()]));
    ASSERT_EQ(group.has_value(), color >= 0);
    if (group.has_value()) {
      EXPECT_EQ(MembersOf(rank, *group), (color == 7 ? Bytes{2, 0, 4} : Bytes{1}));
      ASSERT_OK_AND_ASSIGN(std::optional<Communicator> half, group->Split(group->rank() / 2));
      if (color == 7 && half.has_value()) {
        EXPECT_EQ(MembersOf(rank, *half), (rank.rank() == 4 ? Bytes{4} : Bytes{2, 0}));
      }
    }
    EXPECT_OK(rank.comm().HostBarrier());
  });
}

TEST_P(SplitTest, AGroupFailsAloneAndOutlivesTheWhole) {
  Run({4}, [](Rank& rank) {
    const int own = rank.rank();
    ASSERT_OK_AND_ASSIGN(std::optional<Communicator> split, rank.comm().Split(own % 2));
    if (!split.has_value()) FAIL();
    Communicator& group = *split;
    rank.Meet();
    if (own == 3) group.Abort();
    if (own % 2 == 1) {
      EXPECT_TRUE(Blames(group.HostBarrier(), absl::StatusCode::kAborted, 1));
    }
    EXPECT_OK(rank.comm().HostBarrier());
    rank.Meet();
    rank.Close();
    if (own % 2 == 0) {
      EXPECT_EQ(MembersOf(rank, group), (Bytes{0, 2}));
    }
  });
}

}  // namespace
}  // namespace mori::testing

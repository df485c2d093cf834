// The symmetric heap, through a communicator.
#include "tests/support/ranks.h"

namespace mori::testing {
namespace {

class HeapTest : public RanksTest {};

TEST_P(HeapTest, EveryRankReachesEveryPartAndItStartsAsZeros) {
  Run({3}, [](Rank& rank) {
    for (const int64_t bytes : {0, 3, 4096, (2 << 20) + 1}) {
      ASSERT_OK_AND_ASSIGN(SymmetricMemory memory, rank.comm().Allocate(bytes));
      ASSERT_EQ(memory.bytes(), bytes);
      EXPECT_TRUE(rank.Read(memory.data(), bytes) == Bytes(bytes, 0));
      EXPECT_EQ(memory.PeerPointer(3), nullptr);
      const char* mine = rank.Upload(Bytes(bytes, 1 + rank.rank()));
      rank.Meet();
      ASSERT_OK(rank.SlowCopy(memory.PeerPointer((rank.rank() + 1) % 3), mine, bytes));
      ASSERT_OK(rank.Finish());
      rank.Meet();
      for (int peer = 0; peer < 3; ++peer) {
        EXPECT_TRUE(rank.Read(memory.PeerPointer(peer), bytes) == Bytes(bytes, 1 + (peer + 2) % 3));
      }
      ASSERT_OK(rank.comm().Free(memory));
      EXPECT_EQ(memory.data(), nullptr);
    }
  });
}

TEST_P(HeapTest, OnlyItsOwnCommunicatorFreesMemory) {
  Run({2}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(SymmetricMemory memory, rank.comm().Allocate(8));
    ASSERT_OK_AND_ASSIGN(std::optional<Communicator> alone, rank.comm().Split(rank.rank(), 0));
    EXPECT_TRUE(Refused(alone->Free(memory), "not this communicator's"));
    EXPECT_OK(rank.comm().Free(memory));
  });
}

TEST_P(HeapTest, APartOutlivesItsOwnersHandleAndCommunicator) {
  Run({2}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(SymmetricMemory memory, rank.comm().Allocate(2));
    rank.Write(memory.data(), {7, static_cast<uint8_t>(rank.rank())});
    rank.Close();
    if (rank.rank() == 0) memory = {};
    rank.Meet();
    if (rank.rank() == 1) {
      EXPECT_EQ(rank.Read(memory.PeerPointer(0), 2), (Bytes{7, 0}));
    }
  });
}

TEST_P(HeapTest, ARefusalReachesAllRanksAndLeavesTheCommunicatorUsable) {
  Run({2}, [](Rank& rank) {
    EXPECT_TRUE(Refused(rank.comm().Allocate(-1), "bytes is -1"));
    EXPECT_TRUE(Refused(rank.comm().Allocate(8 + rank.rank()),
                        "about bytes: rank 0 has 8, and rank 1 has 9"));
    EXPECT_TRUE(Fails(rank.comm().Allocate(int64_t{1} << 43), absl::StatusCode::kResourceExhausted,
                      "8796093022208 bytes"));
    const absl::Status mixed =
        rank.rank() == 0 ? rank.comm().Allocate(8).status() : rank.comm().HostBarrier();
    EXPECT_TRUE(
        Refused(mixed, "rank 0 is allocating symmetric memory, and rank 1 is in a host barrier"));
    EXPECT_OK(rank.comm().Allocate(8));
  });
}

MORI_TEST_ON(HeapTest, RealPlatforms());

}  // namespace
}  // namespace mori::testing

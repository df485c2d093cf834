// Registering users' memory. SHMEM's tests move bytes through it.
#include "mori/comm/communicator.h"
#include "tests/support/ranks.h"

namespace mori::testing {
namespace {

class RegisterTest : public RanksTest {};
MORI_TEST_ON(RegisterTest, RealPlatforms());

TEST_P(RegisterTest, SlicesOfOneAllocationComeAndGoInAnyOrder) {
  Run({2}, [](Rank& rank) {
    Communicator& comm = rank.comm();
    const auto own = static_cast<uint8_t>(rank.rank() * 10);
    char* const whole = rank.Upload({own, 1, 2, 3, 4, 5, 6, 7});
    ASSERT_OK_AND_ASSIGN(SymmetricMemory first, comm.Register(whole, 4));
    ASSERT_OK_AND_ASSIGN(SymmetricMemory second, comm.Register(whole + 1 + rank.rank(), 5));
    EXPECT_EQ(second.data(), whole + 1 + rank.rank());
    EXPECT_EQ(second.bytes(), 5);
    ASSERT_OK_AND_ASSIGN(SymmetricMemory alike, comm.Register(whole + 4, 4));
    EXPECT_TRUE(Refused(comm.Free(rank.rank() == 0 ? first : alike), "which memory"));
    SymmetricMemory copy = rank.rank() == 0 ? SymmetricMemory() : first;
    EXPECT_TRUE(Refused(comm.Free(first), "other copies"));
    copy = {};
    ASSERT_OK(comm.Free(first));
    const void* theirs = second.PeerPointer(1 - rank.rank());
    ASSERT_EQ(theirs == nullptr, rank.spans_nodes() || (GetParam().processes && !OnGpu()));
    if (theirs != nullptr) {
      EXPECT_EQ(rank.Read(theirs, 2), (rank.rank() == 0 ? Bytes{2, 3} : Bytes{1, 2}));
    }
    ASSERT_OK(comm.Free(second));
    EXPECT_EQ(rank.Read(whole, 2), (Bytes{own, 1}));
    EXPECT_OK(comm.Register(whole, 8));
    EXPECT_OK(comm.Register(nullptr, 0));
  });
}

TEST_P(RegisterTest, OneRanksMistakeIsRefusedOnAll) {
  Run({2}, [](Rank& rank) {
    Communicator& comm = rank.comm();
    char* const data = rank.Allocate(64);
    EXPECT_TRUE(Refused(comm.Register(data, 8 + rank.rank()), "bytes"));
    EXPECT_TRUE(Refused(comm.Register(data, -1), "bytes"));
    EXPECT_TRUE(Refused(comm.Register(rank.rank() == 1 ? nullptr : data, 8), "data is null"));
    // The first is host memory, and the second is in no mapping.
    char on_host[8] = {};
    void* const foreign = OnGpu() ? on_host : reinterpret_cast<void*>(4096);
    EXPECT_TRUE(Blames(comm.Register(rank.rank() == 1 ? foreign : data, 8),
                       absl::StatusCode::kInvalidArgument, 1));
    EXPECT_OK(comm.Register(data, 64));
  });
}

}  // namespace
}  // namespace mori::testing

// Runs under mpirun. The bootstrap takes any MPI communicator, and MPI's collectives give the same
// bytes as ours.
#include <mpi.h>

#include "mori/bootstrap/mpi_bootstrap.h"
#include "mori/ops/collectives/collectives.h"
#include "tests/support/matchers.h"
#include "tests/support/reductions.h"

namespace mori::testing {
namespace {

constexpr int kCounts[] = {1, 1001, 70'001};

int WorldRank() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

// Runs on MPI_COMM_WORLD, and then on its odd and its even ranks, each in reverse order.
class AgainstMpi : public ::testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    const bool halves = GetParam();
    MPI_Comm_split(MPI_COMM_WORLD, halves ? WorldRank() % 2 : 0, halves ? -WorldRank() : 0, &mpi_);
    MPI_Comm_rank(mpi_, &rank_);
    MPI_Comm_size(mpi_, &size_);
    ASSERT_OK_AND_ASSIGN(const auto bootstrap, MpiBootstrap(mpi_));
    ASSERT_OK_AND_ASSIGN(comm_, Communicator::Create(*bootstrap, {.timeout = absl::Seconds(60)}));
    ASSERT_EQ(std::pair(comm_->rank(), comm_->size()), std::pair(rank_, size_));
    ASSERT_OK_AND_ASSIGN(collectives_, Collectives::Create(*comm_));
  }
  void TearDown() override {
    MPI_Barrier(mpi_);
    MPI_Comm_free(&mpi_);
  }

  Collectives& ours() {
    return collectives_.value();
  }  // NOLINT(bugprone-unchecked-optional-access)

  MPI_Comm mpi_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
  std::optional<Communicator> comm_;
  std::optional<Collectives> collectives_;
};
INSTANTIATE_TEST_SUITE_P(, AgainstMpi, ::testing::Bool());

TEST_P(AgainstMpi, Reductions) {
  using enum AllReduceAlgorithm;
  for (const auto& [dtype, mpi_type] :
       {std::pair(DType::kFloat32, MPI_FLOAT), std::pair(DType::kFloat64, MPI_DOUBLE),
        std::pair(DType::kInt32, MPI_INT32_T), std::pair(DType::kInt64, MPI_INT64_T)}) {
    for (const auto& [op, mpi_op] :
         {std::pair(ReduceOp::kSum, MPI_SUM), std::pair(ReduceOp::kProd, MPI_PROD),
          std::pair(ReduceOp::kMin, MPI_MIN), std::pair(ReduceOp::kMax, MPI_MAX)}) {
      for (const int64_t count : kCounts) {
        const Bytes input = OrderFreeValues(WorldRank() * 2, count * size_, dtype, op);
        Bytes wanted(count * SizeOf(dtype));
        MPI_Allreduce(input.data(), wanted.data(), static_cast<int>(count), mpi_type, mpi_op, mpi_);
        for (const auto algorithm : {kAuto, kOneShot, kTwoShot, kRing, kRecursiveDoubling}) {
          Bytes found(wanted.size());
          EXPECT_OK(
              ours().AllReduce(input.data(), found.data(), count, dtype, op, nullptr, algorithm));
          EXPECT_TRUE(found == wanted) << AlgorithmName(algorithm) << " of " << count;
        }
        MPI_Reduce_scatter_block(input.data(), wanted.data(), static_cast<int>(count), mpi_type,
                                 mpi_op, mpi_);
        Bytes found(wanted.size());
        EXPECT_OK(ours().ReduceScatter(input.data(), found.data(), count, dtype, op));
        EXPECT_TRUE(found == wanted) << "a reduce-scatter of " << count;
      }
    }
  }
}

TEST_P(AgainstMpi, Copies) {
  for (const int count : kCounts) {
    const Bytes input = RandomBits(WorldRank(), int64_t{count} * size_);
    Bytes wanted(input.size());
    Bytes found(input.size());
    MPI_Allgather(input.data(), count, MPI_BYTE, wanted.data(), count, MPI_BYTE, mpi_);
    EXPECT_OK(ours().AllGather(input.data(), found.data(), count, DType::kUInt8));
    EXPECT_TRUE(found == wanted);

    MPI_Alltoall(input.data(), count, MPI_BYTE, wanted.data(), count, MPI_BYTE, mpi_);
    EXPECT_OK(ours().AllToAll(input.data(), found.data(), count, DType::kUInt8));
    EXPECT_TRUE(found == wanted);

    MPI_Bcast(wanted.data(), count, MPI_BYTE, size_ - 1, mpi_);
    EXPECT_OK(ours().Broadcast(found.data(), count, DType::kUInt8, size_ - 1));
    EXPECT_TRUE(found == wanted);

    std::vector<int> sent;
    std::vector<int> received;
    std::vector<int> offsets;
    for (int peer = 0; peer < size_; ++peer) {
      sent.push_back((rank_ * 3 + peer) % 4 * (count / 3));
      received.push_back((peer * 3 + rank_) % 4 * (count / 3));
      offsets.push_back((size_ - 1 - peer) * count);
    }
    MPI_Alltoallv(input.data(), sent.data(), offsets.data(), MPI_BYTE, wanted.data(),
                  received.data(), offsets.data(), MPI_BYTE, mpi_);
    const auto wide = [](const std::vector<int>& values) {
      return std::vector<int64_t>(values.begin(), values.end());
    };
    EXPECT_OK(ours().AllToAllV(input.data(), {wide(sent), wide(offsets)}, found.data(),
                               {wide(received), wide(offsets)}, DType::kUInt8));
    EXPECT_TRUE(found == wanted);
  }
}

TEST(MpiBootstrapTest, RefusesWhatIsNoGroupOfRanks) {
  EXPECT_TRUE(Refused(MpiBootstrap(MPI_COMM_NULL), "MPI_COMM_NULL"));
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm bridge = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, WorldRank() % 2, 0, &half);
  MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, 1 - WorldRank() % 2, 0, &bridge);
  EXPECT_TRUE(Refused(MpiBootstrap(bridge), "MPI_Intercomm_merge"));
}

TEST(MpiBootstrapTest, TheEnvironmentGivesTheSameRanksAgainAndAgain) {
  for (int i = 0; i < 3; ++i) {
    ASSERT_OK_AND_ASSIGN(Communicator comm, Communicator::FromEnvironment());
    int size = 0;
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    EXPECT_EQ(std::pair(comm.rank(), comm.size()), std::pair(WorldRank(), size));
    EXPECT_OK(comm.HostBarrier());
  }
}

TEST(MpiBootstrapTest, GivesUpOnARankThatDoesNotCome) {
  MPI_Comm copy = MPI_COMM_NULL;
  MPI_Comm_dup(MPI_COMM_WORLD, &copy);
  ASSERT_OK_AND_ASSIGN(const auto bootstrap, MpiBootstrap(copy));
  const auto expect_timeout = [&] {
    EXPECT_TRUE(Fails(bootstrap->Barrier(absl::Milliseconds(200)),
                      absl::StatusCode::kDeadlineExceeded, "not every rank"));
  };
  if (WorldRank() != 1) expect_timeout();
  MPI_Barrier(MPI_COMM_WORLD);
  // Rank 1's first allgather completes those that the other ranks have left, and its second finds
  // nobody.
  if (WorldRank() == 1) expect_timeout();
  MPI_Barrier(MPI_COMM_WORLD);
}

}  // namespace
}  // namespace mori::testing

int main(int argc, char** argv) {
  const bool refused_early =
      absl::IsFailedPrecondition(mori::MpiBootstrap(MPI_COMM_WORLD).status());
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
  ::testing::InitGoogleTest(&argc, argv);
  const int code = RUN_ALL_TESTS();
  MPI_Finalize();
  return refused_early ? code : 1;
}

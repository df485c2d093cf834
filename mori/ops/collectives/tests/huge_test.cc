// A message so long that an offset of 32 bits would wrap.
#include "mori/ops/collectives/collectives.h"
#include "tests/support/ranks.h"
#include "tests/support/reductions.h"

namespace mori::testing {
namespace {

class HugeTest : public RanksTest {};
MORI_TEST_ON(HugeTest, (std::vector<Platform>{{"cpu"}, {"cuda"}, {"hip"}}));

TEST_P(HugeTest, EveryPartIsSummedOnce) {
  // On the CPU the message is a little over 2 GiB, for which a small machine has room twice.
  const int64_t bytes = (int64_t{OnGpu() ? 4 : 2} << 30) + 4096;
  Run({2}, [&](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(Collectives collectives, Collectives::Create(rank.comm()));
    ASSERT_OK_AND_ASSIGN(const SymmetricMemory memory, rank.comm().Allocate(bytes));
    char* const data = static_cast<char*>(memory.data());
    const int64_t places[] = {
        0,        bytes / 2 - 4, bytes / 2, INT32_MAX - 3, int64_t{INT32_MAX} + 1, bytes - 4096,
        bytes - 4};
    const auto value_at = [](int64_t at) { return static_cast<float>(at % 1009 + 1); };
    for (const int64_t at : places) rank.Write(data + at, BytesOfValue(value_at(at)));
    float factor = 1;
    for (const auto algorithm :
         {AllReduceAlgorithm::kTwoShot, AllReduceAlgorithm::kOneShot, AllReduceAlgorithm::kRing,
          AllReduceAlgorithm::kRecursiveDoubling}) {
      ASSERT_OK(rank.Outcome(collectives.AllReduce(data, data, bytes / 4, DType::kFloat32,
                                                   ReduceOp::kSum, rank.stream(), algorithm)));
      factor *= 2;
      for (const int64_t at : places)
        EXPECT_EQ(rank.Read(data + at, 4), BytesOfValue(value_at(at) * factor)) << at;
    }
  });
}

}  // namespace
}  // namespace mori::testing

// What further communicators of the same processes cost.
#include "mori/bootstrap/tests/jobs.h"
#include "mori/comm/communicator.h"
#include "tests/faults/holdings.h"

namespace mori::testing {
namespace {

TEST(ManyCommunicatorsTest, OnOneNodeFortyNineMoreCostNoThreadOrDescriptor) {
  InProcesses(4, [](Bootstrap& bootstrap) {
    std::vector<Communicator> all;
    all.push_back(Communicator::Create(bootstrap).value());
    const int64_t threads = EntriesIn("/proc/self/task");
    const int64_t descriptors = EntriesIn("/proc/self/fd");
    ASSERT_OK(bootstrap.Barrier(kPatient));
    for (int i = 1; i < 50; ++i) {
      all.push_back(i % 2 == 0 ? Communicator::Create(bootstrap).value()
                               : all[0].Split(0, bootstrap.rank() * i % 5).value().value());
    }
    for (Communicator& comm : all) ASSERT_OK(comm.HostBarrier());
    EXPECT_EQ(EntriesIn("/proc/self/task"), threads);
    EXPECT_EQ(EntriesIn("/proc/self/fd"), descriptors);
    EXPECT_OK(bootstrap.Barrier(kPatient));
  });
}

}  // namespace
}  // namespace mori::testing

// What further communicators of the same processes cost, and further nodes.
#include "mori/bootstrap/tests/jobs.h"
#include "mori/comm/communicator.h"
#include "mori/ops/collectives/collectives.h"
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

// Each rank is a node, and has a control connection to each other. With 127 gateways and 36
// descriptors for control, these counts keep a rank of the largest job under 230.
TEST(ManyCommunicatorsTest, OverTcpAnotherNodeCostsOneDescriptorForData) {
  constexpr int64_t kOtherNodes = 5;
  InProcesses(kOtherNodes + 1, [](Bootstrap& bootstrap) {
    setenv("MORI_TRANSPORT", "tcp", 1);  // NOLINT(concurrency-mt-unsafe): there is no other thread
    Communicator comm =
        Communicator::Create(bootstrap, {.node_id = absl::StrCat(bootstrap.rank())}).value();
    Collectives collectives = Collectives::Create(comm).value();
    const int64_t unconnected = EntriesIn("/proc/self/fd");
    ASSERT_OK(bootstrap.Barrier(kPatient));
    const std::vector<int32_t> input(comm.size());
    std::vector<int32_t> output(comm.size());
    ASSERT_OK(collectives.AllToAll(input.data(), output.data(), 1, DType::kInt32));
    // Two ranks that call each other at once have a second socket for a moment.
    EXPECT_TRUE(Eventually([&] { return EntriesIn("/proc/self/fd") == unconnected + kOtherNodes; }))
        << EntriesIn("/proc/self/fd") - unconnected << " descriptors for data";
    EXPECT_LE(unconnected - kOtherNodes, 64);
    EXPECT_OK(bootstrap.Barrier(kPatient));
  });
}

}  // namespace
}  // namespace mori::testing

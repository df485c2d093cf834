#include "mori/bootstrap/mesh.h"

#include "tests/support/ranks.h"

namespace mori::testing {
namespace {

class MeshTest : public RanksTest {};

// Rank 1 reads nothing until rank 0's mesh has gone, as if it had been stopped.
TEST_P(MeshTest, DroppableMessagesLeaveRoomForALastOne) {
  Run({2}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(std::unique_ptr<Mesh> mesh,
                         Mesh::Connect(rank.bootstrap(), absl::Seconds(20), {}));
    if (rank.rank() == 0) {
      for (int i = 0; i < 10'000; ++i) mesh->Send(1, {"waiting"}, true);
      mesh->Send(1, {"last"});
      mesh.reset();
    }
    rank.Meet();
    if (rank.rank() == 0) return;
    std::vector<std::string> heard;
    for (const Delivery& delivery : mesh->Receive(Deadline(absl::Seconds(20)))) {
      if (delivery.payload.ok()) heard.push_back(delivery.payload->bytes);
    }
    ASSERT_THAT(heard,
                ::testing::SizeIs(::testing::AllOf(::testing::Gt(1), ::testing::Lt(10'000))));
    EXPECT_EQ(heard.back(), "last");
  });
}

MORI_TEST_ON(MeshTest, (std::vector<Platform>{{"cpu"}, {"cpu", true}}));

}  // namespace
}  // namespace mori::testing

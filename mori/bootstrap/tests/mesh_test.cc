#include "mori/bootstrap/mesh.h"

#include <csignal>

#include "mori/bootstrap/tests/jobs.h"

namespace mori::testing {
namespace {

class Recorder final : public Mesh::Receiver {
 public:
  void Receive(Delivery delivery) override {
    if (delivery.kind == Delivery::Kind::kEnded) ended = true;
    if (!ended) heard.push_back(delivery.payload.bytes);
  }
  void Tick() override {}

  std::vector<std::string> heard;
  std::atomic<bool> ended = false;
};

// Rank 1 is stopped until rank 0's mesh has gone.
TEST(MeshTest, NoticesLeaveRoomForALastMessage) {
  InProcesses(2, [](Bootstrap& bootstrap) {
    const std::vector<pid_t> processes = ProcessesOf(bootstrap);
    ASSERT_OK_AND_ASSIGN(std::unique_ptr<Mesh> mesh, Mesh::Connect(bootstrap, kPatient, {}));
    if (bootstrap.rank() == 0) {
      ASSERT_TRUE(Eventually([&] { return IsStopped(processes[1]); }));
      for (int i = 0; i < 10'000; ++i) mesh->Notify("waiting");
      mesh->Broadcast({"last"});
      mesh.reset();
      kill(processes[1], SIGCONT);
      return;
    }
    raise(SIGSTOP);
    Recorder recorder;
    mesh->SetReceiver(&recorder);
    EXPECT_TRUE(Eventually([&] { return recorder.ended.load(); }));
    mesh->SetReceiver(nullptr);
    ASSERT_THAT(recorder.heard,
                ::testing::SizeIs(::testing::AllOf(::testing::Gt(1), ::testing::Lt(10'000))));
    EXPECT_EQ(recorder.heard.back(), "last");
  });
}

}  // namespace
}  // namespace mori::testing

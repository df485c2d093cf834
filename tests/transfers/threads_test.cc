// Sessions share a few threads, and do not hold each other up on them.
#include <sched.h>

#include <future>

#include "absl/cleanup/cleanup.h"
#include "tests/transfers/agents.h"
#include "tests/transfers/lazy_gpu.h"
#include "tests/transfers/resources.h"

namespace mori::testing {
namespace {

using enum absl::StatusCode;

// With one core, all sessions have one loop.
class OneLoopTest : public ::testing::Test {
 protected:
  void SetUp() override {
    ASSERT_EQ(sched_getaffinity(0, sizeof(allowed_), &allowed_), 0);
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
  }
  void TearDown() override { EXPECT_EQ(sched_setaffinity(0, sizeof(allowed_), &allowed_), 0); }

 private:
  cpu_set_t allowed_{};
};

TEST_F(OneLoopTest, MoreAgentsAndPeersTakeNoThread) {
  const Holder server("server", 8);
  const int64_t before = Threads();
  std::deque<Holder> clients;
  for (int i = 0; i < 20; ++i) {
    const Holder& client = clients.emplace_back(
        absl::StrCat(i), 8,
        AgentOptions{.link = i % 2 == 0 ? LinkChoice::kAuto : LinkChoice::kTcp});
    const RemoteRegion remote = client.agent.Attach(server.region.Descriptor()).value();
    ASSERT_OK(Done(Write(client.agent, client.region, remote, 0, 8)));
  }
  EXPECT_TRUE(Eventually([&] { return Threads() <= before; }));
}

TEST_F(OneLoopTest, ABusyGpuHoldsUpNoOtherPeer) {
  constexpr int64_t kBytes = 1 << 20;
  LazyGpu& gpu = LazyGpu::Get();
  const auto set_busy = [&](bool busy) {
    gpu.busy = busy;
    gpu.busy.notify_all();
  };
  const Agents others(kBytes, {.link = LinkChoice::kTcp});
  const auto expect_others_to_go_on = [&] {
    for (int i = 0; i < 20; ++i) EXPECT_OK(Done(others.WriteAll({.notify = ""})));
    EXPECT_OK(Agent::Create("late")->Connect(others.b.agent.address()));
  };
  const Agents staged(kBytes, {.link = LinkChoice::kTcp});
  const Agent mapper = Agent::Create("mapper").value();
  const LocalRegion source = staged.a.agent.Allocate(kBytes, {&gpu}).value();
  const LocalRegion mapped_source = mapper.Allocate(kBytes, {&gpu}).value();
  const LocalRegion target = staged.b.agent.Allocate(kBytes, {&gpu}).value();
  std::future<absl::StatusOr<RemoteRegion>> attached;
  std::vector<std::future<absl::Status>> calls;
  const absl::Cleanup wake = [&] { set_busy(false); };

  // The first grant of a GPU's memory makes a staging.
  set_busy(true);
  attached =
      std::async(std::launch::async, [&] { return staged.a.agent.Attach(target.Descriptor()); });
  expect_others_to_go_on();
  set_busy(false);
  const RemoteRegion remote = attached.get().value();
  const RemoteRegion mapped = mapper.Attach(target.Descriptor()).value();
  ASSERT_EQ(mapper.LinkBetween(mapped_source, mapped).value(), LinkKind::kMapped);

  // Memory is taken back in each way while the GPU has copies to make.
  set_busy(true);
  const auto landing = Write(staged.a.agent, staged.a.region, remote, 0, kBytes);
  const auto leaving = Write(staged.a.agent, source, staged.remote, 0, kBytes);
  const auto copying = Write(mapper, mapped_source, mapped, 0, kBytes);
  expect_others_to_go_on();
  std::this_thread::sleep_for(std::chrono::milliseconds(1));  // for the GPU's last op to get old
  leaving->Cancel();
  calls.push_back(std::async(std::launch::async, [&] { return target.Deregister(); }));
  calls.push_back(std::async(std::launch::async, [&] { return mapper.Close(); }));
  expect_others_to_go_on();
  calls.push_back(std::async(std::launch::async, [&] { return staged.b.agent.Revoke("prefill"); }));
  expect_others_to_go_on();
  EXPECT_FALSE(leaving->Poll().value() || copying->Poll().value());
  EXPECT_EQ(calls[0].wait_for(std::chrono::seconds(0)), std::future_status::timeout);

  set_busy(false);
  for (auto& call : calls) EXPECT_OK(call.get());
  EXPECT_TRUE(Fails(Done(leaving), kCancelled, "was cancelled"));
  EXPECT_FALSE(Done(landing).ok() || Done(copying).ok());
}

}  // namespace
}  // namespace mori::testing

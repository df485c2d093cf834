// What agents do over any link.
#include <malloc.h>
#include <sys/prctl.h>

#include <fstream>
#include <thread>

#include "tests/transfers/agents.h"
#include "tests/transfers/resources.h"

namespace mori::testing {
namespace {

using enum absl::StatusCode;
using ::testing::ElementsAre;

class AgentTest : public ::testing::TestWithParam<AgentCase> {
 protected:
  static Agents Make(int64_t bytes) { return Agents(bytes, GetParam().first, GetParam().second); }
  static bool HasNics() {
    return GetParam().kind == LinkKind::kVerbs || GetParam().kind == LinkKind::kLibfabric;
  }
  // NICs in software and sanitizers are slow.
  static int64_t Scaled(int64_t count) {
#ifdef MORI_SANITIZER
    return count / 25;
#else
    return HasNics() ? count / 25 : count;
#endif
  }

  // Writes that are still queued long after the last has been posted. A post can wait for a turn of
  // the link's thread, which copies up to 2 MiB, so on a fast link each write is several times
  // that.
  struct Backlog {
    int64_t bytes;
    int count;
  };
  static Backlog LongBacklog() {
    if (GetParam().kind == LinkKind::kVerbs) return {1 << 20, 2000};
#ifdef MORI_SANITIZER
    return {8 << 20, 250};
#else
    return {25 << 20, 2000};
#endif
  }
};
INSTANTIATE_TEST_SUITE_P(, AgentTest, ::testing::ValuesIn(AgentCases()),
                         [](const auto& info) { return info.param.name; });

TEST_P(AgentTest, APreparedBatchOverManyRegionsRunsAgainWithItsNotificationLast) {
  Agents agents = Make(1000);
  auto& [a, b, remote] = agents;
  EXPECT_EQ(a.agent.LinkBetween(a.region, remote).value(), GetParam().kind);
  const LocalRegion pool = b.agent.Allocate(3 << 20).value();
  const RemoteRegion remote_pool = a.agent.Attach(pool.Descriptor()).value();
  const int64_t from[] = {0, 100, 500, 900};
  const int64_t to[] = {200, 300, 0, 900};
  const int64_t last[] = {(3 << 20) - 1000};
  const int64_t sizes[] = {100, 1000};
  const Pieces parts[] = {{&a.region, &remote, from, to, {sizes, 1}},
                          {&a.region, &remote_pool, {from, 1}, last, {sizes + 1, 1}}};
  ASSERT_OK_AND_ASSIGN(const Batch batch, a.agent.Prepare(Direction::kWrite, parts));
  EXPECT_EQ(std::pair(batch.bytes(), batch.pieces()), std::pair(1400L, 4L));
  for (const char* message : {"request 7", ""}) {
    RandomBytes(1000).copy(a.memory.data(), 1000);
    std::string expected = b.memory;
    for (int i = 0; i < 4; ++i) a.memory.copy(&expected[to[i]], 100, from[i]);
    const auto transfer = batch.Post({.notify = message});
    EXPECT_THAT(agents.Heard(), ElementsAre(absl::StrCat("prefill: ", message)));
    EXPECT_TRUE(b.memory == expected &&
                std::string(static_cast<char*>(pool.data()) + last[0], 1000) == a.memory);
    EXPECT_OK(Done(transfer));
  }
  ASSERT_OK(b.agent.Notify("prefill", "thanks"));
  EXPECT_EQ(a.agent.Notifications(kLong).value().at(0).message, "thanks");
}

TEST_P(AgentTest, FourThreadsPostAThousandScatteredPiecesEach) {
  const Agents agents = Make(4000 * 3L);
  {
    std::vector<std::jthread> threads;
    threads.reserve(4);
    for (int64_t thread = 0; thread < 4; ++thread) {
      threads.emplace_back([&, thread] {
        std::vector<int64_t> offsets;
        for (int64_t at = 3 * thread; at < 12000; at += 12) offsets.push_back(at);
        const int64_t size = 3;
        const Pieces pieces{&agents.a.region, &agents.remote, offsets, offsets, {&size, 1}};
        EXPECT_OK(
            Done(thread % 2 == 0 ? agents.a.agent.Write(pieces) : agents.a.agent.Read(pieces)));
      });
    }
  }
  EXPECT_TRUE(agents.a.memory == agents.b.memory);
}

// How far the resident memory of this process, and so of both agents, rises during `action`.
int64_t PeakGrowth(absl::FunctionRef<void()> action) {
  const auto peak = [] {
    std::ifstream status("/proc/self/status");
    int64_t kibibytes = 0;
    for (std::string word; status >> word && word != "VmHWM:";) {
    }
    EXPECT_TRUE(status >> kibibytes);
    return kibibytes << 10;
  };
  // Otherwise the first byte in a part of the heap that was trimmed can count as 2 MiB.
  EXPECT_EQ(prctl(PR_SET_THP_DISABLE, 1L, 0L, 0L, 0L), 0);
  malloc_trim(0);
  EXPECT_TRUE(std::ofstream("/proc/self/clear_refs") << "5" << std::flush);  // resets the peak
  const int64_t before = peak();
  action();
  return peak() - before;
}

TEST_P(AgentTest, ABatchOfThreeHundredThousandPiecesRunsInBoundedMemory) {
  const int64_t count = Scaled(300'000);
  const int64_t size = 16;
  const Agents agents = Make(count * size);
  std::vector<int64_t> up(count);
  for (int64_t i = 0; i < count; ++i) up[i] = i * size;
  const std::vector<int64_t> down(up.rbegin(), up.rend());
  const Pieces pieces{&agents.a.region, &agents.remote, up, down, {&size, 1}};
  absl::StatusOr<Batch> batch;
  [[maybe_unused]] const int64_t prepared =
      PeakGrowth([&] { batch = agents.a.agent.Prepare(Direction::kWrite, {&pieces, 1}); });
  ASSERT_OK(batch);
  [[maybe_unused]] const int64_t running = PeakGrowth([&] { EXPECT_OK(Done(batch->Post())); });
#ifndef MORI_SANITIZER  // which keeps what has been freed
  EXPECT_LT(prepared, 32 * count + (1 << 20));
  EXPECT_LT(running, 6 << 20);
#endif
  for (int64_t i = 0; i < count; ++i)
    ASSERT_EQ(agents.a.memory.compare(up[i], size, agents.b.memory, down[i], size), 0) << i;
}

TEST_P(AgentTest, FiftyThousandSmallTransfersOpenNothing) {
  const int64_t count = Scaled(50'000);
  const Agents agents = Make(count);
  ASSERT_OK(Done(Write(agents.a.agent, agents.a.region, agents.remote, 0, 1)));
  const int64_t before = OpenDescriptors();
  std::vector<Transfer> transfers;
  transfers.reserve(count);
  for (int64_t i = 0; i < count; ++i)
    transfers.push_back(Write(agents.a.agent, agents.a.region, agents.remote, i, 1).value());
  EXPECT_LT(Transfer::WaitAny(transfers, kLong).value().value(), count);
  EXPECT_TRUE(Transfer::WaitAll(transfers, kLong).value());
  EXPECT_TRUE(agents.a.memory == agents.b.memory);
  EXPECT_LE(OpenDescriptors(), before + 4);  // a rail makes two when it first sleeps
}

// Revoking, deregistering and closing each come while a long queue of writes is running.
TEST_P(AgentTest, NothingLandsAfterRevokingDeregisteringOrClosing) {
  for (const int way : {0, 1, 2}) {
    const auto [bytes, count] = LongBacklog();
    Agents agents = Make(bytes);
    auto& [a, b, remote] = agents;
    const std::string old_descriptor = b.region.Descriptor();
    std::vector<Transfer> transfers;
    transfers.reserve(count);
    for (int i = 0; i < count; ++i) transfers.push_back(agents.WriteAll().value());
    ASSERT_OK(Done(transfers[0]));
    ASSERT_FALSE(transfers[count * 3 / 4].Poll().value()) << "the queue has nearly run dry";
    ASSERT_OK(way == 0   ? b.agent.Revoke("prefill")
              : way == 1 ? b.region.Deregister()
                         : b.agent.Close());
    std::ranges::fill(b.memory, 0);
    EXPECT_TRUE(Fails(Transfer::WaitAll(transfers, kLong),
                      way == 2 ? kUnavailable : kPermissionDenied, "peer 'decode': "));
    EXPECT_FALSE(Done(agents.WriteAll()).ok());
    EXPECT_FALSE(a.agent.Attach(old_descriptor).ok());
    EXPECT_EQ(b.memory.find_first_not_of('\0'), std::string::npos);
    if (way == 2) {
      EXPECT_TRUE(Fails(a.agent.LostPeers(kLong).value().at(0).reason, kUnavailable,
                        "the agent has closed"));
    }
    if (way != 0) continue;
    ASSERT_OK_AND_ASSIGN(remote, a.agent.Attach(b.region.Descriptor()));
    EXPECT_OK(Done(agents.WriteAll()));
    EXPECT_TRUE(a.memory == b.memory);
  }
}

TEST_P(AgentTest, CancellingOrDeregisteringEndsQueuedTransfersWithNoNotification) {
  const auto [bytes, count] = LongBacklog();
  const Agents agents = Make(bytes);
  std::vector<Transfer> transfers;
  transfers.reserve(count);
  for (int i = 0; i < count; ++i) transfers.push_back(agents.WriteAll({.notify = "done"}).value());
  EXPECT_FALSE(transfers.back().Wait(absl::Milliseconds(1)).value());
  transfers.back().Cancel();
  EXPECT_TRUE(Fails(Done(transfers.back()), kCancelled, "was cancelled"));
  ASSERT_OK(agents.a.region.Deregister());
  EXPECT_TRUE(Fails(transfers[count - 2].Poll(), kCancelled, "deregistered"));
  const size_t succeeded =
      std::ranges::count_if(transfers, [](const Transfer& each) { return each.Poll().ok(); });
  ASSERT_OK(agents.a.agent.Notify("decode", "last"));
  std::vector<std::string> heard;
  while (heard.empty() || heard.back() != "prefill: last") {
    const std::vector<std::string> more = agents.Heard();
    ASSERT_FALSE(more.empty());
    heard.insert(heard.end(), more.begin(), more.end());
  }
  EXPECT_EQ(heard.size(), succeeded + 1);
}

}  // namespace
}  // namespace mori::testing

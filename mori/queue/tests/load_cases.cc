// Many producers, full rings, and indices that wrap.
#include <algorithm>
#include <numeric>

#include "mori/queue/tests/fixture.h"

namespace mori::testing {
namespace {

using Producer = ProducersKernel::Producer;

constexpr int kBlocks = 3;

// How many threads of each worker post by themselves. A CPU's worker runs them one after another.
int ThreadsOn(const Setting& setting) {
  return setting.emulated ? 4 : setting.device == "lanes64" ? 64 : 32;
}

TEST_P(QueueTest, ManyThreadsShareAQueue) {
  RunProducers(
      {kBlocks},
      {.producer = Producer::kThread, .threads = ThreadsOn(GetParam()), .rounds = 4, .batch = 1});
}

TEST_P(QueueTest, ThreadsOutnumberTheSlots) {
  Connect({.send_depth = 8});
  RunProducers(
      {.blocks = kBlocks, .workers = Min(device().info().workers_per_block, 4)},
      {.producer = Producer::kThread, .threads = ThreadsOn(GetParam()), .rounds = 2, .batch = 2});
}

TEST_P(QueueTest, AQueueOfOneSlot) {
  Connect({.send_depth = 1});
  RunProducers({.blocks = kBlocks, .workers = 1},
               {.producer = Producer::kThread, .threads = 4, .rounds = 2, .batch = 2});
}

TEST_P(QueueTest, WorkersPostBatchesAndPollEach) {
  Connect({.send_depth = 100});
  RunProducers({kBlocks},
               {.producer = Producer::kWorker, .rounds = 4, .batch = 37, .polls_each = true});
}

TEST_P(QueueTest, BlocksPostBatchesLongerThanTheRing) {
  Connect({.send_depth = 32});
  RunProducers({kBlocks}, {.producer = Producer::kBlock, .rounds = 2, .batch = 130});
}

TEST_P(QueueTest, SixteenBitIndicesWrap) {
  Connect({.send_depth = 2048});
  // A GPU's proxy copies each request's bytes by itself, so this stops just past the wrap.
  RunProducers({kBlocks}, {.producer = Producer::kBlock, .rounds = 44, .batch = 500});
}

TEST_P(QueueTest, ManyWorkersSendAndReceive) {
  constexpr int kRounds = 10;
  Connect({.send_depth = 4, .receive_depth = 2});
  const Grid grid{.blocks = kBlocks, .workers = Min(device().info().workers_per_block, 8)};
  Words messages(size_t{kRounds} * grid.blocks * grid.workers);
  std::iota(messages.begin(), messages.end(), 1);
  const Buffer outbox = NewBuffer(0, messages);
  const Buffer inbox = NewBuffer(1, Words(messages.size()));
  Launch<MessagesKernel>(
      grid, {ends[0]->view(), ends[1]->view(), outbox.local(), inbox.local(), kRounds});
  EXPECT_OK(ends[0]->status());
  EXPECT_OK(ends[1]->status());
  Words received = Fetch(inbox);
  std::ranges::sort(received);
  EXPECT_EQ(received, messages);
}

}  // namespace
}  // namespace mori::testing

// Every failure ends a kernel's waits, says why, and writes nothing that it should not.
#include <thread>

#include "absl/time/clock.h"
#include "mori/queue/tests/fixture.h"
#include "mori/queue/tests/steps.h"

namespace mori::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using enum QueueOp;
using Code = absl::StatusCode;

constexpr absl::Duration kBrief = absl::Milliseconds(50);

TEST_P(QueueTest, ABadRequestIsNotPosted) {
  const Buffer own = NewBuffer(0, {1, 2});
  const Buffer peers = NewBuffer(1, {0, 0});
  const QueueRequest good{kWrite, own.local(), peers.remote(), 8};
  for (const Step& bad : {Post({}),
                          Post({kWrite, own.local(), peers.remote(), -1}),
                          Post({kRead, own.local(), peers.remote(), kMaxRequestBytes + 1}),
                          Post({kWriteInline, {}, peers.remote(), 9, 1}),
                          Post({kFetchAdd, own.local(), peers.remote(4), 8, 1}),
                          Post({kCompareSwap, own.local(), peers.remote(), 4, 1}),
                          Post({kReceive, own.local(), {}, -1}),
                          {Call::kPostNothing, 0, good},
                          {Call::kPostAsOther, 0, good}}) {
    Connect({.send_depth = 4, .receive_depth = 4});
    EXPECT_THAT(Run({bad, Post(good), {Call::kRing}, Poll(1)}),
                ElementsAre(0, 0, false, Is(QueueStatus::kBadRequest)));
    EXPECT_TRUE(Refused(ends[0]->status(), "a kernel's call had"));
  }
  EXPECT_THAT(Fetch(peers), Each(0));
}

TEST_P(QueueTest, ThePeersKeysBoundsAndRightsAreChecked) {
  const Buffer own = NewBuffer(0, {1, 2, 3});
  const Buffer open = NewBuffer(1, {0, 0});
  const Buffer constant = NewBuffer(1, {0}, RdmaAccess::kReadOnly);
  const Buffer closed = NewBuffer(1, {0}, RdmaAccess::kLocal);
  Buffer gone = NewBuffer(1, {0});
  gone.region.registration.reset();
  for (const QueueRequest& bad : {QueueRequest{kWrite, own.local(), open.remote(), 17},
                                  {kWrite, own.local(), open.remote(-1), 8},
                                  {kRead, own.local(), open.remote(16), 1},
                                  {kWrite, own.local(), gone.remote(), 8},
                                  {kWriteInline, {}, constant.remote(), 8, 1},
                                  {kFetchAdd, own.local(), constant.remote(), 8, 1},
                                  {kRead, own.local(), closed.local(), 8}}) {
    Connect({.send_depth = 4, .receive_depth = 4});
    EXPECT_THAT(Run({Post(bad), Poll(1)}), ElementsAre(1, Is(QueueStatus::kRemoteAccess)));
    EXPECT_EQ(ends[0]->status().code(), Code::kPermissionDenied);
  }
  EXPECT_THAT(Fetch(own), ElementsAre(1, 2, 3));
  for (const Buffer* buffer : {&open, &constant, &std::as_const(gone)})
    EXPECT_THAT(Fetch(*buffer), Each(0));
}

TEST_P(QueueTest, LocalKeysAndBoundsAreChecked) {
  const Buffer own = NewBuffer(0, {1});
  const Buffer peers = NewBuffer(1, {5, 5});
  for (const QueueRequest& bad :
       {QueueRequest{kWrite, own.local(), peers.remote(), 9},
        {kWrite, {own.local().address, own.local().key ^ 1}, peers.remote(), 8},
        {kRead, own.local(1), peers.remote(), 8}}) {
    Connect({.send_depth = 4, .receive_depth = 4});
    const Results results = Run({Post(bad), Poll(1)});
    // Soft-RoCE reports a write whose source it cannot read as flushed.
    if (GetParam().emulated && bad.op == kWrite && results[1] == Is(QueueStatus::kFlushed))
      continue;
    EXPECT_THAT(results, ElementsAre(1, Is(QueueStatus::kLocalAccess)));
    EXPECT_EQ(ends[0]->status().code(), Code::kPermissionDenied);
  }
  EXPECT_THAT(Fetch(own), Each(1));
  EXPECT_THAT(Fetch(peers), Each(5));
}

TEST_P(QueueTest, AFailureSparesEarlierRequestsAndEndsLaterOnes) {
  const Buffer target = NewBuffer(1, {0, 0});
  const int64_t refused = Is(QueueStatus::kRemoteAccess);
  EXPECT_THAT(Run({Post({kWriteInline, {}, target.remote(0), 8, 1}),
                   Post({kWriteInline, {}, target.remote(16), 8, 2}),
                   Post({kWriteInline, {}, target.remote(8), 8, 3}), Poll(3), Poll(2), Poll(1),
                   Post({kWriteInline, {}, target.remote(8), 8, 4})}),
              ElementsAre(1, 2, 3, refused, refused, kOk, 0));
  EXPECT_THAT(Fetch(target), ElementsAre(1, 0));
}

TEST_P(QueueTest, AMessageLongerThanItsReceiveFailsBothSides) {
  const Buffer source = NewBuffer(0, {1, 2});
  const Buffer inbox = NewBuffer(1, {0, 0});
  EXPECT_THAT(Run({Receive(inbox.local(), 8), Post({kSend, source.local(), {}, 9}), Poll(1),
                   PollReceive(1)}),
              ElementsAre(1, 1, Is(QueueStatus::kRefused), -Is(QueueStatus::kTooLong)));
  EXPECT_TRUE(Fails(ends[0]->status(), Code::kFailedPrecondition, "too short"));
  EXPECT_TRUE(Fails(ends[1]->status(), Code::kFailedPrecondition, "longer than the receive"));
  EXPECT_EQ(Fetch(inbox)[1], 0);
}

TEST_P(QueueTest, EachWaitEndsAtItsDeadline) {
  const Buffer own = NewBuffer(0, {1});
  const Buffer word = NewBuffer(1, {0});
  const Step send = Post({kSend, own.local(), {}, 8});
  const int64_t late = Is(QueueStatus::kTimeout);
  const std::pair<std::vector<Step>, Results> cases[] = {
      {{Receive(word.local(), 8), PollReceive(1)}, {1, -late}},
      {{send, Poll(1)}, {1, late}},
      {{send, send, send}, {1, 2, 0}},  // the third send waits for room
      {{AwaitSignal(word.words(), 1)}, {late}}};
  for (const auto& [steps, results] : cases) {
    Connect({.send_depth = 2, .timeout = kBrief});
    const absl::Time start = absl::Now();
    EXPECT_EQ(Run(steps), results);
    EXPECT_GE(absl::Now() - start, kBrief);
    EXPECT_TRUE(Fails(ends[steps[0].side]->status(), Code::kDeadlineExceeded, "timeout"));
  }
}

TEST_P(QueueTest, AnAbortEndsAWait) {
  const Buffer inbox = NewBuffer(1, {0});
  ASSERT_THAT(Run({Receive(inbox.local(), 8)}), ElementsAre(1));
  const std::jthread aborter([&] {
    absl::SleepFor(absl::Milliseconds(20));
    ends[1]->Abort();
  });
  EXPECT_THAT(Run({PollReceive(1)}), ElementsAre(-Is(QueueStatus::kAborted)));
  EXPECT_EQ(ends[1]->status().code(), Code::kAborted);
}

TEST_P(QueueTest, APeerThatHasGoneFailsAWrite) {
  const Buffer target = NewBuffer(1, {0});
  ends[1].reset();
  EXPECT_THAT(Run({Post({kWriteInline, {}, target.remote(), 8, 1}), Poll(1)}),
              ElementsAre(1, Is(QueueStatus::kPeerLost)));
  EXPECT_TRUE(Fails(ends[0]->status(), Code::kUnavailable, "endpoint"));
  EXPECT_THAT(Fetch(target), Each(0));
}

TEST_P(QueueTest, APeerThatGoesFreesThreadsThatWaitForRoom) {
  Connect({.send_depth = 4});
  const Buffer rows = NewBuffer(0, Words(size_t{3} * 32 * 4 * ProducersKernel::kRowWords));
  const Buffer remote = NewBuffer(1, Words(rows.count));
  // No receive takes this send, so it holds up all that follows.
  ASSERT_THAT(Run({Post({kSend}), {Call::kRing}}), ElementsAre(1, true));
  const std::jthread leaver([&] {
    absl::SleepFor(absl::Milliseconds(20));
    ends[1]->Abort();
  });
  Launch<ProducersKernel>({.blocks = 3, .workers = 1},
                          {ends[0]->view(), rows.words(), rows.local(), remote.remote(),
                           remote.remote(), ProducersKernel::Producer::kThread, 32, 4, 1});
  EXPECT_EQ(ends[0]->status().code(), Code::kUnavailable);
  EXPECT_THAT(Fetch(remote), Each(0));
}

}  // namespace
}  // namespace mori::testing

// Each operation moves the right bytes.
#include <cstring>

#include "absl/time/clock.h"
#include "mori/queue/tests/fixture.h"
#include "mori/queue/tests/steps.h"
#include "tests/support/holding_device.h"

namespace mori::testing {
namespace {

using ::testing::ElementsAre;
using enum QueueOp;

std::vector<uint64_t> Pattern(int64_t count) {
  std::vector<uint64_t> words(count);
  for (int64_t i = 0; i < count; ++i) words[i] = ProducersKernel::WordOf(i, 0);
  return words;
}

void CopyBytes(std::vector<uint64_t>& to, int64_t to_offset, const std::vector<uint64_t>& from,
               int64_t from_offset, int64_t bytes) {
  std::memcpy(reinterpret_cast<char*>(to.data()) + to_offset,
              reinterpret_cast<const char*>(from.data()) + from_offset, bytes);
}

TEST_P(QueueTest, WritesAndReadsAtOddOffsets) {
  for (const int64_t bytes : {0, 1, 8, 4097, 600'001}) {
    const Words pattern = Pattern(bytes / 8 + 3);
    const Buffer source = NewBuffer(0, pattern, RdmaAccess::kReadOnly);
    const Buffer target = NewBuffer(1, Words(pattern.size()));
    const Buffer back = NewBuffer(0, Words(pattern.size()), RdmaAccess::kLocal);
    const Results tickets = Run({Post({kWrite, source.local(3), target.remote(5), bytes}),
                                 Post({kRead, back.local(1), target.remote(5), bytes})});
    ASSERT_THAT(Run({{Call::kRecord}, {Call::kRing}, Poll(tickets[1]), {Call::kRelease}}),
                ElementsAre(true, true, kOk, true));
    Words written(pattern.size());
    Words read(pattern.size());
    CopyBytes(written, 5, pattern, 3, bytes);
    CopyBytes(read, 1, pattern, 3, bytes);
    EXPECT_TRUE(Fetch(target) == written) << bytes;
    EXPECT_TRUE(Fetch(back) == read) << bytes;
  }
  EXPECT_OK(ends[0]->status());
}

TEST_P(QueueTest, NeedsNoOtherKernelThanTheOneThatWaits) {
  const Words pattern = Pattern(50'000);
  const Buffer source = NewBuffer(0, pattern);
  const Buffer target = NewBuffer(1, Words(pattern.size()));
  const int64_t bytes = 8 * std::ssize(pattern) - 21;
  Words expected(pattern.size());
  CopyBytes(expected, 19, pattern, 10, bytes);
  expected[0] = 12;
  const auto held_up = HoldDeviceOps();
  EXPECT_THAT(Run({Post({kWrite, source.local(10), target.remote(19), bytes}),
                   Post({kWriteInline, {}, target.remote(), 8, 7}),
                   Post({kFetchAdd, source.local(), target.remote(), 8, 5}), Poll(3)}),
              ElementsAre(1, 2, 3, kOk));
  EXPECT_TRUE(Fetch(target) == expected);
  EXPECT_EQ(Fetch(source)[0], 7);
}

TEST_P(QueueTest, WritesEachInlineSize) {
  const Buffer target = NewBuffer(1, Words(9, UINT64_MAX));
  std::vector<Step> steps;
  Words expected;
  for (int64_t bytes = 0; bytes <= kMaxInlineBytes; ++bytes) {
    steps.push_back(Post({kWriteInline, {}, target.remote(8 * bytes), bytes, 0x0807060504030201}));
    expected.push_back(bytes == 8
                           ? 0x0807060504030201
                           : UINT64_MAX << 8 * bytes | queue::LowBytes(0x0807060504030201, bytes));
  }
  steps.push_back(Poll(9));  // the poll rings the doorbell
  EXPECT_THAT(Run(steps), ElementsAre(1, 2, 3, 4, 5, 6, 7, 8, 9, kOk));
  EXPECT_EQ(Fetch(target), expected);
}

TEST_P(QueueTest, WritesToOnePlaceLandInOrder) {
  constexpr int64_t kWrites = 24;
  const Words pattern = Pattern(kWrites + 16);
  const Buffer source = NewBuffer(0, pattern);
  const Buffer target = NewBuffer(1, Words(pattern.size()));
  const Buffer back = NewBuffer(0, Words(pattern.size()));
  std::vector<Step> steps;
  Words expected(pattern.size());
  for (int64_t i = 0; i < kWrites; ++i) {
    // Every third write is of one word, which the proxy treats as a signal.
    const int64_t bytes = i % 3 == 0 ? 8 : 128 - 3 * i;
    steps.push_back(Post({kWrite, source.local(8 * i), target.remote(8 * (i % 5)), bytes}));
    CopyBytes(expected, 8 * (i % 5), pattern, 8 * i, bytes);
  }
  steps.push_back(Post({kRead, back.local(), target.remote(), 8 * target.count}));
  steps.push_back(Poll(kWrites + 1));
  EXPECT_EQ(Run(steps).back(), kOk);
  EXPECT_EQ(Fetch(target), expected);
  EXPECT_EQ(Fetch(back), expected);
}

TEST_P(QueueTest, AtomicsGiveTheOldValue) {
  constexpr uint64_t kLarge = 0x0102030405060708;
  const Buffer old = NewBuffer(0, Words(4));
  const Buffer word = NewBuffer(1, {7, kLarge, 7});
  EXPECT_THAT(Run({Post({kFetchAdd, old.local(0), word.remote(8), 8, 0xff}),
                   Post({kCompareSwap, old.local(8), word.remote(8), 8, 1, kLarge}),
                   Post({kCompareSwap, old.local(16), word.remote(8), 8, 5, kLarge + 0xff}),
                   Post({kFetchAdd, old.local(24), word.remote(8), 8, UINT64_MAX}), Poll(4),
                   Poll(1), Poll(4)}),
              ElementsAre(1, 2, 3, 4, kOk, kOk, kOk));
  EXPECT_THAT(Fetch(old), ElementsAre(kLarge, kLarge + 0xff, kLarge + 0xff, 5));
  EXPECT_THAT(Fetch(word), ElementsAre(7, 4, 7));
}

TEST_P(QueueTest, MessagesFillReceivesInOrder) {
  constexpr int64_t kLong = 300'003;
  const Words pattern = Pattern(40'000);
  const Buffer source = NewBuffer(0, pattern);
  const Buffer inbox = NewBuffer(1, Words(pattern.size()), RdmaAccess::kLocal);
  EXPECT_THAT(Run({Receive(inbox.local(0), 16),
                   Receive({}, 0),
                   Receive(inbox.local(16), kLong),
                   Post({kSend, source.local(1), {}, 13}),
                   Post({kSend}),
                   Post({kSend, source.local(2), {}, kLong}),
                   {Call::kRing},
                   PollReceive(3),
                   PollReceive(1),
                   PollReceive(2),
                   Poll(3)}),
              ElementsAre(1, 2, 3, 1, 2, 3, true, kLong, 13, 0, kOk));
  Words expected(pattern.size());
  CopyBytes(expected, 0, pattern, 1, 13);
  CopyBytes(expected, 16, pattern, 2, kLong);
  EXPECT_TRUE(Fetch(inbox) == expected);
}

TEST_P(QueueTest, ASendWaitsForItsReceive) {
  const Buffer source = NewBuffer(0, {42});
  const Buffer inbox = NewBuffer(1, {0, 0});
  EXPECT_THAT(Run({Post({kWrite, source.local(), inbox.remote(8), 8}),
                   Post({kSend, source.local(), {}, 8}),
                   {Call::kRing},
                   Poll(1)}),
              ElementsAre(1, 2, true, kOk));
  absl::SleepFor(absl::Milliseconds(10));
  EXPECT_THAT(Run({Receive(inbox.local(), 8), Poll(2), PollReceive(1)}), ElementsAre(1, kOk, 8));
  EXPECT_THAT(Fetch(inbox), ElementsAre(42, 42));
}

TEST_P(QueueTest, ASendHoldsUpLaterRequests) {
  const Buffer source = NewBuffer(0, {1, 2});
  const Buffer target = NewBuffer(1, {0, 0});
  EXPECT_THAT(
      Run({Post({kSend}), Post({kWrite, source.local(), target.remote(), 16}), {Call::kRing}}),
      ElementsAre(1, 2, true));
  absl::SleepFor(absl::Milliseconds(20));
  EXPECT_THAT(Fetch(target), ElementsAre(0, 0));
  EXPECT_THAT(Run({Receive({}, 0), Poll(2)}), ElementsAre(1, kOk));
  EXPECT_THAT(Fetch(target), ElementsAre(1, 2));
}

TEST_P(QueueTest, ASignalComesAfterItsData) {
  const Words pattern = Pattern(100'000);
  const Buffer source = NewBuffer(0, pattern);
  const Buffer target = NewBuffer(1, Words(pattern.size()));
  const Buffer signal = NewBuffer(1, {0});
  EXPECT_THAT(Run({Post({kWrite, source.local(), target.remote(), 8 * source.count}),
                   Post({kWriteInline, {}, signal.remote(), 8, 3}),
                   {Call::kRing},
                   AwaitSignal(signal.words(), 3)}),
              ElementsAre(1, 2, true, kOk));
  EXPECT_TRUE(Fetch(target) == pattern);
}

}  // namespace
}  // namespace mori::testing

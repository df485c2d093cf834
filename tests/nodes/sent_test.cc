// The proxy's counts of what a rank sends, which the tests of algorithms across nodes rely on.
#include "tests/support/sent.h"

#include "mori/net/tcp/frame.h"
#include "mori/shmem/shmem.h"
#include "tests/support/ranks.h"

namespace mori::testing {
namespace {

class SentTest : public RanksTest {};
MORI_TEST_ON(SentTest, (std::vector<Platform>{{"cpu"}}));

TEST_P(SentTest, EachAccessCountsOnceForItsPeer) {
  constexpr int64_t kLong = 3 * net::kMaxOpBytes;
  Run({3}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(Shmem shmem, Shmem::Create(rank.comm()));
    ASSERT_OK_AND_ASSIGN(const SymmetricMemory memory, rank.comm().Allocate(16 + 2 * kLong));
    const SymmetricPtr<uint64_t> word = memory.At<uint64_t>();
    const SymmetricPtr<uint8_t> target = memory.At<uint8_t>(16);
    uint8_t* const own = target.local() + kLong;
    const proxy::Sent sent = SentBy(rank, [&] {
      if (rank.rank() != 0) return;
      EXPECT_OK(shmem.Put(target, own, kLong, 1));
      EXPECT_OK(shmem.PutSignal(target, own, 100, word, 1, SignalOp::kSet, 1));
      EXPECT_OK(shmem.PutSignal(target, own, 20, word, 1, SignalOp::kAdd, 1));
      EXPECT_OK(shmem.PutValue(word + 1, 1, 1));
      EXPECT_OK(shmem.Get(own, target, 5000, 2));
    });
    rank.Meet();
    ASSERT_EQ(sent.to.size(), 3);
    if (rank.rank() != 0) {
      EXPECT_EQ(sent.peers(), 0);  // answers are not counted
      return;
    }
    EXPECT_EQ(sent.peers(), 2);
    EXPECT_EQ(sent.most_flag_words(), 3);
    const proxy::SentCounts& written = sent.to[1];
    EXPECT_EQ(written.puts, 3);
    EXPECT_EQ(written.put_bytes, kLong + 120);
    EXPECT_EQ(written.gets, 0);
    EXPECT_EQ(written.quiets, 4);  // each call returns when it is complete
    constexpr int64_t kFrame = sizeof(net::Frame);
    EXPECT_GE(written.wire_bytes, written.put_bytes + 10 * kFrame);
    EXPECT_LE(written.wire_bytes, written.put_bytes + 14 * kFrame);
    EXPECT_EQ(sent.to[2].gets, 1);
    EXPECT_EQ(sent.total().get_bytes, 5000);
    EXPECT_EQ(sent.total().mean_put_bytes(), (kLong + 120) / 3);
  });
}

}  // namespace
}  // namespace mori::testing

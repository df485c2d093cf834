// Transfers between two agents of one process.
#include <string>

#include "capi/tests/ranks.h"

namespace mori::testing {
namespace {

using Offsets = std::vector<int64_t>;
using OwnedAgent = Owned<mori_agent, mori_agent_destroy>;
using OwnedNotices = Owned<mori_notices, mori_notices_destroy>;
using OwnedRegion = Owned<mori_region, mori_region_destroy>;

constexpr int64_t kPatience = 20'000;

std::string Text(mori_const_buffer bytes) {
  return {static_cast<const char*>(bytes.data), static_cast<size_t>(bytes.bytes)};
}

class TransfersTest : public ::testing::TestWithParam<mori_link_choice> {
 protected:
  void SetUp() override {
    const mori_agent_options options{.struct_size = sizeof(options), .link = GetParam()};
    ASSERT_MORI_OK(mori_agent_create(name_, &options, ours_.out()));
    ASSERT_MORI_OK(mori_agent_create({"theirs", 6}, &options, theirs_.out()));
    ASSERT_MORI_OK(mori_region_register(ours_, nullptr, Out(data_), 0, local_.out()));
    ASSERT_MORI_OK(mori_region_allocate(theirs_, nullptr, 16, 0, target_.out()));
    ASSERT_MORI_OK(mori_region_buffer(target_, &memory_));
    Attach();
  }

  void Attach() {
    mori_const_buffer descriptor;
    ASSERT_MORI_OK(mori_region_descriptor(target_, &descriptor));
    remote_.Reset();
    ASSERT_MORI_OK(mori_agent_attach(ours_, descriptor, remote_.out()));
  }

  // Runs a transfer whose pieces have one element each.
  mori_status Move(mori_direction direction, const Offsets& local, const Offsets& remote,
                   const mori_post_options* options = nullptr) {
    const Offsets size = {4};
    const mori_pieces part{local_, remote_, In(local), In(remote), In(size)};
    Owned<mori_batch, mori_batch_destroy> batch;
    Owned<mori_transfer, mori_transfer_destroy> transfer;
    EXPECT_MORI_OK(mori_batch_prepare(ours_, direction, &part, 1, sizeof(part), batch.out()));
    EXPECT_MORI_OK(mori_batch_post(batch, options, transfer.out()));
    int32_t done = 0;
    const mori_status status = mori_transfer_wait(transfer, kPatience, &done);
    EXPECT_EQ(done, status == MORI_OK ? 1 : 0);
    return status;
  }

  const mori_const_buffer name_{"a\0\xff", 3};
  Ints data_ = {1, 2, 3, 4};
  mori_buffer memory_{};
  OwnedAgent ours_, theirs_;
  OwnedRegion local_, target_;
  Owned<mori_remote_region, mori_remote_region_destroy> remote_;
};

TEST_P(TransfersTest, WritesNotifiesAndReads) {
  const mori_post_options options{.struct_size = sizeof(options), .notification = {"\0 x", 3}};
  ASSERT_MORI_OK(Move(MORI_DIRECTION_WRITE, {0, 4}, {12, 0}, &options));
  OwnedNotices notices;
  int64_t count = 0;
  ASSERT_MORI_OK(mori_agent_notifications(theirs_, kPatience, notices.out(), &count));
  ASSERT_EQ(count, 1);
  mori_notice notice{.struct_size = sizeof(notice)};
  ASSERT_MORI_OK(mori_notices_get(notices, 0, &notice));
  EXPECT_EQ(Text(notice.peer), Text(name_));
  EXPECT_EQ(Text(notice.message), Text(options.notification));
  EXPECT_EQ(First<int32_t>(4, memory_), (Ints{2, 0, 0, 1}));
  ASSERT_MORI_OK(Move(MORI_DIRECTION_READ, {8, 12}, {0, 4}));
  EXPECT_EQ(data_, (Ints{1, 2, 2, 0}));
}

TEST_P(TransfersTest, ATransferFinishesThoughAllOfItsHandlesAreDestroyed) {
  constexpr int64_t kBytes = 8 << 20;
  std::string sent(kBytes, 's');
  std::string landed(kBytes, 0);
  local_.Reset();
  target_.Reset();
  ASSERT_MORI_OK(mori_region_register(ours_, nullptr, {sent.data(), kBytes}, 0, local_.out()));
  ASSERT_MORI_OK(mori_region_register(theirs_, nullptr, {landed.data(), kBytes}, 0, target_.out()));
  Attach();
  {
    const Offsets zero = {0};
    const Offsets size = {kBytes};
    const mori_pieces part{local_, remote_, In(zero), In(zero), In(size)};
    Owned<mori_batch, mori_batch_destroy> batch;
    Owned<mori_transfer, mori_transfer_destroy> transfer;
    ASSERT_MORI_OK(
        mori_batch_prepare(ours_, MORI_DIRECTION_WRITE, &part, 1, sizeof(part), batch.out()));
    ASSERT_MORI_OK(mori_batch_post(batch, nullptr, transfer.out()));
  }
  remote_.Reset();
  local_.Reset();
  ours_.Reset();
  target_.Reset();
  EXPECT_TRUE(landed == sent);
}

TEST_P(TransfersTest, ARevokedPeerNeedsANewDescriptor) {
  ASSERT_MORI_OK(mori_agent_revoke(theirs_, name_));
  EXPECT_NE(Move(MORI_DIRECTION_WRITE, {0}, {0}), MORI_OK);
  Attach();
  ASSERT_MORI_OK(Move(MORI_DIRECTION_WRITE, {4}, {4}));
  EXPECT_EQ(First<int32_t>(4, memory_), (Ints{0, 2, 0, 0}));
}

TEST_P(TransfersTest, APeerThatClosesIsLost) {
  theirs_.Reset();
  OwnedNotices notices;
  int64_t count = 0;
  ASSERT_MORI_OK(mori_agent_lost_peers(ours_, kPatience, notices.out(), &count));
  mori_notice notice{.struct_size = sizeof(notice)};
  ASSERT_MORI_OK(mori_notices_get(notices, 0, &notice));
  EXPECT_EQ(Text(notice.peer), "theirs");
  EXPECT_EQ(notice.status, MORI_ERROR_PEER_LOST);
  EXPECT_EQ(Move(MORI_DIRECTION_READ, {0}, {0}), MORI_ERROR_PEER_LOST);
}

TEST_P(TransfersTest, AnInterruptEndsOnlyTheWait) {
  OwnedNotices notices;
  int64_t count = 0;
  mori_set_interrupt_check([](void*) { return 1; }, nullptr);
  EXPECT_EQ(mori_agent_notifications(ours_, kPatience, notices.out(), &count),
            MORI_ERROR_INTERRUPTED);
  mori_set_interrupt_check(nullptr, nullptr);
  EXPECT_MORI_OK(Move(MORI_DIRECTION_WRITE, {0}, {0}));
}

INSTANTIATE_TEST_SUITE_P(Links, TransfersTest,
                         ::testing::Values(MORI_LINK_CHOICE_AUTO, MORI_LINK_CHOICE_TCP));

}  // namespace
}  // namespace mori::testing

// Connections over a socket.
#include <sys/socket.h>

#include <random>

#include "mori/net/tcp/frame.h"
#include "mori/net/tests/conformance.h"

namespace mori::testing {
namespace {

using net::Frame;
using net::OpCode;

// A socket that takes any number of bytes at a time, and sometimes none.
class FragmentingSocket final : public net::Socket {
 public:
  using Socket::Socket;

  absl::StatusOr<size_t> Send(std::span<const iovec> parts) override {
    const iovec part{
        parts[0].iov_base,
        std::min<size_t>(parts[0].iov_len, random_() % (random_() % 2 == 0 ? 70 : 90'000))};
    return Socket::Send({&part, 1});
  }

 private:
  std::minstd_rand random_{1};
};

INSTANTIATE_TEST_SUITE_P(
    , Conformance,
    ::testing::ValuesIn(WithAndWithoutGpu(
        {{"tcp"},
         {"fragments",
          {},
          [](Fd fd) { return std::make_unique<FragmentingSocket>(std::move(fd)); }}})),
    CaseName);

TEST(TcpTest, AdjacentPutsShareAFrame) {
  End here({});
  End there({});
  TestMemory& local = here.NewMemory(4000);
  TestMemory& remote = there.NewMemory(4000);
  for (int64_t at = 0; at < 800; at += 8)
    here.Post(local.Move(OpCode::kPutInline, at, remote.At(at), 8));
  for (int64_t at = 800; at < 4000; at += 400)
    here.Post(local.Move(OpCode::kPut, at, remote.At(at), 400));
  here.Post({.code = OpCode::kQuiet});
  Join(here, there);
  ASSERT_OK(here.Complete());
  EXPECT_EQ(here.traffic().bytes, 4000 + 3 * sizeof(Frame) + sizeof(net::HeadSize));
  EXPECT_EQ(remote.words, local.words);
}

TEST(TcpTest, PeersThatDoNotReadKeepNoOtherFromTheStaging) {
  if (PlayedGpu() == nullptr) GTEST_SKIP() << "the lane simulator does not run under a sanitizer";
  constexpr int64_t kBytes = 3 << 20;
  End here({});
  End there({});
  Join(here, there);
  TestMemory& local = here.NewMemory(kBytes, PlayedGpu());
  TestMemory& remote = there.NewMemory(kBytes);
  std::deque<End> clogged;
  std::vector<Fd> unread;
  for (int i = 0; i < 12; ++i) {
    End& end =
        clogged.emplace_back(net::ConnectionOptions(),
                             std::shared_ptr<net::Loop>(std::shared_ptr<void>(), &here.loop()));
    auto [own, other] = JoinedSockets();
    const int bytes = 4096;
    setsockopt(own.get(), SOL_SOCKET, SO_SNDBUF, &bytes, sizeof(bytes));
    unread.push_back(std::move(other));
    end.Post(local.Move(OpCode::kPut, 0, {}, kBytes));
    const std::scoped_lock lock(end.loop());
    end.connection().Start(std::make_unique<net::Socket>(std::move(own)));
  }
  for (int round = 0; round < 2; ++round) {
    here.Post(local.Move(OpCode::kPut, 0, remote.At(0), kBytes));
    ASSERT_OK(here.Quiet());
  }
  EXPECT_TRUE(remote.words == local.words);
}

TEST(TcpTest, AMalformedFrameFailsTheConnection) {
  using enum Frame::Kind;
  for (Frame frame :
       std::initializer_list<Frame>{{},
                                    {.kind = Frame::Kind{99}},
                                    {.kind = kPut, .value = 1},
                                    {.kind = kPut, .is_long = 1},
                                    {.kind = kGet},
                                    {.kind = kGet, .value = UINT64_MAX},
                                    {.kind = kGet, .is_long = 1, .value = 1},
                                    {.kind = kStore, .word_bytes = 3},
                                    {.kind = kFetch, .detail = 99, .word_bytes = 8},
                                    {.kind = kAtomic,
                                     .detail = static_cast<uint8_t>(AtomicOp::kCompareSwap),
                                     .word_bytes = 8},
                                    {.kind = kAnswer},
                                    {.kind = kRefusal},
                                    {.kind = kSent},
                                    {.kind = kMessage}}) {
    End end({});
    auto [own, other] = JoinedSockets();
    net::HeadSize size = sizeof(frame);
    const iovec batch[] = {{&size, sizeof(size)}, {&frame, sizeof(frame)}};
    net::Socket peer(std::move(other));
    ASSERT_EQ(peer.Send(batch).value_or(0), sizeof(size) + sizeof(frame));
    {
      const std::scoped_lock lock(end.loop());
      end.connection().Start(std::make_unique<net::Socket>(std::move(own)));
    }
    EXPECT_EQ(end.AwaitFailure().code(), absl::StatusCode::kInvalidArgument)
        << static_cast<int>(frame.kind);
  }
}

}  // namespace
}  // namespace mori::testing

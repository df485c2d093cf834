// The links that need no RDMA, and what a stream's target makes of bad requests.
#include <unistd.h>

#include "mori/transport/copier.h"
#include "mori/transport/rails.h"
#include "tests/transfers/huge.h"
#include "tests/transfers/lazy_gpu.h"
#include "tests/transfers/two_ends.h"

namespace mori::testing {

std::vector<LinkCase> LinkCases() {
  using enum LinkKind;
#ifdef __SANITIZE_THREAD__  // the cases are slow there, and only that of atomics starts threads
  return {{"cross_memory", kCrossMemory}, {"lazy_tcp", kTcp, "lazy", "lazy"}};
#endif
  return {{"one_process", kMapped},
          {"shared_memory", kMapped, "cpu", "cpu", true},
          {"cross_memory", kCrossMemory},
          {"tcp", kTcp},
          {"lazy_kernel", kMapped, "lazy", "lazy"},
          {"lazy_segments", kMapped, "lazy", "lazy", true},
          {"lazy_tcp", kTcp, "lazy", "lazy"},
          {"lazy_to_host", kLocalSocket, "lazy", "cpu"},
          {"cuda_kernel", kMapped, "cuda", "cuda"},
          {"cuda_segments", kMapped, "cuda", "cuda", true},
          {"cuda_tcp", kTcp, "cuda", "cuda"},
          {"cuda_from_host", kLocalSocket, "cpu", "cuda"},
          {"hip_kernel", kMapped, "hip", "hip"},
          {"hip_tcp", kTcp, "hip", "hip"}};
}

namespace {

using transport::Op;
using enum absl::StatusCode;

class StreamTest : public TwoEnds {};
INSTANTIATE_TEST_SUITE_P(, StreamTest, ::testing::Values(LinkCase{"tcp", LinkKind::kTcp}));

// An agent sends none of these bad requests.
TEST_P(StreamTest, TheTargetChecksEveryRequestAndGoesOn) {
  TestBuffer local = Local(200);
  TestBuffer remote = Remote(100);
  const TestBuffer constant = Remote(100, /*writable=*/false);
  const auto unknown = std::make_shared<transport::RemoteBuffer>();
  const auto run = [&](Op op, const auto& to, int64_t offset, int64_t bytes) {
    return Finish(Start({op, {{local.buffer, to, {{0, 0, 1}, {100, offset, bytes}}}}}));
  };
  for (const Op op : {Op::kWrite, Op::kRead}) {
    EXPECT_TRUE(Refused(run(op, remote.remote, 1, 100), "leaves the peer's region"));
    EXPECT_TRUE(Refused(run(op, remote.remote, -1, 2), "leaves the peer's region"));
    EXPECT_TRUE(Refused(run(op, remote.remote, INT64_MAX - 3, 2), "leaves the peer's region"));
    EXPECT_TRUE(Fails(run(op, unknown, 0, 1), kPermissionDenied, "deregistered"));
  }
  EXPECT_TRUE(Fails(run(Op::kWrite, constant.remote, 0, 1), kPermissionDenied, "read-only"));
  EXPECT_TRUE(local.Intact() && remote.Intact() && constant.Intact());
  EXPECT_OK(Finish(Move(Op::kWrite, local, remote, {{0, 0, 100}})));
  EXPECT_TRUE(remote.Intact());
}

TEST_P(StreamTest, ASizeThatWouldWrapEndsTheSession) {
  const TestBuffer remote = Remote(100);
  const std::string bytes = absl::StrCat(
      transport::BytesIn(transport::Request{.op = 1, .extents = 1, .key = remote.buffer->key()}),
      transport::BytesIn(transport::Extent{INT64_MAX, INT64_MAX}), "payload");
  ASSERT_EQ(write(data_socket_, bytes.data(), bytes.size()), bytes.size());
  ASSERT_TRUE(RunUntil([&] { return !initiator_->failure().ok(); }));
  EXPECT_TRUE(Refused(target_->failure(), "a request's piece is"));
  EXPECT_TRUE(remote.Intact());
}

class HugeTest : public TwoEnds {};
INSTANTIATE_TEST_SUITE_P(, HugeTest,
                         ::testing::Values(LinkCase{"cross_memory", LinkKind::kCrossMemory}));

// Cross-memory attach copies less than 2 GiB in a call.
TEST_P(HugeTest, APieceOfFourGibibytesAndOneByte) {
#ifdef MORI_SANITIZER
  GTEST_SKIP() << "its shadow would take gigabytes";
#endif
  constexpr int64_t kBytes = HugeSides::kBytes;
  const HugeSides sides;
  const auto from = transport::Buffer::Wrap(sides.from.get(), kBytes, nullptr, true).value();
  const TestBuffer to =
      Share({.buffer = transport::Buffer::Wrap(sides.to.get(), kBytes, nullptr, true).value()});
  ASSERT_EQ(initiator_->KindFor(*from, *to.remote).value(), LinkKind::kCrossMemory);
  ASSERT_OK(Finish(Start({Op::kWrite, {{from, to.remote, {{0, 0, kBytes}}}}, kBytes})));
  EXPECT_TRUE(sides.Copied());
}

class KernelTest : public TwoEnds {};
INSTANTIATE_TEST_SUITE_P(, KernelTest,
                         ::testing::Values(LinkCase{"lazy", LinkKind::kMapped, "lazy", "lazy"}));

TEST_P(KernelTest, SmallBlocksOfManyRegionsAreOneKernelThatAWithdrawalWaitsFor) {
  transport::Plan plan;
  std::vector<TestBuffer> remotes;
  for (int layer = 0; layer < 4; ++layer) {
    const TestBuffer local = Local(1 << 20);
    TestBuffer& remote = remotes.emplace_back(Remote(1 << 20));
    plan.parts.push_back({local.buffer, remote.remote});
    for (int64_t at = 0; at < 1 << 20; at += 1024) {
      plan.parts.back().Add({at, at ^ 1024, 1024});
      local.model.copy(&remote.model[at ^ 1024], 1024, at);
    }
  }
  const int before = LazyGpu::Get().launches;
  LazyGpu::Get().paused = true;
  const auto outcome = Start(plan);
  initiator_->Progress();
  target_->Withdraw(*remotes[0].buffer);
  for (int i = 0; i < 10; ++i) initiator_->Progress(), target_->Progress();
  EXPECT_TRUE(target_->Uses(*remotes[0].buffer) && !outcome->status);
  LazyGpu::Get().paused = false;
  ASSERT_TRUE(RunUntil([&] { return !target_->Uses(*remotes[0].buffer); }));
  EXPECT_EQ(LazyGpu::Get().launches - before, 1);
  for (const TestBuffer& remote : remotes) EXPECT_TRUE(remote.Intact());
}

TEST_P(KernelTest, AKeptListDoesNotRunIntoAWithdrawnBuffer) {
  TestBuffer local = Local(100);
  TestBuffer remote = Remote(100);
  const auto plan = std::make_shared<const transport::Plan>(
      transport::Plan{Op::kWrite, {{local.buffer, remote.remote, {{0, 0, 100}}}}, 100});
  ASSERT_OK(Finish(Start(plan)));
  remote.model = local.model;
  local.Write(RandomBytes(100));
  target_->Withdraw(*remote.buffer);
  EXPECT_TRUE(Fails(Finish(Start(plan)), kPermissionDenied, "deregistered"));
  EXPECT_TRUE(remote.Intact());
}

TEST(CopierTest, APlanThatRunsAgainKeepsItsList) {
  const auto copier = transport::Copier::Create(LazyGpu::Get()).value();
  const auto plan = std::make_shared<const transport::Plan>(
      transport::Plan{Op::kWrite, {{nullptr, nullptr, {{0, 0, 1}}}}, 1});
  int lists = 0;
  char to = 0;
  for (char from = 1; from < 40; ++from) {
    transport::Work work(plan);
    ASSERT_OK(copier->Launch(work, [&] {
      copier->Add(&to, &from, work.cursor.Take(1).bytes);
      ++lists;
    }));
    copier->Finish();
    EXPECT_TRUE(to == from && work.cursor.part() == nullptr);
  }
  EXPECT_EQ(lists, 1);
}

TEST(RailsTest, PortsPairByAddressAndThenByPlace) {
  // Each port is a subnet and a host, or down with subnet 0.
  const auto pair = [](const std::vector<int>& own, const std::vector<int>& peer) {
    std::vector<std::optional<RdmaEndpointHandle>> ports[2];
    for (int side : {0, 1}) {
      for (const int address : side == 0 ? own : peer) {
        RdmaGid gid{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 10, 0}};
        gid.bytes[14] = address / 10;
        gid.bytes[15] = address % 10;
        ports[side].push_back(address == 0 ? std::nullopt
                                           : std::optional(RdmaEndpointHandle{.gids = {gid}}));
      }
    }
    return transport::PairPorts(ports[0], ports[1]);
  };
  using Pairs = std::vector<std::pair<int, int>>;
  EXPECT_EQ(pair({11, 21}, {22, 12}), (Pairs{{0, 1}, {1, 0}}));
  EXPECT_EQ(pair({11, 14}, {15, 10}), (Pairs{{0, 0}, {1, 1}}));
  EXPECT_EQ(pair({11}, {12, 13, 22}), (Pairs{{0, 0}, {0, 1}}));
  EXPECT_EQ(pair({0, 21}, {12, 22}), (Pairs{{1, 1}}));
}

}  // namespace
}  // namespace mori::testing

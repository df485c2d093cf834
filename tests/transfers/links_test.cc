// The links that need no hardware for RDMA, and what a target makes of bad requests.
#include <sys/socket.h>
#include <unistd.h>

#include <thread>

#include "mori/io/agent_state.h"
#include "mori/io/node/copier.h"
#include "tests/transfers/agents.h"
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
          {"soft_nics", kVerbs, "cpu", "cpu", false, SoftNetworkOptions()},
          {"lazy_shuffled", kVerbs, "lazy", "lazy", false, SoftNetworkOptions{.shuffles = true}},
          {"cuda_kernel", kMapped, "cuda", "cuda"},
          {"cuda_segments", kMapped, "cuda", "cuda", true},
          {"cuda_tcp", kTcp, "cuda", "cuda"},
          {"cuda_from_host", kLocalSocket, "cpu", "cuda"},
          {"hip_kernel", kMapped, "hip", "hip"},
          {"hip_tcp", kTcp, "hip", "hip"}};
}

namespace {

using io::Op;
using enum absl::StatusCode;

class StreamTest : public TwoEnds {};
INSTANTIATE_TEST_SUITE_P(, StreamTest, ::testing::Values(LinkCase{"tcp", LinkKind::kTcp}));

// An agent sends none of these bad requests.
TEST_P(StreamTest, TheTargetChecksEveryRequestAndGoesOn) {
  TestBuffer local = Local(200);
  TestBuffer remote = Remote(100);
  const TestBuffer constant = Remote(100, /*writable=*/false);
  // The target has this buffer, but has not granted it.
  directory_->Add(local.buffer);
  const auto unknown = std::make_shared<io::RemoteBuffer>();
  unknown->key = local.buffer->key();
  const auto run = [&](Op op, const auto& to, int64_t offset, int64_t bytes) {
    return Finish(Start({op, {{local.buffer, to, {{100, offset, bytes}}}}}));
  };
  for (const Op op : {Op::kWrite, Op::kRead}) {
    EXPECT_TRUE(Fails(run(op, remote.remote, 1, 100), kPermissionDenied, ""));
    EXPECT_TRUE(Fails(run(op, remote.remote, -1, 2), kPermissionDenied, ""));
    EXPECT_TRUE(Fails(run(op, remote.remote, INT64_MAX - 3, 2), kPermissionDenied, ""));
    EXPECT_TRUE(Fails(run(op, unknown, 0, 1), kPermissionDenied, "deregistered"));
  }
  EXPECT_TRUE(Fails(run(Op::kWrite, constant.remote, 0, 1), kPermissionDenied, "read-only"));
  EXPECT_TRUE(local.Intact() && remote.Intact() && constant.Intact());
  EXPECT_OK(Finish(Move(Op::kWrite, local, remote, {{0, 0, 100}})));
  EXPECT_TRUE(remote.Intact());
}

TEST_P(StreamTest, AMalformedFrameEndsTheSession) {
  const TestBuffer remote = Remote(100);
  const std::string bytes(100, '\xff');
  ASSERT_EQ(write(data_socket_, bytes.data(), bytes.size()), bytes.size());
  ASSERT_TRUE(RunUntil([&] { return !initiator_->failure().ok(); }));
  EXPECT_TRUE(Refused(target_->failure(), "a batch's head is"));
  EXPECT_TRUE(remote.Intact());
}

// Short puts are complete as soon as they are posted, and fill the connection.
TEST_P(StreamTest, OneRefusedPieceFailsAWriteOfMany) {
  const TestBuffer local = Local(1 << 20);
  const TestBuffer remote = Remote(1 << 20);
  io::Plan plan{Op::kWrite, {{local.buffer, remote.remote, {{0, 1 << 20, 1}}}}};
  for (int64_t i = 0; i < 100'000; ++i) plan.parts[0].Add({0, i % 1000 * 256, 200});
  const auto outcome = Start(plan);
  for (int i = 0; i < 100; ++i) StepInitiator();
  EXPECT_TRUE(Fails(Finish(outcome), kPermissionDenied, ""));
}

TEST_P(StreamTest, ABadPassDoesNotFailAGoodOneThatIsAskedWithMeanwhile) {
  const TestBuffer buffer = Local(8);
  directory_->Add(buffer.buffer);
  const io::Pass pass = directory_->PassFor(*buffer.buffer);
  const auto bad = initiator_->Attach({pass.key, pass.epoch, "wrong"});
  const auto good = initiator_->Attach(pass);
  ASSERT_TRUE(RunUntil([&] { return bad->answered && good->answered; }));
  EXPECT_TRUE(Fails(bad->status, kPermissionDenied, "no such descriptor"));
  EXPECT_OK(good->status);
  EXPECT_EQ(initiator_->Attach(pass), good);
}

class SilenceTest : public TwoEnds {};
INSTANTIATE_TEST_SUITE_P(
    , SilenceTest,
    ::testing::Values(
        LinkCase{.name = "tcp", .kind = LinkKind::kTcp, .timeout = absl::Milliseconds(200)},
        LinkCase{.name = "mapped", .kind = LinkKind::kMapped, .timeout = absl::Milliseconds(200)}));

// An atomic needs the target on any link. Over TCP the writes wait too, and mapped ones succeed.
TEST_P(SilenceTest, LaterWorksDoNotPutOffTheTimeout) {
  TestBuffer local = Local(8);
  TestBuffer remote = Remote(16);
  const auto first = Atomic(remote, 8, AtomicOp::kAdd, 1);
  for (int i = 0; i < 200 && !first->status; ++i) {
    Move(Op::kWrite, local, remote, {{0, 0, 8}});
    StepInitiator();
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  EXPECT_TRUE(
      Fails(first->status.value_or(absl::OkStatus()), kDeadlineExceeded, "no byte has moved"));
}

// An agent's user can find a session just before it runs.
TEST(SessionTest, ANotificationDoesNotOvertakeTheOpening) {
  int control[2];
  int data[2];
  for (int* ends : {control, data})
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends), 0);
  MessageSocket peer{Fd(control[1])};
  const Fd peers_data(data[1]);
  const auto target = io::Target::Create({.loop = net::Loop::Start().value(),
                                          .control = MessageSocket(Fd(control[0])),
                                          .data = MessageSocket(Fd(data[0])),
                                          .opening = {{"welcome"}}},
                                         nullptr)
                          .value();
  ASSERT_OK(target->Drive([&] { target->Notify("early", [](const absl::Status& /*answer*/) {}); }));
  EXPECT_EQ(peer.Receive().value().value().bytes, "welcome");
}

TEST(DirectoryTest, AProofHoldsOnlyInItsOwnSession) {
  io::Directory directory("secret");
  const auto buffer = io::Buffer::Wrap(nullptr, 0, nullptr, true).value();
  directory.Add(buffer);
  const io::Pass pass = directory.PassFor(*buffer);
  const io::Directory::Request request{{pass.key, pass.epoch}, pass.ProofFor("one")};
  EXPECT_EQ(directory.Find(request, "one", "peer").value(), buffer);
  EXPECT_TRUE(
      Fails(directory.Find(request, "two", "peer"), kPermissionDenied, "no such descriptor"));
}

// The GPU is nearest to the last of three NICs.
class NearnessTest : public TwoEnds {};
INSTANTIATE_TEST_SUITE_P(, NearnessTest,
                         ::testing::Values(LinkCase{
                             "lazy", LinkKind::kVerbs, "lazy", "lazy", false,
                             SoftNetworkOptions{
                                 .nics = 3, .distance = [](int /*machine*/, int nic, Device* gpu) {
                                   return gpu != nullptr && nic != 2 ? 1 : 0;
                                 }}}));

TEST_P(NearnessTest, AGpusBytesTakeItsNearestNic) {
  constexpr int64_t kBytes = 4 << 20;
  TestBuffer local = Local(kBytes);
  TestBuffer remote = Remote(kBytes);
  ASSERT_OK(Finish(Move(Op::kWrite, local, remote, {{0, 0, kBytes}})));
  EXPECT_TRUE(remote.Intact());
  EXPECT_GE(network_->CountsOf(0, 2).bytes, kBytes);
  EXPECT_LT(network_->CountsOf(0, 0).bytes + network_->CountsOf(0, 1).bytes, 100);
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
  const auto from = io::Buffer::Wrap(sides.from.get(), kBytes, nullptr, true).value();
  const TestBuffer to =
      Share({.buffer = io::Buffer::Wrap(sides.to.get(), kBytes, nullptr, true).value()});
  ASSERT_EQ(initiator_->KindFor(*from, *to.remote).value(), LinkKind::kCrossMemory);
  ASSERT_OK(Finish(Start({Op::kWrite, {{from, to.remote, {{0, 0, kBytes}}}}, kBytes})));
  EXPECT_TRUE(sides.Copied());
}

class KernelTest : public TwoEnds {};
INSTANTIATE_TEST_SUITE_P(, KernelTest,
                         ::testing::Values(LinkCase{"lazy", LinkKind::kMapped, "lazy", "lazy"}));

TEST_P(KernelTest, SmallBlocksOfManyRegionsAreOneKernelThatAWithdrawalWaitsFor) {
  io::Plan plan;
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
  StepInitiator();
  target_->Withdraw(*remotes[0].buffer);
  for (int i = 0; i < 10; ++i) StepInitiator(), StepTarget();
  EXPECT_TRUE(target_->Uses(*remotes[0].buffer) && !outcome->status);
  LazyGpu::Get().paused = false;
  ASSERT_TRUE(RunUntil([&] { return !target_->Uses(*remotes[0].buffer); }));
  EXPECT_EQ(LazyGpu::Get().launches - before, 1);
  for (const TestBuffer& remote : remotes) EXPECT_TRUE(remote.Intact());
}

TEST_P(KernelTest, AWithdrawalWaitsForTheKernelsOfEveryPass) {
  TestBuffer local = Local(100);
  const TestBuffer idle = Remote(100);
  directory_->Bar("another");
  TestBuffer busy = Share(idle);
  ASSERT_NE(busy.remote, idle.remote);
  LazyGpu::Get().paused = true;
  Move(Op::kWrite, local, busy, {{0, 0, 100}});
  StepInitiator();
  target_->Withdraw(*idle.buffer);
  const Deadline soon(absl::Milliseconds(50));
  EXPECT_TRUE(RunUntil([&] { return soon.passed(); }));
  EXPECT_TRUE(target_->Uses(*idle.buffer));
  LazyGpu::Get().paused = false;
  ASSERT_TRUE(RunUntil([&] { return !target_->Uses(*idle.buffer); }));
  EXPECT_TRUE(busy.Intact());
}

TEST_P(KernelTest, AKeptListDoesNotRunIntoAWithdrawnBuffer) {
  TestBuffer local = Local(100);
  TestBuffer remote = Remote(100);
  const auto plan = std::make_shared<const io::Plan>(
      io::Plan{Op::kWrite, {{local.buffer, remote.remote, {{0, 0, 100}}}}, 100});
  ASSERT_OK(Finish(Start(plan)));
  remote.model = local.model;
  local.Write(RandomBytes(100));
  target_->Withdraw(*remote.buffer);
  EXPECT_TRUE(Fails(Finish(Start(plan)), kPermissionDenied, "deregistered"));
  EXPECT_TRUE(remote.Intact());
}

TEST(WithdrawalTest, OneThatTimesOutStillEndsAccessByNics) {
  LazyGpu& gpu = LazyGpu::Get();
  const SoftNetwork network;
  const std::shared_ptr<net::Nic> nic = network.Open(0)[0];
  const auto owner = io::AgentState::Create("owner", {}).value();
  const auto buffer = io::Buffer::Allocate(8, gpu, true).value();
  owner->context.directory->Add(buffer);
  ASSERT_OK(buffer->RegisteredWith(nic));
  const io::Descriptor descriptor{owner->address(), owner->context.identity.id,
                                  owner->context.directory->PassFor(*buffer)};
  const Agent peer = Agent::Create("peer").value();
  const LocalRegion local = peer.Allocate(8, {&gpu}).value();
  gpu.paused = true;
  EXPECT_OK(Write(peer, local, peer.Attach(descriptor.Serialize()).value(), 0, 8));
  EXPECT_TRUE(Fails(owner->Withdraw(*buffer, absl::Milliseconds(20)), kDeadlineExceeded,
                    "middle of a copy"));
  EXPECT_TRUE(Fails(buffer->RegisteredWith(nic), kFailedPrecondition, "deregistered"));
  gpu.paused = false;
  EXPECT_OK(owner->Close());
}

TEST(CopierTest, APlanThatRunsAgainKeepsItsList) {
  const auto copier = io::Copier::Create(LazyGpu::Get()).value();
  const auto plan =
      std::make_shared<const io::Plan>(io::Plan{Op::kWrite, {{nullptr, nullptr, {{0, 0, 1}}}}, 1});
  int lists = 0;
  char to = 0;
  for (char from = 1; from < 40; ++from) {
    io::Work work(plan);
    ASSERT_OK(copier->Launch(work, [&] {
      copier->Add(&to, &from, work.cursor.Take(1).bytes);
      ++lists;
    }));
    copier->Finish();
    EXPECT_TRUE(to == from && work.cursor.part() == nullptr);
  }
  EXPECT_EQ(lists, 1);
}

}  // namespace
}  // namespace mori::testing

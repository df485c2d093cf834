// What posting asks of the provider, and of the allocator.
#include <sys/wait.h>
#include <unistd.h>

#include "mori/verbs/tests/allocations.h"
#include "mori/verbs/tests/fake_nic.h"
#include "tests/support/matchers.h"

namespace mori::testing {
namespace {

using enum RdmaOp;

class PostingTest : public ::testing::Test {
 protected:
  RdmaRequest Write(int64_t bytes, uint64_t id = 0) {
    return {.op = kWrite, .local = local_.At(0), .remote = remote_.At(0), .bytes = bytes, .id = id};
  }
  void SetUp() override { ASSERT_OK(context_.ConnectEndpoint(end_, end_.handle())); }

  FakeNic nic_;
  RdmaDeviceContext context_ =
      nic_.Open()->GetRdmaDeviceList()[0].CreateRdmaDeviceContext().value();
  RdmaEndpoint end_ = context_.CreateRdmaEndpoint({.send_depth = 64}).value();
  // The fake NIC moves no bytes, so the memory of this region need not exist.
  RdmaMemoryRegion local_ = context_.RegisterRdmaMemoryRegion(&nic_, int64_t{8} << 30).value();
  RdmaRemoteRegion remote_ = RdmaRemoteRegion::Parse(local_.Descriptor()).value();
  RdmaCompletion completions_[256];
};

TEST_F(PostingTest, AllocatesNothing) {
  const RdmaMemoryRegion strided = RdmaMemoryRegion::Layout({{&local_, 0, 8, 64}}, 5000).value();
  std::vector<RdmaRequest> requests(100, Write(8));
  requests[0] = {.op = kSend, .bytes = 8, .inline_data = "abcdefgh"};
  requests[1] = {.op = kReceive, .local = local_.At(0), .bytes = 8};
  requests[2] = {.op = kRead, .local = strided.At(0), .remote = remote_.At(0), .bytes = 40000};
  requests[3].op = kFetchAdd;
  requests[4].signaled = false;
  const RdmaCompletionQueue queue = end_.completion_queue();
  int completed = 0;
  const int64_t before = Allocations();
  for (int round = 0; round < 100; ++round) {
    if (end_.Post(requests).ok()) completed += queue.Poll(completions_).value();
  }
  EXPECT_EQ(Allocations() - before, 0);
  EXPECT_EQ(completed, 100 * 98);
  const std::string counted(100, ' ');
  EXPECT_GT(Allocations(), before) << counted;
}

TEST_F(PostingTest, AForkedChildIsRefusedAndAsksNothingOfTheNic) {
  bool posted = false;
  nic_.on_send = [&](const ibv_send_wr& /*work*/) {
    posted = true;
    return 0;
  };
  const pid_t child = fork();
  if (child == 0) {
    bool refused = true;
    for (const absl::Status& call : {end_.Post(Write(8)), end_.Execute(Write(8)), end_.status(),
                                     end_.completion_queue().Poll(completions_).status(),
                                     context_.CreateRdmaEndpoint({}).status(),
                                     context_.RegisterRdmaMemoryRegion(&nic_, 8).status()})
      refused = refused && Fails(call, absl::StatusCode::kFailedPrecondition, "after a fork");
    _exit(refused && !posted ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_OK(end_.Post(Write(8)));
  EXPECT_TRUE(posted);
}

TEST_F(PostingTest, FourGibibytesAndOneByteAreFiveWorkRequestsAndOneCompletion) {
  std::vector<std::tuple<uint64_t, uint32_t, ibv_wr_opcode, unsigned>> seen;
  nic_.on_send = [&](const ibv_send_wr& work) {
    EXPECT_EQ(work.wr.rdma.remote_addr, work.sg_list->addr);
    seen.emplace_back(work.sg_list->addr - reinterpret_cast<uintptr_t>(&nic_), work.sg_list->length,
                      work.opcode, work.send_flags);
    return 0;
  };
  RdmaRequest request = Write((int64_t{4} << 30) + 1);
  request.op = kWriteWithImmediate;
  request.fenced = true;
  ASSERT_OK(end_.Post(request));
  ASSERT_EQ(seen.size(), 5);
  EXPECT_EQ(seen[0], std::tuple(0, 1 << 30, IBV_WR_RDMA_WRITE, IBV_SEND_FENCE));
  EXPECT_EQ(seen[3], std::tuple(uint64_t{3} << 30, 1 << 30, IBV_WR_RDMA_WRITE, 0));
  EXPECT_EQ(seen[4],
            std::tuple(uint64_t{4} << 30, 1, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_SEND_SIGNALED));
  ASSERT_EQ(end_.completion_queue().Poll(completions_).value(), 1);
  EXPECT_EQ(completions_[0].bytes, request.bytes);
}

TEST_F(PostingTest, AReadOrWriteKeepsToThePeersLargestMessage) {
  const RdmaEndpoint end = context_.CreateRdmaEndpoint().value();
  RdmaEndpointHandle peer = end.handle();
  peer.max_message_bytes = 5000;
  ASSERT_OK(context_.ConnectEndpoint(end, peer));
  std::vector<uint32_t> lengths;
  nic_.on_send = [&](const ibv_send_wr& work) {
    return lengths.push_back(work.sg_list->length), 0;
  };
  RdmaRequest requests[] = {Write(10001), Write(5001)};
  requests[1].op = kRead;
  ASSERT_OK(end.Post(requests));
  EXPECT_THAT(lengths, ::testing::ElementsAre(5000, 5000, 1, 5000, 1));
}

TEST_F(PostingTest, OnMlx5NoMessageIsLeftForThePollerToCopy) {
  static verbs::Library plain;
  static uint32_t flags;
  plain = nic_.library;
  nic_.library.is_mlx5 = [](ibv_device*) { return true; };
  nic_.library.create_mlx5_qp = [](ibv_context*, ibv_qp_init_attr_ex* shape,
                                   mlx5dv_qp_init_attr* own) {
    flags = own->create_flags;
    ibv_qp_init_attr same{.send_cq = shape->send_cq, .cap = shape->cap};
    shape->cap.max_inline_data = 188;
    return plain.create_qp(shape->pd, &same);
  };
  EXPECT_EQ(context_.CreateRdmaEndpoint().value().inline_bytes(), 188);
  EXPECT_EQ(flags, MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE);
}

TEST_F(PostingTest, WhenTheProviderRefusesEveryLaterRequestFailsInOrder) {
  std::vector<RdmaRequest> requests;
  requests.reserve(200);
  for (int id = 0; id < 200; ++id) requests.push_back(Write(id + 1, id));
  nic_.on_send = [](const ibv_send_wr& work) { return work.sg_list->length > 70 ? EIO : 0; };
  ASSERT_OK(end_.Post(requests));
  ASSERT_EQ(end_.completion_queue().Poll(completions_).value(), 200);
  for (int id = 0; id < 200; ++id) {
    EXPECT_EQ(completions_[id].id, id);
    EXPECT_EQ(completions_[id].status.ok(), id < 70);
  }
  EXPECT_TRUE(
      Fails(end_.Post(Write(1)), absl::StatusCode::kInternal, "posting the write of 71 bytes"));
}

TEST_F(PostingTest, ACompletionQueueThatCannotGrowRefusesAnEndpoint) {
  const RdmaEndpointOptions options{.completion_queue =
                                        context_.CreateCompletionQueue(1000).value()};
  std::optional<RdmaEndpoint> first = context_.CreateRdmaEndpoint(options).value();
  const int objects = nic_.objects;
  EXPECT_TRUE(Fails(context_.CreateRdmaEndpoint(options), absl::StatusCode::kResourceExhausted,
                    "needs 1024 entries, but has 1000 and cannot grow"));
  EXPECT_EQ(nic_.objects, objects);
  first.reset();
  EXPECT_OK(context_.CreateRdmaEndpoint(options));
}

}  // namespace
}  // namespace mori::testing

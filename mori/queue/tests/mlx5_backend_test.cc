// mlx5's set-up, against a made-up provider that lays its queues out as rdma-core does.
#include "mori/queue/mlx5/backend.h"

#include <cstring>
#include <deque>

#include "mori/queue/context.h"
#include "mori/queue/device.h"
#include "mori/verbs/tests/fake_nic.h"
#include "tests/support/matchers.h"

namespace mori::testing {
namespace {

constexpr ProviderType kMlx5 = ProviderType::kMlx5;
constexpr uint32_t kEntries = 8;

struct PairMemory {
  mlx5_wqe_data_seg receives[kEntries];
  mlx5_wqe_ctrl_seg sends[kEntries][4];
  uint32_t records[2];
  uint64_t doorbell;
};

// A completion queue with entries of 128 bytes, as on machines with such cache lines.
struct CompletionMemory {
  mlx5_cqe64 entries[kEntries][2];
  uint32_t records[2];
};

// The fixture is the made-up provider. It runs no request.
class Mlx5BackendTest : public ::testing::Test {
 protected:
  Mlx5BackendTest() {
    self = this;
    nic.library.is_mlx5 = [](ibv_device* /*device*/) { return true; };
    nic.library.create_mlx5_qp = [](ibv_context* /*context*/, ibv_qp_init_attr_ex* shape,
                                    mlx5dv_qp_init_attr* /*own*/) {
      self->send_completions = shape->send_cq;
      EXPECT_NE(shape->recv_cq, shape->send_cq);
      ibv_qp_init_attr plain{.send_cq = shape->send_cq, .cap = shape->cap};
      return self->nic.library.create_qp(shape->pd, &plain);
    };
    nic.library.expose_mlx5 = [](mlx5dv_obj* object, uint64_t type) {
      type == MLX5DV_OBJ_QP ? self->Expose(*object->qp.out)
                            : self->Expose(object->cq.in, *object->cq.out);
      return 0;
    };
  }

  RdmaDeviceContext OpenNic() const {
    return nic.Open()->FindRdmaDevice("fake0")->CreateRdmaDeviceContext().value();
  }
  absl::StatusOr<std::unique_ptr<queue::Backend>> Open() const {
    return queue::OpenMlx5(*Device::Open("cpu").value(), OpenNic(),
                           {.send_depth = 4, .receive_depth = 4, .timeout = absl::Seconds(5)});
  }

  void Expose(mlx5dv_qp& qp) {
    PairMemory& memory = pairs.emplace_back();
    qp.dbrec = memory.records;
    qp.sq = {memory.sends, kEntries, send_stride};
    qp.rq = {memory.receives, kEntries, sizeof(memory.receives[0])};
    qp.bf = {&memory.doorbell, 0};
  }
  void Expose(const ibv_cq* which, mlx5dv_cq& cq) {
    CompletionMemory& memory = (which == send_completions ? sent : received).emplace_back();
    for (auto& entry : memory.entries) entry[1].op_own = MLX5_CQE_INVALID << 4;
    cq = {memory.entries, memory.records, kEntries, sizeof(memory.entries[0])};
  }

  static inline Mlx5BackendTest* self = nullptr;
  FakeNic nic;
  uint32_t send_stride = 64;
  const ibv_cq* send_completions = nullptr;
  std::deque<PairMemory> pairs;
  std::deque<CompletionMemory> sent;
  std::deque<CompletionMemory> received;
};

TEST_F(Mlx5BackendTest, KernelsReachTheProvidersRingsRecordsAndRegister) {
  ASSERT_OK_AND_ASSIGN(auto backend, Open());
  const QueueView& view = backend->view();
  const PairMemory& pair = pairs[0];
  PostWrite<kMlx5>(view, {0x1000, 1}, {0x2000, 2}, 16);
  const SendTicket send = PostSend<kMlx5>(view, {0x3000, 3}, 24);
  ASSERT_TRUE(UpdateSendDbrRecord<kMlx5>(view));
  EXPECT_EQ(be32toh(pair.records[MLX5_SND_DBR]), 2);
  EXPECT_EQ(pair.doorbell, 0);
  ASSERT_TRUE(RingDoorbell<kMlx5>(view));
  EXPECT_EQ(be32toh(pair.sends[1][0].opmod_idx_opcode), 1 << 8 | MLX5_OPCODE_SEND);
  EXPECT_EQ(be32toh(pair.sends[1][0].qpn_ds) >> 8, nic.last_qp->qp_num);
  EXPECT_EQ(std::memcmp(&pair.doorbell, pair.sends[1], 8), 0);

  const ReceiveTicket receive = PostRecv<kMlx5>(view, {0x4000, 4}, 32);
  EXPECT_EQ(be32toh(pair.records[MLX5_RCV_DBR]), 1);
  EXPECT_EQ(be64toh(pair.receives[0].addr), 0x4000);

  sent[0].entries[0][1].wqe_counter = htobe16(1);
  sent[0].entries[0][1].op_own = MLX5_CQE_REQ << 4;
  received[0].entries[0][1].byte_cnt = htobe32(24);
  received[0].entries[0][1].op_own = MLX5_CQE_RESP_SEND << 4;
  EXPECT_EQ(PollCq<kMlx5>(view, send), QueueStatus::kOk);
  EXPECT_EQ(PollCq<kMlx5>(view, receive).bytes, 24);
  ASSERT_TRUE(UpdateCqDbrRecord<kMlx5>(view));
  EXPECT_EQ(be32toh(sent[0].records[0]), 1);
  EXPECT_EQ(be32toh(received[0].records[0]), 1);

  backend.reset();
  EXPECT_EQ(nic.objects, 0);
}

TEST_F(Mlx5BackendTest, AnUnknownShapeIsRefused) {
  send_stride = 128;
  EXPECT_TRUE(Fails(Open(), absl::StatusCode::kUnimplemented, "a shape that mori does not know"));
}

TEST_F(Mlx5BackendTest, ANicThatDoesNotAnswerFailsTheSelfTest) {
  const auto endpoint = QueueContext::On(OpenNic()).CreateEndpoint(
      {.timeout = absl::Milliseconds(50), .direct = true});
  EXPECT_TRUE(Fails(endpoint, absl::StatusCode::kDeadlineExceeded, "self-test of cpu on fake0"));
  EXPECT_TRUE(Fails(endpoint, absl::StatusCode::kDeadlineExceeded, "to use the proxy"));
  EXPECT_NE(pairs[0].doorbell, 0);
}

}  // namespace
}  // namespace mori::testing

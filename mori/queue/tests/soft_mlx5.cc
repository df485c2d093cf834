// An mlx5 queue, read and written through rdma-core's structs.
#include <infiniband/mlx5dv.h>

#include <cstring>

#include "gtest/gtest.h"
#include "mori/kernels/cpu_lane.h"
#include "mori/queue/tests/soft_queue.h"

namespace mori::testing {
namespace {

// The 16-byte segments of a request, in turn.
class Segments {
 public:
  explicit Segments(const uint64_t* entry) : entry_(reinterpret_cast<const char*>(entry)) {}

  template <class Segment>
  Segment Take() {
    static_assert(sizeof(Segment) == 16);
    Segment segment;
    std::memcpy(&segment, entry_ + sizeof(segment) * taken_++, sizeof(segment));
    return segment;
  }
  uint32_t taken() const { return taken_; }

 private:
  const char* entry_;
  uint32_t taken_ = 0;
};

QueueOp OpOf(uint8_t opcode) {
  switch (opcode) {
    case MLX5_OPCODE_RDMA_WRITE:
      return QueueOp::kWrite;
    case MLX5_OPCODE_RDMA_READ:
      return QueueOp::kRead;
    case MLX5_OPCODE_ATOMIC_FA:
      return QueueOp::kFetchAdd;
    case MLX5_OPCODE_ATOMIC_CS:
      return QueueOp::kCompareSwap;
    default:
      EXPECT_EQ(opcode, MLX5_OPCODE_SEND);
      return QueueOp::kSend;
  }
}

uint8_t SyndromeOf(QueueStatus status) {
  switch (status) {
    case QueueStatus::kTooLong:
      return MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;
    case QueueStatus::kLocalAccess:
      return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
    case QueueStatus::kRemoteAccess:
      return MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR;
    case QueueStatus::kRefused:
      return MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR;
    case QueueStatus::kPeerLost:
      return MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR;
    default:
      return MLX5_CQE_SYNDROME_WR_FLUSH_ERR;
  }
}

void ParseData(const mlx5_wqe_data_seg& data, QueueRequest& request) {
  const uint32_t count = be32toh(data.byte_count);
  if ((count & MLX5_INLINE_SEG) == 0) {
    request.local = {be64toh(data.addr), be32toh(data.lkey)};
    request.bytes = count == 0 ? int64_t{1} << 31 : count;
    return;
  }
  EXPECT_EQ(request.op, QueueOp::kWrite);
  request.op = QueueOp::kWriteInline;
  request.bytes = count & ~uint32_t{MLX5_INLINE_SEG};
  ASSERT_LE(request.bytes, 8);
  std::memcpy(&request.operand,
              reinterpret_cast<const char*>(&data) + sizeof(mlx5_wqe_inl_data_seg), request.bytes);
}

class SoftMlx5Queue final : public SoftQueue {
 public:
  explicit SoftMlx5Queue(const queue::Rings& rings) : rings_(rings) {
    for (uint32_t i = 0; i < rings.completions.size; ++i)
      reinterpret_cast<mlx5_cqe64*>(rings.completions.At(i))->op_own = MLX5_CQE_INVALID << 4;
  }

  uint64_t Published() override {
    if (rings_.receives) return Recorded();
    const uint64_t doorbell = CpuLane::LoadAcquire(rings_.work.doorbell);
    if (doorbell == doorbell_) return rung_;
    doorbell_ = doorbell;
    CatchUp(rung_, (be32toh(static_cast<uint32_t>(doorbell)) >> 8) + 1, 1 << 16);
    EXPECT_LE(rung_, Recorded()) << "a doorbell has overtaken the record, or another doorbell";
    EXPECT_EQ(doorbell, *rings_.work.At(rung_ - 1)) << "a doorbell is its last request's start";
    return rung_;
  }

  SoftRequest Parse(uint64_t index) override {
    Segments segments(rings_.work.At(index));
    if (rings_.receives) {
      QueueRequest request{.op = QueueOp::kReceive};
      const auto data = segments.Take<mlx5_wqe_data_seg>();
      if (be32toh(data.lkey) != MLX5_INVALID_LKEY || data.addr != 0) ParseData(data, request);
      return {request};
    }
    const auto control = segments.Take<mlx5_wqe_ctrl_seg>();
    EXPECT_EQ(be32toh(control.opmod_idx_opcode) >> 8, index & 0xffff);
    EXPECT_EQ(be32toh(control.qpn_ds) >> 8, rings_.work.number);
    QueueRequest request{.op = OpOf(be32toh(control.opmod_idx_opcode) & 0xff)};
    if (request.op != QueueOp::kSend) {
      const auto remote = segments.Take<mlx5_wqe_raddr_seg>();
      request.remote = {be64toh(remote.raddr), be32toh(remote.rkey)};
    }
    if (request.is_atomic()) {
      const auto operands = segments.Take<mlx5_wqe_atomic_seg>();
      request.operand = be64toh(operands.swap_add);
      request.expected = be64toh(operands.compare);
    }
    const uint32_t count = be32toh(control.qpn_ds) & 0x3f;
    if (segments.taken() < count) ParseData(segments.Take<mlx5_wqe_data_seg>(), request);
    EXPECT_EQ(segments.taken(), count);
    return {request, (control.fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE) != 0};
  }

  uint64_t Acknowledged() override {
    return CatchUp(head_, be32toh(CpuLane::LoadAcquire(rings_.completions.record)), 1 << 24);
  }

  void Complete(uint64_t tail, uint64_t index, QueueStatus status, uint32_t bytes) override {
    const uint8_t owner = rings_.completions.OddPass(tail) ? MLX5_CQE_OWNER_MASK : 0;
    uint64_t words[8] = {};
    if (status == QueueStatus::kOk) {
      mlx5_cqe64 entry{};
      entry.byte_cnt = htobe32(bytes);
      entry.wqe_counter = htobe16(index);
      entry.op_own = (rings_.receives ? MLX5_CQE_RESP_SEND : MLX5_CQE_REQ) << 4 | owner;
      std::memcpy(words, &entry, sizeof(entry));
    } else {
      mlx5_err_cqe entry{};
      entry.syndrome = SyndromeOf(status);
      entry.wqe_counter = htobe16(index);
      entry.op_own = (rings_.receives ? MLX5_CQE_RESP_ERR : MLX5_CQE_REQ_ERR) << 4 | owner;
      std::memcpy(words, &entry, sizeof(entry));
    }
    // The owner bit comes last.
    for (int i = 0; i < 8; ++i) CpuLane::StoreRelease(rings_.completions.At(tail) + i, words[i]);
  }

 private:
  uint64_t Recorded() {
    return CatchUp(recorded_, be32toh(CpuLane::LoadAcquire(rings_.work.record)), 1 << 16);
  }

  const queue::Rings rings_;
  uint64_t doorbell_ = 0;
  uint64_t rung_ = 0;
  uint64_t recorded_ = 0;
  uint64_t head_ = 0;
};

}  // namespace

std::unique_ptr<SoftQueue> NewSoftMlx5Queue(const queue::Rings& rings) {
  return std::make_unique<SoftMlx5Queue>(rings);
}

}  // namespace mori::testing

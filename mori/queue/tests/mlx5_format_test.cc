// Our encoding for mlx5 agrees, byte for byte, with the structs and encoders of rdma-core.
#include "mori/queue/mlx5/format.h"

#include <infiniband/mlx5dv.h>

#include <array>
#include <cstring>

#include "gtest/gtest.h"
#include "mori/kernels/cpu_lane.h"

namespace mori::queue {
namespace {

using Mlx5 = Format<ProviderType::kMlx5>;
using Bytes = std::array<uint8_t, MLX5_SEND_WQE_BB>;

constexpr uint32_t kQueuePair = 0xa1b2c3;
constexpr QueueAddress kLocal{0x0102030405060708, 0x11121314};
constexpr QueueAddress kRemote{0x2122232425262728, 0x31323334};
constexpr uint64_t kOperand = 0x4142434445464748;
constexpr uint64_t kExpected = 0x5152535455565758;

// A request as rdma-core lays it out.
class Reference {
 public:
  Reference& Remote() {
    return Add(mlx5_wqe_raddr_seg{htobe64(kRemote.address), htobe32(kRemote.key), 0});
  }
  Reference& Atomic(uint64_t compare) {
    return Add(mlx5_wqe_atomic_seg{htobe64(kOperand), htobe64(compare)});
  }
  Reference& Pointer(uint32_t bytes, QueueAddress at = kLocal) {
    mlx5_wqe_data_seg segment{};
    mlx5dv_set_data_seg(&segment, bytes, at.key, at.address);
    return Add(segment);
  }
  Reference& Inline(uint32_t bytes) {
    const mlx5_wqe_inl_data_seg header{htobe32(bytes | MLX5_INLINE_SEG)};
    std::array<uint8_t, 16> segment{};
    std::memcpy(segment.data(), &header, sizeof(header));
    std::memcpy(&segment[sizeof(header)], &kOperand, bytes);
    return Add(segment);
  }
  Bytes Send(uint8_t opcode, uint16_t index = 0, uint8_t flags = MLX5_WQE_CTRL_CQ_UPDATE) const {
    mlx5_wqe_ctrl_seg control{};
    mlx5dv_set_ctrl_seg(&control, index, opcode, 0, kQueuePair, flags, 1 + used_ / 16, 0, 0);
    Bytes result{};
    std::memcpy(result.data(), &control, sizeof(control));
    std::memcpy(&result[sizeof(control)], bytes_.data(), used_);
    return result;
  }
  Bytes Receive() const { return bytes_; }

 private:
  template <class Segment>
  Reference& Add(const Segment& segment) {
    std::memcpy(&bytes_[used_], &segment, sizeof(segment));
    used_ += sizeof(segment);
    return *this;
  }

  Bytes bytes_{};
  size_t used_ = 0;
};

class Mlx5FormatTest : public ::testing::Test {
 protected:
  Bytes Encode(QueueOp op, int64_t bytes, WorkSlot slot = {}) {
    work = {};
    Mlx5::Encode<CpuLane>(rings, slot, {op, kLocal, kRemote, bytes, kOperand, kExpected});
    return work[slot.index % work.size()];
  }
  CompletionEntry Decode(uint64_t head) const { return Mlx5::Decode<CpuLane>(rings, head); }

  alignas(64) std::array<Bytes, 4> work{};
  alignas(64) std::array<mlx5_cqe64, 4> completions{};
  uint32_t record = 0;
  Rings rings{
      .work = {reinterpret_cast<char*>(work.data()), 4, Mlx5::kRequestBytes, kQueuePair, &record},
      .completions = {reinterpret_cast<char*>(completions.data()), 4, Mlx5::kCompletionBytes, 0,
                      &record}};
};

TEST_F(Mlx5FormatTest, Transfers) {
  EXPECT_EQ(Encode(QueueOp::kWrite, 0x1234567),
            Reference().Remote().Pointer(0x1234567).Send(MLX5_OPCODE_RDMA_WRITE));
  EXPECT_EQ(Encode(QueueOp::kRead, 9), Reference().Remote().Pointer(9).Send(MLX5_OPCODE_RDMA_READ));
  EXPECT_EQ(Encode(QueueOp::kSend, 9), Reference().Pointer(9).Send(MLX5_OPCODE_SEND));
  for (int bytes = 1; bytes <= kMaxInlineBytes; ++bytes)
    EXPECT_EQ(Encode(QueueOp::kWriteInline, bytes),
              Reference().Remote().Inline(bytes).Send(MLX5_OPCODE_RDMA_WRITE));
}

TEST_F(Mlx5FormatTest, AnEmptyRequestHasNoData) {
  EXPECT_EQ(Encode(QueueOp::kWrite, 0), Reference().Remote().Send(MLX5_OPCODE_RDMA_WRITE));
  EXPECT_EQ(Encode(QueueOp::kWriteInline, 0), Reference().Remote().Send(MLX5_OPCODE_RDMA_WRITE));
  EXPECT_EQ(Encode(QueueOp::kSend, 0), Reference().Send(MLX5_OPCODE_SEND));
}

TEST_F(Mlx5FormatTest, Atomics) {
  EXPECT_EQ(Encode(QueueOp::kFetchAdd, 8),
            Reference().Remote().Atomic(0).Pointer(8).Send(MLX5_OPCODE_ATOMIC_FA));
  EXPECT_EQ(Encode(QueueOp::kCompareSwap, 8),
            Reference().Remote().Atomic(kExpected).Pointer(8).Send(MLX5_OPCODE_ATOMIC_CS));
}

TEST_F(Mlx5FormatTest, Receives) {
  constexpr QueueAddress kEnd{0, MLX5_INVALID_LKEY};
  rings.receives = true;
  rings.work.stride = sizeof(mlx5_wqe_data_seg);
  EXPECT_EQ(Encode(QueueOp::kReceive, 300), Reference().Pointer(300).Receive());
  EXPECT_EQ(Encode(QueueOp::kReceive, 0), Reference().Pointer(0, kEnd).Receive());
  rings.work.stride *= 2;
  EXPECT_EQ(Encode(QueueOp::kReceive, 300), Reference().Pointer(300).Pointer(0, kEnd).Receive());
}

TEST_F(Mlx5FormatTest, IndicesWrapAt16Bits) {
  for (const uint64_t index : {0x1235UL, 0xffffUL, 0x10000UL, 0x7'0001'0002UL}) {
    const Bytes expected = Reference().Pointer(1).Send(MLX5_OPCODE_SEND, index, 0);
    EXPECT_EQ(Encode(QueueOp::kSend, 1, {.index = index, .signaled = false}), expected);
    const uint64_t doorbell = Mlx5::DoorbellFor<CpuLane>(rings, index + 1);
    EXPECT_EQ(std::memcmp(&doorbell, expected.data(), sizeof(doorbell)), 0);
    Mlx5::Record<CpuLane>(rings, index + 1);
    EXPECT_EQ(record, htobe32(static_cast<uint16_t>(index + 1)));
  }
  Mlx5::Acknowledge<CpuLane>(rings, 0x12345678);
  EXPECT_EQ(record, htobe32(0x345678));
}

TEST_F(Mlx5FormatTest, ACompletionBelongsToOnePassOfTheRing) {
  mlx5_cqe64& entry = completions[1];
  entry.op_own = MLX5_CQE_INVALID << 4;
  EXPECT_FALSE(Decode(1).ready);
  entry.op_own = MLX5_CQE_REQ << 4;
  entry.wqe_counter = htobe16(0x1234);
  EXPECT_TRUE(Decode(1).ready);
  EXPECT_EQ(Decode(1).status, QueueStatus::kOk);
  EXPECT_EQ(Decode(1).end, 0x1235);
  EXPECT_FALSE(Decode(5).ready);
  mlx5dv_set_cqe_owner(&entry, 1);
  EXPECT_TRUE(Decode(5).ready);
  EXPECT_FALSE(Decode(9).ready);
}

TEST_F(Mlx5FormatTest, AReceiveHasItsLength) {
  rings.receives = true;
  completions[0].op_own = MLX5_CQE_RESP_SEND << 4;
  completions[0].byte_cnt = htobe32(0x1020304);
  EXPECT_EQ(Decode(0).status, QueueStatus::kOk);
  EXPECT_EQ(Decode(0).bytes, 0x1020304);
}

TEST_F(Mlx5FormatTest, Errors) {
  using enum QueueStatus;
  const std::pair<uint8_t, QueueStatus> cases[] = {
      {MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR, kTooLong},
      {MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR, kNicFault},
      {MLX5_CQE_SYNDROME_LOCAL_PROT_ERR, kLocalAccess},
      {MLX5_CQE_SYNDROME_WR_FLUSH_ERR, kFlushed},
      {MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR, kLocalAccess},
      {MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR, kRefused},
      {MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR, kRemoteAccess},
      {MLX5_CQE_SYNDROME_REMOTE_OP_ERR, kRefused},
      {MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR, kPeerLost},
      {MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR, kPeerLost}};
  for (const int opcode : {MLX5_CQE_REQ_ERR, MLX5_CQE_RESP_ERR}) {
    for (const auto& [syndrome, status] : cases) {
      const mlx5_err_cqe error{.vendor_err_synd = 0x77,
                               .syndrome = syndrome,
                               .op_own = static_cast<uint8_t>(opcode << 4)};
      std::memcpy(completions.data(), &error, sizeof(error));
      EXPECT_EQ(Decode(0).status, status) << int{syndrome};
    }
  }
  completions[0].op_own = MLX5_CQE_SIG_ERR << 4;
  EXPECT_EQ(Decode(0).status, kNicFault);
}

}  // namespace
}  // namespace mori::queue

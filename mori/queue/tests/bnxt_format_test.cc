// Our encoding for bnxt agrees with values worked out from rdma-core's providers/bnxt_re, which
// installs no header. The values are written as that provider's 32-bit little-endian fields.
#include "mori/queue/bnxt/format.h"

#include <infiniband/verbs.h>

#include <array>

#include "gtest/gtest.h"
#include "mori/kernels/cpu_lane.h"

namespace mori::queue {
namespace {

using Bnxt = Format<ProviderType::kBnxt>;
using Request = std::array<uint32_t, 12>;
using Completion = std::array<uint32_t, 8>;
using TableEntry = std::array<uint32_t, 4>;

class BnxtFormatTest : public ::testing::Test {
 protected:
  Request Encode(QueueOp op, int64_t bytes, WorkSlot slot = {}) {
    Bnxt::Encode<CpuLane>(rings, slot,
                          {op,
                           {0xa1'000000a0, 0xa2},
                           {0xb1'000000b0, 0xb2},
                           bytes,
                           0xc1c2c3c4'c5c6c7c8,
                           0xd1'000000d0});
    return BitCast<Request>(work[slot.index % work.size()]);
  }
  CompletionEntry Decode(const Completion& entry, uint64_t head = 0) {
    completions[head % completions.size()] = BitCast<std::array<uint64_t, 4>>(entry);
    return Bnxt::Decode<CpuLane>(rings, head);
  }
  TableEntry PsnEntry(size_t index) const {
    return BitCast<TableEntry>(std::array{table[2 * index], table[2 * index + 1]});
  }

  alignas(16) std::array<std::array<uint64_t, 6>, 8> work{};
  std::array<std::array<uint64_t, 4>, 4> completions{};
  alignas(16) std::array<uint64_t, 48> table{};
  uint64_t doorbell = 0;
  Rings rings{.work = {reinterpret_cast<char*>(work.data()), 8, Bnxt::kRequestBytes, 0x12345},
              .completions = {reinterpret_cast<char*>(completions.data()), 4,
                              Bnxt::kCompletionBytes, 0x678, nullptr, &doorbell},
              .table = {.entries = table.data(), .mtu_shift = 10, .first_packet = 0xfffff0}};
};

// The slots are bnxt_re_bsqe, then bnxt_re_rdma or bnxt_re_send, then bnxt_re_sge or the data.
TEST_F(BnxtFormatTest, Transfers) {
  EXPECT_EQ(Encode(QueueOp::kWrite, 77),
            (Request{0x030104, 0, 77, 0, 0xb0, 0xb1, 0xb2, 0, 0xa0, 0xa1, 0xa2, 77}));
  EXPECT_EQ(Encode(QueueOp::kRead, 77, {.index = 13, .signaled = false}),
            (Request{0x030006, 0, 77, 0, 0xb0, 0xb1, 0xb2, 0, 0xa0, 0xa1, 0xa2, 77}));
  EXPECT_EQ(Encode(QueueOp::kSend, 77),
            (Request{0x030100, 0, 77, 0, 0, 0, 0, 0, 0xa0, 0xa1, 0xa2, 77}));
  EXPECT_EQ(Encode(QueueOp::kWriteInline, 5),
            (Request{0x031104, 0, 5, 0, 0xb0, 0xb1, 0xb2, 0, 0xc5c6c7c8, 0xc4}));
  EXPECT_EQ(Encode(QueueOp::kWrite, 0),
            (Request{0x030104, 0, 0, 0, 0xb0, 0xb1, 0xb2, 0, 0xa0, 0xa1, 0xa2, 0}));
}

// The header has the remote word, and bnxt_re_atomic follows it.
TEST_F(BnxtFormatTest, Atomics) {
  EXPECT_EQ(Encode(QueueOp::kFetchAdd, 8), (Request{0x03010b, 0xb2, 0xb0, 0xb1, 0xc5c6c7c8,
                                                    0xc1c2c3c4, 0, 0, 0xa0, 0xa1, 0xa2, 8}));
  EXPECT_EQ(Encode(QueueOp::kCompareSwap, 8),
            (Request{0x030108, 0xb2, 0xb0, 0xb1, 0xc5c6c7c8, 0xc1c2c3c4, 0xd0, 0xd1, 0xa0, 0xa1,
                     0xa2, 8}));
}

// bnxt_re_brqe has the index in the ring.
TEST_F(BnxtFormatTest, Receives) {
  rings.receives = true;
  EXPECT_EQ(Encode(QueueOp::kReceive, 300, {.index = 13}),
            (Request{0x030080, 0, 5, 0, 0, 0, 0, 0, 0xa0, 0xa1, 0xa2, 300}));
  EXPECT_EQ(table, decltype(table){});
}

TEST_F(BnxtFormatTest, APacketForEachMtuAndAtLeastOne) {
  for (const auto& [bytes, packets] :
       {std::pair{0, 1}, {1, 1}, {1024, 1}, {1025, 2}, {1 << 30, 1 << 20}})
    EXPECT_EQ(Bnxt::Packets(rings, {.op = QueueOp::kRead, .bytes = bytes}), packets);
}

// bnxt_re_msns: the first slot in 16 bits, then the next PSN and the first in 24 each.
TEST_F(BnxtFormatTest, MsnTable) {
  rings.table.by_message = true;
  Encode(QueueOp::kWrite, 2049, {.index = 2, .packets_before = 4});
  Encode(QueueOp::kWrite, 2049, {.index = 15, .packets_before = 14});
  Encode(QueueOp::kFetchAdd, 8, {.index = 16, .packets_before = 17});
  for (const int half : {0, 16}) {
    EXPECT_EQ(table[half + 2], 0x0006'fffff7'fffff4);
    EXPECT_EQ(table[half + 15], 0x0015'000001'fffffe);
    EXPECT_EQ(table[half], 0x0000'000002'000001);
  }
}

// bnxt_re_psns_ext: the opcode and the first PSN, the next PSN, and the first slot.
TEST_F(BnxtFormatTest, PsnTable) {
  const std::pair<QueueOp, uint32_t> cases[] = {{QueueOp::kWrite, IBV_WR_RDMA_WRITE},
                                                {QueueOp::kWriteInline, IBV_WR_RDMA_WRITE},
                                                {QueueOp::kRead, IBV_WR_RDMA_READ},
                                                {QueueOp::kSend, IBV_WR_SEND},
                                                {QueueOp::kFetchAdd, IBV_WR_ATOMIC_FETCH_AND_ADD},
                                                {QueueOp::kCompareSwap, IBV_WR_ATOMIC_CMP_AND_SWP}};
  for (const auto& [op, opcode] : cases) {
    Encode(op, 8, {.index = 11, .packets_before = 15});
    EXPECT_EQ(PsnEntry(9), (TableEntry{opcode << 24 | 0xffffff, 0, 9, 0}));
  }
}

// bnxt_re_db_hdr: the type, the valid bit and the queue; then the epoch and the index.
TEST_F(BnxtFormatTest, Doorbells) {
  EXPECT_EQ(Bnxt::DoorbellFor<CpuLane>(rings, 7), 0x04012345'00000015);
  EXPECT_EQ(Bnxt::DoorbellFor<CpuLane>(rings, 8), 0x04012345'01000000);
  EXPECT_EQ(Bnxt::DoorbellFor<CpuLane>(rings, 17), 0x04012345'00000003);
  rings.receives = true;
  EXPECT_EQ(Bnxt::DoorbellFor<CpuLane>(rings, 9), 0x14012345'01000001);
  Bnxt::Acknowledge<CpuLane>(rings, 6);
  EXPECT_EQ(doorbell, 0x44000678'01000002);
}

// bnxt_re_req_cqe or bnxt_re_rc_cqe, and then bnxt_re_bcqe. The phase starts as one.
TEST_F(BnxtFormatTest, Completions) {
  EXPECT_FALSE(Decode({}).ready);
  const Completion sent{9, 9, 0xffff0005, 0, 0, 0, 0x01, 0};
  EXPECT_TRUE(Decode(sent, 3).ready);
  EXPECT_EQ(Decode(sent, 3).status, QueueStatus::kOk);
  EXPECT_EQ(Decode(sent, 3).end, 5);
  EXPECT_FALSE(Decode(sent, 7).ready);
  EXPECT_TRUE(Decode({}, 7).ready);
  rings.receives = true;
  const CompletionEntry received = Decode({300, 1, 9, 9, 0, 0, 0x03, 0xff000006});
  EXPECT_EQ(received.status, QueueStatus::kOk);
  EXPECT_EQ(received.end, 7);
  EXPECT_EQ(received.bytes, 300);
}

TEST_F(BnxtFormatTest, Errors) {
  using enum QueueStatus;
  const auto status_of = [&](uint32_t type, uint32_t code) {
    return Decode({0, 0, 0, 0, 0, 0, code << 8 | type << 1 | 1}).status;
  };
  // In the order of bnxt_re_req_wc_status, and then of bnxt_re_rsp_wc_status.
  uint32_t code = 0;
  for (const QueueStatus status :
       {kOk, kNicFault, kTooLong, kNicFault, kLocalAccess, kNicFault, kRefused, kRemoteAccess,
        kRefused, kPeerLost, kPeerLost, kFlushed})
    EXPECT_EQ(status_of(0, code++), status);
  rings.receives = true;
  code = 0;
  for (const QueueStatus status : {kOk, kLocalAccess, kTooLong, kLocalAccess, kNicFault, kNicFault,
                                   kNicFault, kFlushed, kFlushed})
    EXPECT_EQ(status_of(1, code++), status);
  EXPECT_EQ(status_of(0x0e, 0), kFlushed);
  EXPECT_EQ(status_of(0x0f, 0), kNicFault);
}

}  // namespace
}  // namespace mori::queue

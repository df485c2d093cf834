// A bnxt queue in its variable mode, read and written as the fields that rdma-core's provider has.
#include <algorithm>
#include <cstring>

#include "gtest/gtest.h"
#include "mori/kernels/cpu_lane.h"
#include "mori/queue/tests/soft_queue.h"

namespace mori::testing {
namespace {

struct WorkEntry {
  uint8_t opcode;
  uint8_t flags;
  uint16_t slots;
  uint32_t atomic_key;
  uint64_t argument;     // an atomic's address, a receive's index, or else the length
  uint64_t operands[2];  // an atomic's, or else the remote address and key
  uint64_t data;         // the local address, or the inline bytes
  uint32_t key;
  uint32_t bytes;
};

struct Completion {
  uint32_t bytes;
  uint32_t unused;
  uint64_t send_end;
  uint64_t also_unused;
  uint8_t type_and_phase;
  uint8_t status;
  uint16_t flags;
  uint32_t receive_index;
};
static_assert(sizeof(Completion) == 32);

constexpr uint32_t kPacketMask = (1 << 24) - 1;

QueueOp OpOf(const WorkEntry& entry) {
  switch (entry.opcode) {
    case 0x00:
      return QueueOp::kSend;
    case 0x04:
      return (entry.flags & 0x10) != 0 ? QueueOp::kWriteInline : QueueOp::kWrite;
    case 0x06:
      return QueueOp::kRead;
    case 0x08:
      return QueueOp::kCompareSwap;
    case 0x0b:
      return QueueOp::kFetchAdd;
    default:
      EXPECT_EQ(entry.opcode, 0x80);
      return QueueOp::kReceive;
  }
}

uint8_t CodeOf(QueueStatus status, bool receives) {
  switch (status) {
    case QueueStatus::kOk:
      return 0;
    case QueueStatus::kTooLong:
      return 2;
    case QueueStatus::kLocalAccess:
      return receives ? 3 : 4;
    case QueueStatus::kRefused:
      return 6;
    case QueueStatus::kRemoteAccess:
      return 7;
    case QueueStatus::kPeerLost:
      return receives ? 7 : 10;
    default:
      return receives ? 7 : 11;
  }
}

// Moves `count` on to where the ring's doorbell says, which goes up by `step` for each entry.
uint64_t Follow(const queue::EntryRing& ring, uint32_t type, uint32_t step, uint64_t& count) {
  const uint64_t doorbell = CpuLane::LoadAcquire(ring.doorbell);
  if (doorbell == 0) return count;
  EXPECT_EQ(doorbell >> 32, type << 28 | 1 << 26 | ring.number);
  const uint64_t index = (doorbell & 0xffffff) / step;
  EXPECT_EQ((doorbell & 0xffffff) % step, 0);
  EXPECT_LT(index, ring.size);
  const uint64_t before = count;
  CatchUp(count, index + (doorbell >> 24 & 1) * ring.size, uint64_t{2} * ring.size);
  EXPECT_LT(count - before, ring.size) << "a doorbell has overtaken another";
  return count;
}

class SoftBnxtQueue final : public SoftQueue {
 public:
  explicit SoftBnxtQueue(const queue::Rings& rings)
      : rings_(rings),
        step_(rings.receives ? 1 : sizeof(WorkEntry) / 16),
        packet_(rings.table.first_packet) {}

  uint64_t Published() override {
    return Follow(rings_.work, rings_.receives ? 1 : 0, step_, rung_);
  }
  uint64_t Acknowledged() override { return Follow(rings_.completions, 4, 1, head_); }

  SoftRequest Parse(uint64_t index) override {
    WorkEntry entry;
    std::memcpy(&entry, rings_.work.At(index), sizeof(entry));
    EXPECT_EQ(entry.slots, sizeof(entry) / 16);
    QueueRequest request{.op = OpOf(entry), .local = {entry.data, entry.key}, .bytes = entry.bytes};
    EXPECT_EQ(request.op == QueueOp::kReceive, rings_.receives);
    if (rings_.receives) {
      EXPECT_EQ(entry.argument, index % rings_.work.size);
      return {request};
    }
    if (request.is_atomic()) {
      request.remote = {entry.argument, entry.atomic_key};
      request.operand = entry.operands[0];
      request.expected = entry.operands[1];
    } else {
      request.remote = {entry.operands[0], static_cast<uint32_t>(entry.operands[1])};
      request.bytes = static_cast<int64_t>(entry.argument);
      request.operand = entry.data;
      EXPECT_TRUE(request.op == QueueOp::kWriteInline || entry.bytes == entry.argument);
    }
    CheckPackets(index, request.bytes);
    return {request, (entry.flags & 1) != 0};
  }

  void Complete(uint64_t tail, uint64_t index, QueueStatus status, uint32_t bytes) override {
    Completion entry{};
    entry.type_and_phase = (rings_.receives ? 2 : 0) | (rings_.completions.OddPass(tail) ? 0 : 1);
    entry.status = CodeOf(status, rings_.receives);
    if (rings_.receives) {
      entry.bytes = bytes;
      entry.receive_index = index % rings_.work.size;
    } else {
      entry.send_end = (index + 1) % rings_.work.size;
    }
    uint64_t words[4];
    std::memcpy(words, &entry, sizeof(entry));
    // The phase bit comes last.
    for (int i = 0; i < 4; ++i) CpuLane::StoreRelease(rings_.completions.At(tail) + i, words[i]);
  }

 private:
  // To send a packet again, the NIC needs the table to number them with no gap, in the ring's
  // order.
  void CheckPackets(uint64_t index, int64_t bytes) {
    const uint64_t place = index % rings_.work.size * step_;
    const uint64_t first = packet_;
    const int64_t mtu = int64_t{1} << rings_.table.mtu_shift;
    packet_ = (first + std::max<int64_t>((bytes + mtu - 1) / mtu, 1)) & kPacketMask;
    const uint64_t* const table = rings_.table.entries;
    if (rings_.table.by_message) {
      for (const uint64_t size : {2 * rings_.work.size, 4 * rings_.work.size})
        EXPECT_EQ(table[index % size], place << 48 | packet_ << 24 | first);
    } else {
      EXPECT_EQ(table[2 * place] & ~uint64_t{0xff000000}, packet_ << 32 | first);
      EXPECT_EQ(table[2 * place + 1], place);
    }
  }

  const queue::Rings rings_;
  const uint32_t step_;
  uint64_t packet_;
  uint64_t rung_ = 0;
  uint64_t head_ = 0;
};

}  // namespace

std::unique_ptr<SoftQueue> NewSoftBnxtQueue(const queue::Rings& rings) {
  return std::make_unique<SoftBnxtQueue>(rings);
}

}  // namespace mori::testing

// The queues of Broadcom's NetXtreme NICs, in their variable mode. Fields are little-endian, and
// there is no doorbell record. Each request takes three 16-byte slots. A place in the send ring is
// a number of slots, except in a completion.
#pragma once

#include <cstdint>

#include "mori/queue/device/format.h"

namespace mori::queue {

template <>
struct Format<ProviderType::kBnxt> {
  static constexpr bool kHasDoorbell = true;
  static constexpr uint32_t kRequestBytes = 48;
  static constexpr uint32_t kCompletionBytes = 32;
  // An MSN table is this many times as long as the send ring.
  static constexpr uint32_t kMessagesPerRequest = 4;

  // A read takes one packet number for each packet of its response.
  static MORI_DEVICE uint32_t Packets(const Rings& rings, const QueueRequest& request) {
    if (rings.receives) return 0;
    return request.bytes == 0 ? 1 : ((request.bytes - 1) >> rings.table.mtu_shift) + 1;
  }

  template <class Lane>
  static MORI_DEVICE void Encode(const Rings& rings, WorkSlot slot, const QueueRequest& request) {
    const bool is_inline = request.op == QueueOp::kWriteInline && request.bytes > 0;
    const uint64_t flags =
        (slot.signaled && !rings.receives ? kSignaled : 0) | (is_inline ? kInline : 0);
    WordPair header{{Opcode(request.op) | flags << 8 | kSlotsUsed << 16, 0}};
    WordPair operands{};
    if (rings.receives) {
      header.words[1] = slot.index & (rings.work.size - 1);
    } else if (request.is_atomic()) {
      header.words[0] |= uint64_t{request.remote.key} << 32;
      header.words[1] = request.remote.address;
      operands = {{request.operand, request.op == QueueOp::kCompareSwap ? request.expected : 0}};
    } else {
      header.words[1] = request.bytes;
      if (request.op != QueueOp::kSend) operands = {{request.remote.address, request.remote.key}};
    }
    uint64_t* const entry = rings.work.At(slot.index);
    Lane::StorePair(entry, header);
    Lane::StorePair(entry + 2, operands);
    Lane::StorePair(entry + 4, is_inline ? WordPair{{LowBytes(request.operand, request.bytes), 0}}
                                         : Pointer(request));
    if (!rings.receives) EncodePackets<Lane>(rings, slot, request);
  }

  template <class Lane>
  static MORI_DEVICE uint64_t DoorbellFor(const Rings& rings, uint64_t end) {
    return rings.receives ? DoorbellOf(rings.work, kReceiveQueue, end, 1)
                          : DoorbellOf(rings.work, kSendQueue, end, kSlotsUsed);
  }

  template <class Lane>
  static MORI_DEVICE void Record(const Rings& /*rings*/, uint64_t /*end*/) {}

  template <class Lane>
  static MORI_DEVICE CompletionEntry Decode(const Rings& rings, uint64_t head) {
    const uint64_t* const entry = rings.completions.At(head);
    // Orders the entry's other words, and the bytes that it announces, after its phase bit.
    const uint64_t last = Lane::LoadAcquire(entry + 3);
    if (((last & 1) != 0) == rings.completions.OddPass(head)) return {};
    const uint32_t type = last >> 1 & 0xf;
    const uint32_t status = last >> 8 & 0xff;
    if (type != (rings.receives ? kReceived : kSent))
      return {true, type == kTerminal ? QueueStatus::kFlushed : QueueStatus::kNicFault};
    if (!rings.receives)
      return {true, SendStatusOf(status), static_cast<uint32_t>(Lane::Load(entry + 1) & 0xffff)};
    return {true, ReceiveStatusOf(status), static_cast<uint32_t>(last >> 32 & 0xfffff) + 1,
            static_cast<uint32_t>(Lane::Load(entry))};
  }

  template <class Lane>
  static MORI_DEVICE void Acknowledge(const Rings& rings, uint64_t head) {
    Lane::StoreRelease(rings.completions.doorbell,
                       DoorbellOf(rings.completions, kCompletionQueue, head, 1));
  }

 private:
  static constexpr uint64_t kSlotsUsed = 3;
  static constexpr uint32_t kSignaled = 0x01;
  static constexpr uint32_t kInline = 0x10;
  // The types of doorbells.
  static constexpr uint32_t kSendQueue = 0;
  static constexpr uint32_t kReceiveQueue = 1;
  static constexpr uint32_t kCompletionQueue = 4;
  // The types of completions.
  static constexpr uint32_t kSent = 0;
  static constexpr uint32_t kReceived = 1;
  static constexpr uint32_t kTerminal = 14;

  static MORI_DEVICE WordPair Pointer(const QueueRequest& request) {
    return {
        {request.local.address, request.local.key | static_cast<uint64_t>(request.bytes) << 32}};
  }

  template <class Lane>
  static MORI_DEVICE void EncodePackets(const Rings& rings, WorkSlot slot,
                                        const QueueRequest& request) {
    const uint64_t place = (slot.index & (rings.work.size - 1)) * kSlotsUsed;
    const uint64_t first = (rings.table.first_packet + slot.packets_before) & 0xffffff;
    const uint64_t next = (first + Packets(rings, request)) & 0xffffff;
    if (rings.table.by_message) {
      // Broadcom's provider wraps at half of the table, and rocSHMEM at its end. Writing to both
      // halves does what either does, and overwrites only a request that has completed.
      const uint32_t half = rings.work.size * (kMessagesPerRequest / 2);
      uint64_t* const entry = rings.table.entries + (slot.index & (half - 1));
      Lane::Store(entry, first | next << 24 | place << 48);
      Lane::Store(entry + half, first | next << 24 | place << 48);
    } else {
      Lane::StorePair(rings.table.entries + 2 * place,
                      {{first | VerbsOpcode(request.op) << 24 | next << 32, place}});
    }
  }

  // The NIC drops a doorbell that seems older than the last. It tells that by the epoch bit, which
  // changes with each pass of the ring.
  static MORI_DEVICE uint64_t DoorbellOf(const EntryRing& ring, uint32_t type, uint64_t index,
                                         uint32_t step) {
    constexpr uint32_t kValid = 1 << 26;
    const uint32_t place = (index & (ring.size - 1)) * step | (ring.OddPass(index) ? 1 << 24 : 0);
    return place | uint64_t{(ring.number & 0xfffff) | kValid | type << 28} << 32;
  }

  static MORI_DEVICE uint64_t Opcode(QueueOp op) {
    switch (op) {
      case QueueOp::kSend:
        return 0x00;
      case QueueOp::kRead:
        return 0x06;
      case QueueOp::kCompareSwap:
        return 0x08;
      case QueueOp::kFetchAdd:
        return 0x0b;
      case QueueOp::kReceive:
        return 0x80;
      default:
        return 0x04;
    }
  }

  // The PSN table numbers operations as ibv_wr_opcode does.
  static MORI_DEVICE uint64_t VerbsOpcode(QueueOp op) {
    switch (op) {
      case QueueOp::kSend:
        return 2;
      case QueueOp::kRead:
        return 4;
      case QueueOp::kCompareSwap:
        return 5;
      case QueueOp::kFetchAdd:
        return 6;
      default:
        return 0;
    }
  }

  static MORI_DEVICE QueueStatus SendStatusOf(uint32_t status) {
    switch (status) {
      case 0:
        return QueueStatus::kOk;
      case 2:
        return QueueStatus::kTooLong;
      case 4:
        return QueueStatus::kLocalAccess;
      case 6:
      case 8:
        return QueueStatus::kRefused;
      case 7:
        return QueueStatus::kRemoteAccess;
      case 9:
      case 10:
        return QueueStatus::kPeerLost;
      case 11:
        return QueueStatus::kFlushed;
      default:
        return QueueStatus::kNicFault;
    }
  }

  static MORI_DEVICE QueueStatus ReceiveStatusOf(uint32_t status) {
    switch (status) {
      case 0:
        return QueueStatus::kOk;
      case 1:
      case 3:
        return QueueStatus::kLocalAccess;
      case 2:
        return QueueStatus::kTooLong;
      case 7:
      case 8:
        return QueueStatus::kFlushed;
      default:
        return QueueStatus::kNicFault;
    }
  }
};

}  // namespace mori::queue

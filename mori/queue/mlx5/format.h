// The queues of NVIDIA's ConnectX NICs. Fields are big-endian, and each request is one 64-byte
// block of 16-byte segments. Tests check every byte against rdma-core's mlx5dv.h.
#pragma once

#include <cstdint>

#include "mori/queue/device/format.h"

namespace mori::queue {

template <>
struct Format<ProviderType::kMlx5> {
  static constexpr bool kHasDoorbell = true;
  static constexpr uint32_t kRequestBytes = 64;
  static constexpr uint32_t kCompletionBytes = 64;

  static MORI_DEVICE uint32_t Packets(const Rings& /*rings*/, const QueueRequest& /*request*/) {
    return 0;
  }

  template <class Lane>
  static MORI_DEVICE void Encode(const Rings& rings, WorkSlot slot, const QueueRequest& request) {
    uint64_t* const entry = rings.work.At(slot.index);
    if (rings.receives) return EncodeReceive<Lane>(entry, rings.work.stride, request);
    uint32_t segments = 1;
    const auto append = [&](WordPair segment) {
      Lane::StorePair(&entry[uint64_t{2} * segments++], segment);
    };
    if (request.op != QueueOp::kSend)
      append({{Big64(request.remote.address), Big(request.remote.key)}});
    if (request.is_atomic()) {
      append({{Big64(request.operand),
               request.op == QueueOp::kCompareSwap ? Big64(request.expected) : 0}});
    }
    // The NIC takes a length of zero for 2 GiB, so an empty request has no such segment.
    if (request.bytes > 0)
      append(request.op == QueueOp::kWriteInline ? Inline(request) : Pointer(request));
    const uint32_t counter = slot.index & 0xffff;
    Lane::StorePair(entry,
                    {{Bigs(counter << 8 | Opcode(request.op), rings.work.number << 8 | segments),
                      Big(slot.signaled ? kSignaled : 0)}});
  }

  // The doorbell's value is the first 8 bytes of the last request.
  template <class Lane>
  static MORI_DEVICE uint64_t DoorbellFor(const Rings& rings, uint64_t end) {
    return rings.receives ? 0 : Lane::Load(rings.work.At(end - 1));
  }

  template <class Lane>
  static MORI_DEVICE void Record(const Rings& rings, uint64_t end) {
    Lane::StoreRelease(rings.work.record, Big(end & 0xffff));
  }

  template <class Lane>
  static MORI_DEVICE CompletionEntry Decode(const Rings& rings, uint64_t head) {
    const uint64_t* const entry = rings.completions.At(head);
    // Orders the entry's other words, and the bytes that it announces, after its owner bit.
    const uint64_t last = Lane::LoadAcquire(entry + 7);
    const uint32_t tail = Big(last >> 32);  // the counter, a signature, the opcode and the owner
    const uint32_t opcode = tail >> 4 & 0xf;
    if (opcode == kUnwritten || ((tail & 1) != 0) != rings.completions.OddPass(head)) return {};
    CompletionEntry result{.ready = true, .end = (tail >> 16) + 1};
    if (opcode == kRequestError || opcode == kResponseError) {
      result.status = StatusOf(Lane::Load(entry + 6) >> 56);
    } else if (opcode > kLastSuccess) {
      result.status = QueueStatus::kNicFault;
    } else if (rings.receives) {
      result.bytes = Big(Lane::Load(entry + 5) >> 32);
    }
    return result;
  }

  template <class Lane>
  static MORI_DEVICE void Acknowledge(const Rings& rings, uint64_t head) {
    Lane::StoreRelease(rings.completions.record, Big(head & 0xffffff));
  }

 private:
  static constexpr uint32_t kSignaled = 8;
  static constexpr uint32_t kInline = 0x80000000;
  static constexpr uint32_t kEndOfList = 0x100;  // as a key
  // The opcodes of completions.
  static constexpr uint32_t kLastSuccess = 4;
  static constexpr uint32_t kRequestError = 13;
  static constexpr uint32_t kResponseError = 14;
  static constexpr uint32_t kUnwritten = 15;

  static MORI_DEVICE uint32_t Big(uint32_t value) {
    return value << 24 | (value & 0xff00) << 8 | (value >> 8 & 0xff00) | value >> 24;
  }
  static MORI_DEVICE uint64_t Bigs(uint32_t first, uint32_t second) {
    return Big(first) | uint64_t{Big(second)} << 32;
  }
  static MORI_DEVICE uint64_t Big64(uint64_t value) { return Bigs(value >> 32, value); }

  static MORI_DEVICE WordPair Pointer(const QueueRequest& request) {
    return {{Bigs(request.bytes, request.local.key), Big64(request.local.address)}};
  }
  static MORI_DEVICE WordPair Inline(const QueueRequest& request) {
    const uint64_t data = LowBytes(request.operand, request.bytes);
    return {{Big(kInline | request.bytes) | data << 32, data >> 32}};
  }

  template <class Lane>
  static MORI_DEVICE void EncodeReceive(uint64_t* entry, uint32_t stride,
                                        const QueueRequest& request) {
    const WordPair end{{Bigs(0, kEndOfList), 0}};
    Lane::StorePair(entry, request.bytes > 0 ? Pointer(request) : end);
    if (stride > sizeof(end)) Lane::StorePair(entry + 2, end);
  }

  static MORI_DEVICE uint32_t Opcode(QueueOp op) {
    switch (op) {
      case QueueOp::kSend:
        return 0x0a;
      case QueueOp::kRead:
        return 0x10;
      case QueueOp::kCompareSwap:
        return 0x11;
      case QueueOp::kFetchAdd:
        return 0x12;
      default:
        return 0x08;
    }
  }

  static MORI_DEVICE QueueStatus StatusOf(uint32_t syndrome) {
    switch (syndrome) {
      case 0x01:
        return QueueStatus::kTooLong;
      case 0x04:
      case 0x11:
        return QueueStatus::kLocalAccess;
      case 0x05:
        return QueueStatus::kFlushed;
      case 0x12:
      case 0x14:
        return QueueStatus::kRefused;
      case 0x13:
        return QueueStatus::kRemoteAccess;
      case 0x15:
      case 0x16:
        return QueueStatus::kPeerLost;
      default:
        return QueueStatus::kNicFault;
    }
  }
};

}  // namespace mori::queue

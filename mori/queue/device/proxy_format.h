// The queues that a host thread reads in a NIC's place. Each request has a commit word, so none
// waits for a doorbell. Only this process sees the format.
#pragma once

#include <cstdint>

#include "mori/queue/device/format.h"

namespace mori::queue {

template <>
struct Format<ProviderType::kProxy> {
  static constexpr bool kHasDoorbell = false;
  static constexpr uint32_t kRequestBytes = 64;
  static constexpr uint32_t kCompletionBytes = 8;

  static MORI_DEVICE uint32_t Packets(const Rings& /*rings*/, const QueueRequest& /*request*/) {
    return 0;
  }

  template <class Lane>
  static MORI_DEVICE void Encode(const Rings& rings, WorkSlot slot, const QueueRequest& request) {
    uint64_t* const entry = rings.work.At(slot.index);
    Lane::StorePair(entry + 2, {{request.local.address, request.remote.address}});
    Lane::StorePair(entry + 4, {{request.operand, request.expected}});
    Lane::StorePair(entry + 6, {{request.local.key | uint64_t{request.remote.key} << 32,
                                 static_cast<uint64_t>(request.bytes)}});
    // Orders the request, and the bytes that it names, before its commit word.
    Lane::StoreRelease(entry, (slot.index + 1) << 8 | static_cast<uint8_t>(request.op));
  }

  template <class Lane>
  static MORI_DEVICE CompletionEntry Decode(const Rings& rings, uint64_t head) {
    // Orders the bytes that the entry announces after this load.
    const uint64_t word = Lane::LoadAcquire(rings.completions.At(head));
    return {((word & 1) != 0) != rings.completions.OddPass(head),
            static_cast<QueueStatus>(word >> 8 & 0xff), static_cast<uint32_t>(word >> 16 & 0xffff),
            static_cast<uint32_t>(word >> 32)};
  }

  // Does nothing: there is a completion entry for each request that can be under way, so the proxy
  // never needs to know which are free.
  template <class Lane>
  static MORI_DEVICE void Acknowledge(const Rings& /*rings*/, uint64_t /*head*/) {}

  // For the proxy: reads the request `index`, and returns false if it is not whole yet.
  template <class Lane>
  static MORI_DEVICE bool Take(const Rings& rings, uint64_t index, QueueRequest& request) {
    const uint64_t* const entry = rings.work.At(index);
    const uint64_t commit = Lane::LoadAcquire(entry);  // pairs with Encode()
    if ((commit & ~uint64_t{0xff}) != (index + 1) << 8) return false;
    request = {.op = static_cast<QueueOp>(commit & 0xff),
               .local = {entry[2], static_cast<uint32_t>(entry[6])},
               .remote = {entry[3], static_cast<uint32_t>(entry[6] >> 32)},
               .bytes = static_cast<int64_t>(entry[7]),
               .operand = entry[4],
               .expected = entry[5]};
    return true;
  }

  template <class Lane>
  static MORI_DEVICE void Complete(const Rings& rings, uint64_t tail,
                                   const CompletionEntry& entry) {
    const uint64_t phase = rings.completions.OddPass(tail) ? 0 : 1;
    // Pairs with Decode().
    Lane::StoreRelease(rings.completions.At(tail),
                       phase | uint64_t{static_cast<uint8_t>(entry.status)} << 8 |
                           uint64_t{entry.end & 0xffff} << 16 | uint64_t{entry.bytes} << 32);
  }
};

}  // namespace mori::queue

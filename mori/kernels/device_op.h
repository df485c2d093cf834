// Device ops: the copies and atomics that a proxy asks of its GPU. A kernel is launched to run
// them, but it can be held up by a kernel that is waiting for the proxy: in a hardware queue that
// the two share, or in the driver. The host then publishes the ops' ring as the *late ring*, and a
// waiting lane runs them instead.
#pragma once

#include <cstdint>

#include "mori/base/portable.h"
#include "mori/kernels/atomic_op.h"

namespace mori {

struct DeviceOp {
  enum class Kind : uint8_t { kCopy, kStore, kAtomic };

  void* to = nullptr;
  void* other = nullptr;  // a copy's source, or the 64-bit word for an atomic's old value
  uint64_t value = 0;     // a copy's bytes, a store's word or an atomic's operand
  // What a compare-swap expects. For a store, nonzero says that it is only a short copy, which need
  // not order earlier ops.
  uint64_t expected = 0;
  Kind kind{};
  AtomicOp atomic{};
  uint8_t word_bytes = 0;
};

// A ring of device ops, in host memory. Each op runs once and in order, and the counts are never
// reset.
struct DeviceOpRing {
  static constexpr uint64_t kDepth = 256;

  // The lock of whoever runs the ops, a word in the device's memory. It holds twice the number of
  // ops that are done, plus one while a kernel or a lane is running more.
  uint64_t* turn;
  uint64_t posted;             // how many ops the host has written
  alignas(128) uint64_t done;  // how many ops have run
  uint64_t launches_ended;     // the number of the last launch that has ended
  uint64_t fetched;            // where an atomic's old value goes if nobody wants it
  alignas(128) DeviceOp ops[kDepth];
};

// Takes the ring's turn if it is free, and then sets `next` to the next device op's number. Returns
// false otherwise: nobody waits for the turn.
template <class Lane>
MORI_DEVICE bool TryTurn(uint64_t* turn, uint64_t& next) {
  if (Lane::Atomic(AtomicOp::kOr, turn, uint64_t{1}, uint64_t{0}) % 2 == 1) return false;
  next = Lane::LoadAcquire(turn) / 2;  // orders the earlier device ops before the next
  return true;
}

// Gives the turn back, with `done` ops done in all.
template <class Lane>
MORI_DEVICE void EndTurn(DeviceOpRing& ring, uint64_t* turn, uint64_t done) {
  Lane::StoreRelease(&ring.done, done);  // after the device ops, and before the next turn's count
  Lane::StoreRelease(turn, 2 * done);
}

template <class Lane, class Word>
MORI_DEVICE void RunOnWordOf(const DeviceOp& op) {
  auto* const word = static_cast<Word*>(op.to);
  const auto value = static_cast<Word>(op.value);
  // Whoever sees the word sees the earlier device ops' bytes.
  if (op.kind == DeviceOp::Kind::kStore) return Lane::StoreRelease(word, value);
  Lane::Fence();
  Lane::Store(static_cast<uint64_t*>(op.other),
              Lane::Atomic(op.atomic, word, value, static_cast<Word>(op.expected)));
}

template <class Lane>
MORI_DEVICE void RunOnWord(const DeviceOp& op) {
  op.word_bytes == 8 ? RunOnWordOf<Lane, uint64_t>(op) : RunOnWordOf<Lane, uint32_t>(op);
}

// Runs a copy in one lane. Every kernel that waits has this code, so it trades speed for few
// registers.
MORI_DEVICE void CopyInLane(const DeviceOp& op) {
  struct alignas(16) Unit {
    uint32_t words[8];
  };
  auto* to = static_cast<char*>(op.to);
  const auto* from = static_cast<const char*>(op.other);
  MORI_NO_UNROLL
  for (uint32_t left = op.value, step = 0; left > 0; to += step, from += step, left -= step) {
    const auto both = reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from);
    if (left >= sizeof(Unit) && both % alignof(Unit) == 0) {
      *reinterpret_cast<Unit*>(to) = *reinterpret_cast<const Unit*>(from);
      step = sizeof(Unit);
    } else {
      *to = *from;
      step = 1;
    }
  }
}

// Runs the next device op of the late ring, and returns whether it did. It does not if no ring is
// late, or if a kernel or another lane has the turn.
template <class Lane>
MORI_DEVICE_COLD bool RunLateDeviceOp(const uint64_t* late_ring) {
  auto* const ring = reinterpret_cast<DeviceOpRing*>(Lane::LoadAcquire(late_ring));
  uint64_t next = 0;
  if (ring == nullptr || !TryTurn<Lane>(ring->turn, next)) return false;
  const bool any = next < Lane::LoadAcquire(&ring->posted);  // orders the device op and its bytes
  if (any) {
    const DeviceOp& op = ring->ops[next++ % DeviceOpRing::kDepth];
    op.kind == DeviceOp::Kind::kCopy ? CopyInLane(op) : RunOnWord<Lane>(op);
    Lane::FlushWrites();
  }
  EndTurn<Lane>(*ring, ring->turn, next);
  return any;
}

// Lets a lane that has been waiting run the late ring's device ops. `late_ring` is
// DeviceOpQueue::LateRingOf() the lane's device. A CPU's proxy has no device ops.
template <class Lane>
MORI_DEVICE void RunLateDeviceOps([[maybe_unused]] const uint64_t* late_ring) {
  if constexpr (Lane::kWidth > 1) {
    MORI_NO_UNROLL
    for (uint32_t i = 0; i < DeviceOpRing::kDepth && RunLateDeviceOp<Lane>(late_ring); ++i) {
    }
  }
}

}  // namespace mori

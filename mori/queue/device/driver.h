// The steps that take a request through a queue, for every provider: claim, reserve, fill, publish,
// consume and reclaim.
//
// No lane waits while it holds a slot or a lock: room is claimed before slots are reserved, and a
// lock is only ever tried. A lane that waits does the steps that it waits for. So a wait needs
// nothing of another lane of its wave, and one that gives up leaves no hole in the ring.
#pragma once

#include <cstdint>

#include "mori/kernels/atomic_op.h"
#include "mori/kernels/device_op.h"
#include "mori/queue/bnxt/format.h"
#include "mori/queue/device/proxy_format.h"
#include "mori/queue/mlx5/format.h"
#include "mori/queue/view.h"

namespace mori::queue {

// `counters.reserved` counts slots in its low kIndexBits bits, and packets above them. So one
// atomic takes both, and requests have their packet numbers in the ring's order.
inline constexpr int kIndexBits = 40;

// The full slot index in a value of `reserved`. `earlier` is any index that is not after it.
MORI_DEVICE uint64_t IndexIn(uint64_t word, uint64_t earlier) {
  return earlier + ((word - earlier) & ((uint64_t{1} << kIndexBits) - 1));
}

// The last ticket of all requests that have a slot. `earlier` is any ticket that has been given, or
// zero at first.
template <class Lane>
MORI_DEVICE uint64_t LastTicket(const WorkQueue& queue, uint64_t earlier) {
  return IndexIn(Lane::Load(&queue.progress->counters.reserved), earlier);
}

// One lane's access to one queue of an endpoint.
template <ProviderType kProvider, class Lane>
class Driver {
 public:
  using Encoding = Format<kProvider>;

  MORI_DEVICE Driver(const QueueView& view, const WorkQueue& queue)
      : view_(view), queue_(queue), progress_(*queue.progress) {}

  MORI_DEVICE QueueStatus failure() const {
    return static_cast<QueueStatus>(Lane::Load(view_.failure));
  }

  // Fails the endpoint. The first cause stays. After an abort, any failure counts as kAborted.
  MORI_DEVICE void Fail(QueueStatus cause) const {
    if (Lane::Load(&view_.control->stop) != 0) cause = QueueStatus::kAborted;
    const uint64_t word = static_cast<uint8_t>(cause);
    if (Lane::Atomic(AtomicOp::kCompareSwap, view_.failure, word, uint64_t{0}) != 0) return;
    Lane::Store(&view_.control->failure, word);
    Lane::Wake(&view_.control->waiters);
  }

  // Repeats `attempt` until it succeeds, the endpoint fails, or nothing completes for the timeout.
  template <class Attempt>
  MORI_DEVICE bool Await(Attempt attempt) const {
    bool done = false;
    const auto over = [&](uint64_t failed) {
      done = done || attempt();
      Lane::Rejoin();  // a lane that has succeeded finishes its attempt before the others go on
      return done || failed != 0;
    };
    uint64_t seen = UINT64_MAX;
    uint64_t waited = 0;
    uint64_t before = 0;
    while (!Lane::SpinUntil(view_.failure, over, &view_.control->waiters)) {
      RunLateDeviceOps<Lane>(view_.control->late_device_ops);
      const uint64_t completed = Lane::Load(&progress_.completed);
      const uint64_t of_host = Lane::Load(&view_.control->running_ticks);
      const uint64_t now = of_host != 0 ? of_host : Lane::Now();
      // One turn of this loop takes milliseconds. In a much longer one, this waiter was itself
      // stopped.
      waited = completed != seen ? 0 : waited + Min(now - before, view_.timeout_ticks / 4 + 1);
      before = now;
      seen = completed;
      if (waited > view_.timeout_ticks || Lane::Load(&view_.control->stop) != 0)
        Fail(QueueStatus::kTimeout);
    }
    return done;
  }

  // Takes `count` slots with their packet numbers, and sets `first` to the first. If there is no
  // room, it makes what room it can for the next try, and returns false.
  MORI_DEVICE bool TryReserve(uint32_t count, uint32_t packets, WorkSlot& first) const {
    if (failure() != QueueStatus::kOk) return false;
    // Orders the filling of these slots after the NIC's reading of what they held.
    const uint64_t reclaimed = Lane::LoadAcquire(&progress_.counters.reclaimed);
    if (!Claim<Lane>(progress_.claimed, count, reclaimed + queue_.depth)) {
      Publish(/*ring=*/true);
      Consume();
      Release();
      return false;
    }
    const uint64_t word =
        Reserve<Lane>(progress_.counters, uint64_t{packets} << kIndexBits | count);
    first.index = IndexIn(word, reclaimed);
    first.packets_before = (word - first.index) >> kIndexBits;
    return true;
  }

  MORI_DEVICE void Fill(WorkSlot slot, const QueueRequest& request) const {
    Encoding::template Encode<Lane>(queue_.rings, slot, request);
  }

  // Says that the slots from `first` to `end` are filled.
  MORI_DEVICE void Mark(uint64_t first, uint64_t end) const {
    if constexpr (Encoding::kHasDoorbell) {
      // Orders the requests, and the bytes that they name, before their publication.
      Lane::StoreRelease(&queue_.marks[first & mask()], end);
    }
    Lane::Wake(Encoding::kHasDoorbell ? &view_.control->waiters : &view_.control->proxy);
  }

  // Waits until all that has been reserved is in the doorbell record, and if `ring`, rung for.
  MORI_DEVICE bool AwaitPublished(bool ring) const {
    if constexpr (Encoding::kHasDoorbell) {
      const uint64_t* const published = ring ? &progress_.rung : &progress_.recorded;
      const uint64_t before = Lane::LoadAcquire(published);  // so that `reserved` is no older
      const uint64_t end = LastTicket<Lane>(queue_, before);
      Await([&] { return Lane::Load(published) >= end || Publish(ring) >= end; });
    }
    return failure() == QueueStatus::kOk;
  }

  // Waits until the requests before `end` have completed. The caller then sees what they have
  // written.
  MORI_DEVICE QueueStatus AwaitCompleted(uint64_t end) const {
    const auto attempt = [&] {
      if (Lane::LoadAcquire(&progress_.completed) >= end) return true;  // pairs with Consume()
      if (Encoding::kHasDoorbell && Lane::Load(&progress_.rung) < end) Publish(/*ring=*/true);
      return Consume() >= end;
    };
    if (end != 0 && Await(attempt)) return QueueStatus::kOk;
    if (end == 0) Fail(QueueStatus::kBadRequest);
    return failure();
  }

  MORI_DEVICE QueueStatus AwaitWord(const uint64_t* word, uint64_t value) const {
    const auto attempt = [&] {
      // `ended` is read first, so that a word that the peer wrote before it left still counts.
      const uint64_t ended = Lane::LoadAcquire(&view_.control->ended);
      if (Lane::LoadAcquire(word) >= value) return true;  // orders the peer's earlier writes
      if (ended != 0) Fail(static_cast<QueueStatus>(ended));
      return false;
    };
    return Await(attempt) ? QueueStatus::kOk : failure();
  }

  MORI_DEVICE bool AwaitReleased() const {
    const uint64_t end = Lane::LoadAcquire(&progress_.completed);  // so that Release() sees it too
    Await([&] { return Lane::Load(&progress_.counters.reclaimed) >= end || Release() >= end; });
    return failure() == QueueStatus::kOk;
  }

  // The length of the completed receive whose ticket is `end`, or -1 if a later receive has taken
  // its entry.
  MORI_DEVICE int64_t LengthOf(uint64_t end) const {
    const uint64_t word = Lane::Load(&queue_.lengths[(end - 1) & mask()]);
    return word >> 32 == (end & UINT32_MAX) ? static_cast<int64_t>(word & UINT32_MAX) : -1;
  }

 private:
  MORI_DEVICE uint64_t mask() const { return queue_.rings.work.size - 1; }

  // Wakes the sleepers if `step`, which gives the new `count`, has changed it.
  template <class Step>
  MORI_DEVICE uint64_t Announce(const uint64_t& count, Step step) const {
    const uint64_t before = Lane::kSleeps ? Lane::Load(&count) : 0;
    const uint64_t after = step();
    if (after != before) Lane::Wake(&view_.control->waiters);
    return after;
  }

  // Tells the NIC of all requests up to the first that is not filled, unless another lane is doing
  // that. One doorbell thus serves many lanes, and none overtakes another.
  MORI_DEVICE uint64_t Publish(bool ring) const {
    uint64_t& published = ring ? progress_.rung : progress_.recorded;
    const auto step = [&](uint64_t before) {
      const uint64_t end = Record();
      if (ring && end != before) RingRegister();
      return end;
    };
    if (!Encoding::kHasDoorbell) return 0;
    return Announce(published,
                    [&] { return Advance<Lane>(published, progress_.publishing, step); });
  }

  MORI_DEVICE uint64_t Record() const {
    const uint64_t before = Lane::Load(&progress_.recorded);
    uint64_t end = before;
    if constexpr (Encoding::kHasDoorbell) {
      // A mark from an earlier pass of the ring is not past its own slot. The load pairs with
      // Mark().
      for (uint64_t next = 0; next = Lane::LoadAcquire(&queue_.marks[end & mask()]), next > end;)
        end = next;
      if (end == before) return end;
      // Once the requests are in the record, the NIC may run them, and others take their slots.
      Lane::Store(&progress_.next_doorbell,
                  Encoding::template DoorbellFor<Lane>(queue_.rings, end));
      Encoding::template Record<Lane>(queue_.rings, end);
      Lane::StoreRelease(&progress_.recorded, end);  // after the record
    }
    return end;
  }

  MORI_DEVICE void RingRegister() const {
    if (queue_.rings.work.doorbell == nullptr) return;
    // Orders the requests and the record before the register, also if that combines writes.
    Lane::FlushWrites();
    Lane::StoreRelease(queue_.rings.work.doorbell, Lane::Load(&progress_.next_doorbell));
    Lane::FlushWrites();  // orders this write of the register before the next lane's
  }

  // Takes the completions that have come, unless another lane is doing that.
  MORI_DEVICE uint64_t Consume() const {
    const auto step = [&](uint64_t completed) {
      for (uint64_t head = Lane::Load(&progress_.head);; ++head) {
        const CompletionEntry entry = Encoding::template Decode<Lane>(queue_.rings, head);
        if (!entry.ready || entry.status != QueueStatus::kOk) {
          if (entry.ready) Fail(entry.status);
          Lane::Store(&progress_.head, head);
          return completed;
        }
        completed += ((entry.end - completed - 1) & mask()) + 1;
        if (queue_.rings.receives)
          Lane::Store(&queue_.lengths[(completed - 1) & mask()], completed << 32 | entry.bytes);
      }
    };
    return Announce(progress_.completed, [&] {
      return Advance<Lane>(progress_.completed, progress_.counters.polling, step);
    });
  }

  // Frees slots only with their completions' entries, so the completion queue cannot overflow.
  MORI_DEVICE uint64_t Release() const {
    const auto step = [&](uint64_t reclaimed) {
      const uint64_t completed = Lane::Load(&progress_.completed);
      if (completed != reclaimed) {
        Encoding::template Acknowledge<Lane>(queue_.rings, Lane::Load(&progress_.head));
        // Orders the acknowledgement before the next lane's, and before the slots' reuse.
        Lane::FlushWrites();
      }
      return completed;
    };
    return Announce(progress_.counters.reclaimed,
                    [&] { return Reclaim<Lane>(progress_.counters, step); });
  }

  const QueueView& view_;
  const WorkQueue& queue_;
  Progress& progress_;
};

}  // namespace mori::queue

// Reserving and reclaiming the slots of a ring that any number of lanes fill. Tickets count slots
// from zero, and never wrap.
#pragma once

#include <cstdint>

#include "mori/base/portable.h"

namespace mori::queue {

// A ring's counters, in the memory of the device that fills it. They start as zeros.
struct RingCounters {
  alignas(128) uint64_t reserved;
  alignas(128) uint64_t reclaimed;  // all earlier tickets are done with
  alignas(128) uint64_t polling;    // not zero while a lane asks the consumer
};

// Gives the first of `slots` tickets. A slot is free once Reclaim() has passed its last ticket.
template <class Lane>
MORI_DEVICE uint64_t Reserve(RingCounters& counters, uint64_t slots) {
  return Lane::FetchAdd(&counters.reserved, slots);
}

// Adds `slots` to `claimed` unless that would pass `limit`. While another lane's claim is failing,
// this one may fail although there is room.
template <class Lane>
MORI_DEVICE bool Claim(uint64_t& claimed, uint64_t slots, uint64_t limit) {
  if (Lane::Load(&claimed) + slots > limit) return false;
  if (Lane::FetchAdd(&claimed, slots) + slots <= limit) return true;
  Lane::FetchAdd(&claimed, -slots);
  return false;
}

// Gives `count`, and acquires what was written before it. If `lock` is free, this lane first sets
// it to step(its old value). No lane waits here for another.
template <class Lane, class Step>
MORI_DEVICE uint64_t Advance(uint64_t& count, uint64_t& lock, Step step) {
  if (Lane::Load(&lock) == 0 && Lane::FetchAdd(&lock, 1) == 0) {
    Lane::StoreRelease(&count, step(Lane::Load(&count)));
    Lane::StoreRelease(&lock, 0);  // hands the holder's state to the next one
  }
  return Lane::LoadAcquire(&count);
}

// Gives `reclaimed`, which one lane at a time advances to poll(its old value). `poll` must acquire
// what the consumer wrote. With one lane polling, the lanes that wait do not all read the
// consumer's memory, which would slow the consumer down.
template <class Lane, class Poll>
MORI_DEVICE uint64_t Reclaim(RingCounters& counters, Poll poll) {
  return Advance<Lane>(counters.reclaimed, counters.polling, poll);
}

}  // namespace mori::queue

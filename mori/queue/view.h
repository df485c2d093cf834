// What a kernel has of an endpoint.
#pragma once

#include <cstdint>

#include "mori/queue/device/format.h"
#include "mori/queue/device/ring.h"

namespace mori {
namespace queue {

// How far a queue's requests have come. Each count is at most the one before it:
//
//   claimed, counters.reserved, recorded, rung, completed, counters.reclaimed
//
// It is in the device's memory, and starts as zeros.
struct Progress {
  RingCounters counters;
  alignas(128) uint64_t claimed;
  alignas(128) uint64_t publishing;  // the lock of `recorded`, `rung` and `next_doorbell`
  uint64_t recorded;
  uint64_t rung;
  uint64_t next_doorbell;           // the doorbell's value for `recorded`
  alignas(128) uint64_t completed;  // counters.polling is the lock of this and of `head`
  uint64_t head;                    // the completion queue's head
};

// The words that an endpoint's kernels share with the host, in host memory.
struct Control {
  uint64_t failure;  // a copy of QueueView::failure's word, for the host
  uint64_t stop;     // the host sets it to abort the endpoint
  // The QueueStatus with which a proxy's connection has ended, or zero. It ends a wait for a
  // signal, which no completion would.
  uint64_t ended;
  const uint64_t* late_device_ops;  // the device's late ring, for RunLateDeviceOps()
  // The RunningClock of a GPU's proxy, or zero. A GPU runs on while its process is stopped.
  uint64_t running_ticks;
  alignas(128) Waker waiters;
  alignas(128) Waker proxy;
};

struct WorkQueue {
  Rings rings;
  uint32_t depth = 0;  // how many requests can be under way
  Progress* progress = nullptr;
  // `marks` and `lengths` each have a word of the device's memory for each entry of the work ring.
  uint64_t* marks = nullptr;    // at the first slot of a filled batch, the index after its last
  uint64_t* lengths = nullptr;  // a receive's word has the low half of its ticket, and its bytes
};

}  // namespace queue

// A kernel takes it by value. Only `provider` is for users.
struct QueueView {
  ProviderType provider{};
  queue::WorkQueue sends;
  queue::WorkQueue receives;
  uint64_t* failure = nullptr;  // a QueueStatus, in the device's memory
  queue::Control* control = nullptr;
  uint64_t timeout_ticks = 0;
};

}  // namespace mori

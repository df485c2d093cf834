// What a kernel needs to drive its rank's NIC itself. It lies in device memory.
#pragma once

#include <cstdint>

#include "mori/queue/view.h"

namespace mori {

// An allocation that the NICs of all ranks reach.
struct DirectArea {
  enum Name : uint8_t { kByKey, kByPointer };

  uint64_t bytes = 0;  // zero if the entry is free, and while the rest is being written
  uint64_t starts[2] = {};
  QueueAddress local;
};

struct DirectPeer {
  QueueView queue;
  QueueAddress probe;    // a word on the peer, whose read follows all earlier writes into memory
  uint64_t settled = 0;  // the ticket of a read of `probe` that has completed
};

struct DirectNetwork {
  static constexpr int kMaxAreas = 256;

  uint64_t area_count = 0;  // no entry of `areas` from this index on has ever been used
  DirectArea areas[kMaxAreas];
  QueueAddress* remotes = nullptr;  // an address for each area, and in it for each rank
  DirectPeer* peers = nullptr;      // an entry for each rank
  QueueAddress scratch;             // where probes land
  uint64_t grace_ticks = 0;         // how long to wait for word that an unreachable peer has closed

  // The host may give a peer its queue while kernels run, and never takes it back. Kernels of
  // layout version 1 know none of this, but have a Shmem, and so a queue to every rank on another
  // node.
  uint64_t connected_count = 0;
  uint32_t* connected = nullptr;  // the ranks that have a queue
  // For each rank, 1 + its index in `connected`, or zero. The host writes it last.
  uint32_t* numbers = nullptr;
};

}  // namespace mori

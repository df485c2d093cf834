// Where a provider's rings are, and what it must supply to read and write them.
//
// Format<P> has only the encoding. Indices count from the start of the endpoint and never wrap.
//
//   kHasDoorbell                   whether requests wait for a doorbell, or go once they are whole
//   Packets(rings, request)        how many packet numbers a request takes, if the format has them
//   Encode<Lane>(rings, slot, request)
//   DoorbellFor<Lane>(rings, end)  the register's value for the requests before `end`
//   Record<Lane>(rings, end)       writes the doorbell record, if there is one
//   Decode<Lane>(rings, head)      the completion queue's entry `head`
//   Acknowledge<Lane>(rings, head) lets the NIC reuse the entries before it
#pragma once

#include <cstdint>

#include "mori/kernels/worker.h"
#include "mori/queue/request.h"

namespace mori::queue {

template <ProviderType kProvider>
struct Format;

struct EntryRing {
  char* entries = nullptr;
  uint32_t size = 0;    // a power of two
  uint32_t stride = 0;  // in bytes
  uint32_t number = 0;  // the NIC's number for the queue pair or the completion queue
  uint32_t* record = nullptr;
  uint64_t* doorbell = nullptr;

  MORI_HOST_DEVICE uint64_t* At(uint64_t index) const {
    return reinterpret_cast<uint64_t*>(entries + (index & (size - 1)) * stride);
  }
  // Whether `index` is in an odd pass of the ring. It changes each time that the index wraps.
  MORI_HOST_DEVICE bool OddPass(uint64_t index) const { return (index & size) != 0; }
};

// What bnxt searches to send a packet again. Its size follows from the send ring's.
struct RetransmissionTable {
  uint64_t* entries = nullptr;
  bool by_message = false;  // the MSN table of newer chips, or else the PSN table
  uint8_t mtu_shift = 0;
  uint32_t first_packet = 0;
};

// A send or a receive queue, with a completion queue of its own.
struct Rings {
  EntryRing work;
  EntryRing completions;
  RetransmissionTable table;
  bool receives = false;
};

// A request's place in the work ring, and whether it asks for a completion.
struct WorkSlot {
  uint64_t index = 0;
  uint32_t packets_before = 0;  // modulo 2^24
  bool signaled = true;
};

struct CompletionEntry {
  bool ready = false;
  QueueStatus status = QueueStatus::kOk;
  uint32_t end = 0;  // the index after its request, modulo the work ring's size
  uint32_t bytes = 0;
};

// The most requests that a queue can have under way, which 16-bit indices tell apart.
inline constexpr int kMaxDepth = 16384;

MORI_HOST_DEVICE uint64_t LowBytes(uint64_t value, int64_t bytes) {
  return bytes >= 8 ? value : value & ((uint64_t{1} << 8 * bytes) - 1);
}

}  // namespace mori::queue

// The ring through which a rank's kernels ask their communicator's proxy to use the network. Each
// slot has a commit word, so no lane waits for an earlier one to publish, and there is no doorbell.
#pragma once

#include <cstdint>

#include "mori/kernels/atomic_op.h"
#include "mori/queue/device/ring.h"

namespace mori::queue {

// The comments give a command's words. An address is a Region's key plus an offset.
//
// A put that has an `atomic` is followed by a signal, which is a swap or an add. The last two words
// are its address and its value.
enum class ProxyOp : uint8_t {
  kPut,        // the source; its size
  kPutInline,  // the bytes
  kStore,      // the value of a word, which arrives whole
  kChange,     // an atomic's operand
  kFetch,      // the operand; what is expected. The answer is the old value.
  kGet,        // the destination; its size
  kGetInline,  // the answer is the bytes
  kQuiet,      // it is done when the ring's earlier commands are complete at their peers
  // A command that has an answer becomes kAnswered and then kReleased, and keeps its slot until it
  // is kReleased.
  kAnswered,
  kReleased,
  // kFlush is done when the ring's earlier commands have left the machine, and so no longer need a
  // process on it.
  kFlush,
};

struct ProxyHeader {
  ProxyOp op;
  uint8_t bytes;  // the size of the word, or of the inline data
  uint16_t peer;
  AtomicOp atomic;
  bool on_host;  // whether a put's source or a get's destination is out of a GPU's reach
  uint16_t lap;  // 1 + how often the ring has wrapped
};

struct alignas(64) ProxyCommand {
  static constexpr int kWords = 6;
  static constexpr int kInlineBytes = 8 * kWords;
  static constexpr int kSignalAddress = kWords - 2;
  static constexpr int kSignalValue = kWords - 1;

  uint64_t commit;  // a ProxyHeader, which is written last
  uint64_t address;
  uint64_t words[kWords];
};

// The ring's slots, in host memory. They start as zeros.
struct ProxySlots {
  static constexpr uint64_t kDepth = 1024;

  static MORI_HOST_DEVICE uint16_t LapOf(uint64_t ticket) {
    return static_cast<uint16_t>(ticket / kDepth + 1);
  }
  MORI_HOST_DEVICE ProxyCommand& operator[](uint64_t ticket) { return commands[ticket % kDepth]; }

  // The proxy writes `done` and `awaited_peer`. For all tickets before `done`, the slots are free,
  // the sources have been read and the destinations written.
  alignas(128) uint64_t done;
  uint64_t awaited_peer;  // the peer that the ticket `done` waits for
  alignas(128) ProxyCommand commands[kDepth];
};

// Hands the command in the slot of `ticket` to the proxy. The slot must have been free. The proxy
// sees all that this lane has written or seen written.
template <class Lane>
MORI_DEVICE void Commit(ProxySlots& slots, uint64_t ticket, ProxyHeader header) {
  header.lap = ProxySlots::LapOf(ticket);
  Lane::StoreRelease(&slots[ticket].commit, BitCast<uint64_t>(header));
}

}  // namespace mori::queue

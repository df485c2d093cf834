// What a kernel needs to reach the ranks on other nodes. It lies in device memory, and never
// changes.
#pragma once

#include <cstdint>

#include "mori/channel/topology.h"
#include "mori/queue/device/proxy_ring.h"

namespace mori {

struct DirectNetwork;

inline constexpr int kMaxRings = 8;

// An address on a rank of another node: a Region's key plus an offset.
struct NetAddress {
  int peer;
  uint64_t address;
};

// Lets a CPU rank do its proxy's work itself, which saves waking a thread. Thread-safe.
class ProxyDriver {
 public:
  virtual ~ProxyDriver() = default;

  // Sends what has been posted, as far as the links take it now.
  virtual void Push() = 0;
  // Sends as Push() does, and also receives. Returns whether anything moved.
  virtual bool Help() = 0;
  // Says that the caller stops helping. The proxy's thread takes over at once with `at_once`, or if
  // there is something left to send, and otherwise within milliseconds.
  virtual void HandBack(bool at_once) = 0;
  // Ensures that what has been posted is sent within milliseconds.
  virtual void Nudge() = 0;
  // Stops the proxy of a communicator that has failed. Once it returns, the proxy touches none of
  // the ranks' memory.
  virtual void Halt() = 0;
};

struct RingProgress {
  queue::RingCounters ring;
  uint64_t quiet;  // all earlier tickets are complete at their peers
};

struct Network {
  // A bit that is set in the address of registered memory. An access to such memory must check that
  // its owner still has it registered.
  static constexpr uint64_t kRegistered = uint64_t{1} << 63;

  Topology topology;
  int32_t rings = 0;  // how many command rings the proxy has: a power of two
  // Whether every atomic goes through the proxy of the word's owner, even on this node. A GPU's
  // atomics are not atomic with its proxy's.
  bool serializes_atomics = false;
  // Whether a NIC writes long puts itself, so that they can overtake a ring's earlier commands.
  bool reorders_puts = false;
  queue::ProxySlots* slots = nullptr;  // the slots of each ring
  RingProgress* counters = nullptr;
  ProxyDriver* driver = nullptr;    // in the host's memory
  DirectNetwork* direct = nullptr;  // null unless kernels drive the NIC too
};

// Whether a lane is a CPU thread, which can call the driver.
template <class Lane>
inline constexpr bool kDrives = !kOnGpu && Lane::kWidth == 1;

}  // namespace mori

// What a kernel needs to reach the ranks on other nodes. It lies in device memory, and never
// changes.
#pragma once

#include <cstdint>

#include "mori/channel/topology.h"
#include "mori/queue/device/proxy_ring.h"

namespace mori {

struct DirectNetwork;

inline constexpr int kMaxRings = 8;

// A place on a rank: a Region's key plus an offset.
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
  // The same, and receives. Returns whether anything moved.
  virtual bool Help() = 0;
  // The caller stops helping. The proxy's thread takes over at once if it is told to, or if there
  // is something left to send, and otherwise within milliseconds.
  virtual void HandBack(bool at_once) = 0;
  // What has been posted is sent within milliseconds.
  virtual void Nudge() = 0;
  // For a communicator that has failed. Once it returns, the proxy touches none of the ranks'
  // memory.
  virtual void Halt() = 0;
};

struct RingProgress {
  queue::RingCounters ring;
  uint64_t quiet;  // all earlier tickets are complete at their peers
};

struct Network {
  // Set in the address of registered memory, where an access must find its owner still holding it.
  static constexpr uint64_t kRegistered = uint64_t{1} << 63;

  Topology topology;
  int32_t rings = 0;  // a power of two
  // A GPU's atomics are not atomic with its proxy's, so all of them go to the word's owner.
  bool serializes_atomics = false;
  // A NIC writes long puts itself, and so they can overtake a channel's earlier commands.
  bool reorders_puts = false;
  queue::ProxySlots* slots = nullptr;  // for each channel
  RingProgress* counters = nullptr;
  ProxyDriver* driver = nullptr;    // in the host's memory
  DirectNetwork* direct = nullptr;  // null unless kernels drive the NIC too
};

// Whether a lane is a CPU thread, which can call the driver.
template <class Lane>
inline constexpr bool kDrives = !kOnGpu && Lane::kWidth == 1;

}  // namespace mori

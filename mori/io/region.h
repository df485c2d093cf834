// Memory that transfers move bytes between: an agent's own, and its peers'.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace mori {

class Device;
namespace io {
class AgentState;
class Attachment;
class Buffer;
}  // namespace io

struct RegionOptions {
  Device* device = nullptr;  // the device that the memory is on; null is the host
  bool writable = true;      // whether peers, and this agent's reads, may write to the region
};

// Memory that an agent has registered or allocated. Thread-safe. Destroying it ends peers' access,
// for which it waits only for a few seconds, and lets its own agent's transfers finish. It waits
// for those transfers if the memory is the user's. Allocated memory stays until its transfers,
// batches and queues have gone.
class LocalRegion {
 public:
  LocalRegion(LocalRegion&&) = default;
  LocalRegion& operator=(LocalRegion other) noexcept;
  ~LocalRegion();

  void* data() const;
  int64_t size() const;

  // The bytes that a peer passes to Agent::Attach(). Whoever has them can use this region, and no
  // other, so they are a secret.
  std::string Descriptor() const;

  // Ends all transfers from and to the region. Once it has succeeded, the memory is not touched
  // again, over any link. It can time out only on a peer of this node that has stopped in the
  // middle of a copy, and can then be tried again.
  absl::Status Deregister() const;

 private:
  friend class Agent;
  friend class AgentQueue;
  LocalRegion(std::shared_ptr<io::AgentState> agent, std::shared_ptr<io::Buffer> buffer);

  std::shared_ptr<io::AgentState> agent_;
  std::shared_ptr<io::Buffer> buffer_;
};

// A peer's region that this agent has attached. Copies share it, and it is unmapped once they, its
// batches and its transfers have gone. It is of no more use once the peer has deregistered it,
// revoked this agent or been lost.
class RemoteRegion {
 public:
  int64_t size() const;
  bool writable() const;
  const std::string& peer() const;

 private:
  friend class Agent;
  friend class AgentQueue;
  RemoteRegion() = default;

  std::shared_ptr<io::AgentState> agent_;
  std::shared_ptr<const io::Attachment> attachment_;
};

}  // namespace mori

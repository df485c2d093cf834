// Memory that ops can name, and the table in which peers' ops find it.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "mori/base/mutex.h"
#include "mori/net/nic.h"
#include "mori/net/op.h"

namespace mori::net {

// A range of this process's memory, with its registrations. Thread-safe.
class Region {
 public:
  // Peers name the first byte `start`. `gpu` is null for the host's memory.
  Region(RemoteAddress start, std::span<char> memory, Device* gpu, RdmaAccess access)
      : start_(start), memory_(memory), gpu_(gpu), access_(access) {}

  RemoteAddress start() const { return start_; }
  char* data() const { return memory_.data(); }
  int64_t size() const { return std::ssize(memory_); }
  Device* gpu() const { return gpu_; }
  RdmaAccess access() const { return access_; }

  // The region's registration with `nic`, which the first call makes. A refusal sticks. The result
  // is valid until LeaveNics().
  absl::StatusOr<const Registration*> RegisteredWith(const std::shared_ptr<Nic>& nic);
  // Registers the region with the nearest of `nics` now, so that no progress thread has to. Gives
  // the first refusal.
  absl::Status RegisterWithNearest(const Nics& nics);
  // Deregisters the region for good, after which no NIC reaches it.
  void LeaveNics();

  // If set, a connection sets the flag after it has stored a signal in the region.
  bool* signalled = nullptr;

 private:
  struct Entry {
    std::weak_ptr<Nic> nic;
    absl::StatusOr<std::unique_ptr<Registration>> registration;
  };

  const RemoteAddress start_;
  const std::span<char> memory_;
  Device* const gpu_;
  const RdmaAccess access_;

  Mutex mutex_;
  std::vector<Entry> entries_ ABSL_GUARDED_BY(mutex_);
  bool has_left_ ABSL_GUARDED_BY(mutex_) = false;
};

// Where some bytes are in this process, or why an op cannot have them.
struct Place {
  Verdict verdict = Verdict::kDone;
  Region* region = nullptr;
  char* data = nullptr;
};

// The regions that the peers of some connections can reach. It belongs to those connections' loop.
// Regions with one key must not overlap in their addresses.
class RegionTable {
 public:
  enum class Use : uint8_t { kPeerReads, kPeerWrites, kOwnRead, kOwnWrite };

  void Add(std::shared_ptr<Region> region) { regions_[region->start()] = std::move(region); }
  // The caller then withdraws the region from each connection that serves the table.
  void Remove(const Region& region) { regions_.erase(region.start()); }

  // Checks the key, the bounds and the rights, as a NIC would.
  Place Find(RemoteAddress at, uint64_t bytes, Use use) const;
  const std::map<RemoteAddress, std::shared_ptr<Region>>& regions() const { return regions_; }

 private:
  std::map<RemoteAddress, std::shared_ptr<Region>> regions_;
};

// Whether `bytes` from `offset` on lie within `size`.
inline bool Fits(uint64_t offset, uint64_t bytes, uint64_t size) {
  return bytes <= size && offset <= size - bytes;
}

}  // namespace mori::net

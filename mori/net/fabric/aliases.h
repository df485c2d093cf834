// Shuts out one peer where memory is bound to the endpoint that all peers share, as on Slingshot.
//
// A passive end that must fence has a random *salt*, and its peer XORs that into every key. Each
// region is registered once more under each such key, and those registrations go with their end.
#pragma once

#include "mori/base/mutex.h"
#include "mori/net/fabric/domain.h"

namespace mori::net::fabric {

// Thread-safe.
class Aliases {
 public:
  explicit Aliases(const SharedDomain& domain) : domain_(domain) {}

  // After an error too, the caller removes `memory` before it is destroyed.
  absl::Status Add(const Pinned& memory, Device* gpu, RdmaAccess access);
  void Remove(const Pinned& memory);

  // A salt is never zero.
  absl::StatusOr<uint64_t> AddSalt();
  void RemoveSalt(uint64_t salt);

 private:
  struct Original {
    Device* gpu;
    RdmaAccess access;
    std::map<uint64_t, Pinned> by_salt = {};
  };

  absl::Status Register(const Pinned& memory, Original& original, uint64_t salt) const;
  void Forget(uint64_t salt) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const SharedDomain& domain_;
  const Origin origin_;

  Mutex mutex_;
  std::map<const Pinned*, Original> originals_ ABSL_GUARDED_BY(mutex_);
  std::vector<uint64_t> salts_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace mori::net::fabric

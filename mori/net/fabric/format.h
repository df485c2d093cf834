// What peers tell each other about libfabric's endpoints and registrations.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "mori/net/nic.h"

namespace mori::net::fabric {

struct Key final : RemoteKey {
  // Takes the key of a region of `bytes`.
  static absl::StatusOr<Key> Parse(absl::string_view text, int64_t bytes);
  std::string Serialize() const;

  uint64_t key = 0;
  uint64_t start = 0;  // what the provider calls the region's first byte
  int64_t bytes = 0;
};

struct Handle {
  // Takes the handle of an endpoint that is like the `own` one. libfabric reads a name without
  // being told its length.
  static absl::StatusOr<Handle> Parse(absl::string_view text, const Handle& own);
  std::string Serialize() const;

  std::string network;     // as in Port
  std::string name;        // the endpoint's address
  uint64_t salt = 0;       // of a passive end; see aliases.h
  bool is_shared = false;  // whether the endpoint outlives this passive end
};

}  // namespace mori::net::fabric

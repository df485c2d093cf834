// What a peer needs to connect to an endpoint.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "mori/verbs/port.h"

namespace mori {

// For a peer that does not use mori, fill in a handle from what that peer tells you.
struct RdmaEndpointHandle {
  std::string name;     // the name that error messages use
  uint32_t number = 0;  // the queue pair's number
  uint32_t first_packet = 0;
  uint16_t lid = 0;
  bool needs_gids = false;
  std::vector<RdmaGid> gids;
  int mtu = 1024;
  int reads_at_once = 1;  // how many the endpoint serves, atomics included
  int64_t max_message_bytes = int64_t{1} << 30;

  std::string Serialize() const;
  static absl::StatusOr<RdmaEndpointHandle> Parse(absl::string_view bytes);

  // Refuses a field that is out of range.
  absl::Status Check() const;
  bool operator==(const RdmaEndpointHandle&) const = default;
};

}  // namespace mori

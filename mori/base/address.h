// A host and a port, as people write them.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace mori {

struct Address {
  std::string host;
  uint16_t port = 0;  // zero if none was given

  // Parses `name`, `name:80`, `10.0.0.1:80`, `::1`, `[::1]:80` or `tcp://name:80`.
  static absl::StatusOr<Address> Parse(absl::string_view text);
  std::string ToString() const;
};

}  // namespace mori

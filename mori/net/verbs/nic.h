// NICs that rdma-core drives, with a reliable connection for each rail.
#pragma once

#include "mori/net/nic.h"

namespace mori::net {

// OpenNics(), for verbs.
absl::StatusOr<Nics> OpenVerbsNics(const Settings& settings, const Nics& known);

}  // namespace mori::net

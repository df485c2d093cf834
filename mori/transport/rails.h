// Which of two machines' ports to join.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "mori/verbs/handle.h"

namespace mori::transport {

// Returns pairs of indices into `own` and `peer`, in which a port that is down has no handle. The
// pairs that are nearest by address come first, and among equals those whose indices are closest. A
// port is in a second pair only if its machine has fewer ports, and that pair's addresses are as
// near as those of its first pair.
std::vector<std::pair<int, int>> PairPorts(std::span<const std::optional<RdmaEndpointHandle>> own,
                                           std::span<const std::optional<RdmaEndpointHandle>> peer);

}  // namespace mori::transport

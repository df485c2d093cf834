// Which of two machines' NICs are each other's counterparts.
#pragma once

#include <span>
#include <vector>

#include "mori/net/nic.h"

namespace mori::net {

// Returns pairs of indices into `own` and the peer's `addresses`. The pairs that are nearest by
// address come first, and among equals those whose indices are closest. A NIC is in a second pair
// only if its machine has fewer NICs, and that pair's addresses are as near as those of its first
// pair.
std::vector<std::pair<int, int>> PairNics(const Nics& own, std::span<const std::string> addresses);

}  // namespace mori::net

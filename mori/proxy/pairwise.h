// A set-up step in which pairs of ranks swap bytes that no third rank needs. Unlike with an
// all-gather, a rank gets only what is meant for it.
#pragma once

#include <map>
#include <string>

#include "mori/bootstrap/group.h"

namespace mori::proxy {

using BytesByPeer = std::map<int, std::string>;

// Collective, in a group of several nodes. Gives each peer in `outgoing` its bytes, and returns
// what those peers have for this rank, which each of them must name. If any rank's `outgoing` is an
// error, or a pair cannot connect, all get an error, and the group stays usable.
absl::StatusOr<BytesByPeer> SwapWithPeers(Group& group, absl::string_view operation,
                                          const absl::StatusOr<BytesByPeer>& outgoing);

}  // namespace mori::proxy

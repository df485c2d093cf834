// Which addresses two ports use to reach each other.
#pragma once

#include <optional>

#include "mori/verbs/handle.h"

namespace mori::verbs {

// Sorts the best first: RoCE v2 before v1, and within each IPv4, then IPv6, then link-local
// addresses, which no router passes.
void SortGids(std::vector<RdmaGid>& gids);

const char* NameOf(RdmaProtocol protocol);
bool IsIpv4(const RdmaGid& gid);
bool IsRoutable(const RdmaGid& gid);
// The length of the two GIDs' common prefix.
int CommonBits(const RdmaGid& one, const RdmaGid& other);

struct GidPair {
  RdmaGid own;
  RdmaGid peer;
};

// Chooses a GID of each side. Both sides get the same pair, so that each accepts what the other
// sends. The result is empty where LIDs are enough.
absl::StatusOr<std::optional<GidPair>> ChooseGids(const RdmaEndpointHandle& own,
                                                  const RdmaEndpointHandle& peer);

}  // namespace mori::verbs

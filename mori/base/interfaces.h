// Finds this machine's IP addresses, and chooses which to listen on and to give to peers.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "mori/base/address.h"
#include "mori/base/fd.h"

namespace mori {

// The numeric hosts that a name stands for.
absl::StatusOr<std::vector<std::string>> Resolve(const std::string& host);
absl::StatusOr<Address> BoundAddress(const Fd& socket);

// Whether the numeric `host` stands for all interfaces.
bool IsWildcard(const std::string& host);
// Whether the numeric `host` is a loopback address.
bool IsLoopback(const std::string& host);
// Whether the numeric `host` is a loopback, a wildcard or an address of this machine.
bool IsOwn(const std::string& host);

// Whether `host` is a machine's name that stands for a loopback address on that machine alone, as
// Debian's 127.0.1.1 does. `localhost` and numbers mean the loopback everywhere, so they give
// false.
bool IsLoopbackOnlyHere(const std::string& host);

// Where to listen so that other machines reach `wanted`. That is all interfaces if
// IsLoopbackOnlyHere(wanted.host), or if the host is the machine's own name and does not resolve
// here.
Address ListeningAddress(Address wanted);

// The host to give to the peers of a socket that is bound to `wildcard`. It is an address of the
// first interface whose name starts with an entry of `wanted`, a list with commas. If `wanted` is
// empty, it is an address of the interface with the default route, or else of any that is up, among
// those that NCCL_SOCKET_IFNAME allows.
absl::StatusOr<std::string> HostForPeers(const std::string& wildcard, const std::string& wanted);
// Like HostForPeers(), for a socket that may be IPv4 or IPv6. It prefers IPv4, and gives a loopback
// address only if there is no other.
absl::StatusOr<std::string> HostForMachines(const std::string& wanted);

}  // namespace mori

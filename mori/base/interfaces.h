// This machine's IP addresses.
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

// These take a numeric host.
bool IsWildcard(const std::string& host);
bool IsLoopback(const std::string& host);
bool IsOwn(const std::string& host);

// Whether `host` is a machine's name that stands for a loopback address on that machine alone, as
// Debian's 127.0.1.1 does. `localhost` and numbers mean the loopback everywhere, and are not.
bool IsLoopbackOnlyHere(const std::string& host);

// Where to listen so that other machines reach `wanted`. That is all interfaces for such a name,
// and for the machine's own name if it does not resolve here.
Address ListeningAddress(Address wanted);

// What to tell peers of a socket that is bound to `wildcard`: an address of the first interface
// whose name starts with one in `wanted`, a list with commas. Without that, of the one with the
// default route, or else of any that is up.
absl::StatusOr<std::string> HostForPeers(const std::string& wildcard, const std::string& wanted);
// The same for a socket of either kind, with IPv4 first. It is the loopback's if there is no other.
absl::StatusOr<std::string> HostForMachines(const std::string& wanted);

}  // namespace mori

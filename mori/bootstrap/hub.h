// The meeting point of the socket bootstrap: a thread that serves allgathers to one set of ranks.
//
// After proving the token, a rank sends requests, and each gets a reply. The first ranks keep their
// connections. Over TCP the others are visitors, so that the hub needs few descriptors: a visitor
// is answered at once and disconnected, and repeats its request until the round is complete.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "mori/base/address.h"
#include "mori/base/fd.h"

namespace mori {

inline constexpr int kFirstVisitor = 128;
// Visitors come about this far apart at the least, so that they do not fill the hub's backlog.
inline constexpr absl::Duration kVisitorSpacing = absl::Microseconds(250);

struct HubRequest {
  static absl::StatusOr<HubRequest> Read(absl::string_view message);
  std::string Write() const;

  int rank;
  int size;
  int64_t round;
  absl::Duration timeout;
  std::string process;  // ProcessId()
  std::string caller;   // tells a rank that comes again from another that claims its number
  std::string bytes;
};

struct HubReply {
  // Gives the error, if the reply is one.
  static absl::StatusOr<HubReply> Read(absl::string_view message, int size);
  std::string Write() const;

  std::vector<std::string> all = {};  // every rank's bytes, or none if a visitor must come again
  // For a visitor: where to come from now on, and when to repeat the request. The host is empty if
  // it stays the same.
  Address door = {};
  absl::Duration wait = {};
};

// Starts a hub on a detached thread. The hub closes `listener` when all ranks have joined, and ends
// when they have all gone.
absl::Status StartHub(Fd listener, const std::string& token);

}  // namespace mori

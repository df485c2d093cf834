// The meeting point of the socket bootstrap: a thread that serves allgathers to one set of ranks.
//
// After its token, a rank sends requests: rank, size, timeout in nanoseconds, ProcessId(), bytes.
// Each gets a reply: a RankError, and if that is no error, the bytes of every rank.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "mori/base/fd.h"

namespace mori {

// Starts a hub on a detached thread. The hub stops listening when all ranks have joined, and ends
// when they have all gone.
absl::Status StartHub(Fd listener, std::string token);

}  // namespace mori

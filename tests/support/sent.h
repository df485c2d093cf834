// Counts what a rank sends to other nodes while it does something.
#pragma once

#include "absl/functional/function_ref.h"
#include "mori/proxy/sent.h"
#include "tests/support/rank.h"

namespace mori::testing {

// What `calls` enqueue on the rank's streams is waited for, and must succeed. On one node all
// counts are zero.
proxy::Sent SentBy(Rank& rank, absl::FunctionRef<void()> calls);

}  // namespace mori::testing

// One rank's way through a schedule: it works until the fault shows, judges the error, regroups
// with the others that are left, and works on.
#pragma once

#include "absl/status/status.h"
#include "tests/faults/schedule.h"

namespace mori::testing {

// Runs this rank's part, in a process that LocalJob has started. An error says which promise was
// broken.
absl::Status GoThrough(const Schedule& schedule, bool verbose);

}  // namespace mori::testing

// The bootstrap by which a group's ranks part into smaller groups. It runs on the group's own
// collectives, so it needs no meeting point, and a rank that dies meanwhile is noticed as usual.
#pragma once

#include "absl/functional/function_ref.h"
#include "mori/bootstrap/bootstrap.h"
#include "mori/bootstrap/group.h"

namespace mori {

// Collective. Ranks of one `color` call `set_up` with a bootstrap among them, ordered by `key` and
// then by their ranks. Ranks with a negative color do not call it. If any call fails, all ranks
// fail.
absl::Status SplitGroup(Group& group, int color, int key,
                        absl::FunctionRef<absl::Status(Bootstrap&)> set_up);

}  // namespace mori

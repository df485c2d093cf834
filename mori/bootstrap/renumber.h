// Puts an error from the set-up of a new group into the numbers of the group that it comes from,
// which are the only ones that the caller knows.
#pragma once

#include <span>

#include "mori/base/status.h"

namespace mori {

// Rank i becomes `old_ranks[i]`, also where the message says "rank 1" or "ranks 1, 2 and 3".
RankError Renumber(const RankError& error, std::span<const int> old_ranks);

}  // namespace mori

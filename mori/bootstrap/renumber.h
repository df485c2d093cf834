// Renumbers the ranks in an error from the set-up of a new group. The caller knows only the ranks'
// numbers in the old group, from which the new one is made.
#pragma once

#include <span>

#include "mori/base/status.h"

namespace mori {

// Rank i becomes `old_ranks[i]`, also where the message says "rank 1" or "ranks 1, 2 and 3".
RankError Renumber(const RankError& error, std::span<const int> old_ranks);

}  // namespace mori

// The errors that kernels' faults become.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "mori/base/status.h"
#include "mori/channel/context.h"

namespace mori {

// The error for a fault of `rank`'s kernel, with the values that FaultKind lists.
RankError DescribeFault(FaultKind kind, int rank, CallName call = {}, int64_t first = 0,
                        int64_t second = 0, int64_t third = 0);

// What a kernel was doing, and how far the ranks that it waited for had got. The text starts with
// "was".
std::string DescribeWait(CallName call, std::span<const Missing> ranks);

}  // namespace mori

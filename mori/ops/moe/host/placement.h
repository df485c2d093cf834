// Turns the ranks' lists of experts into the table that expert_map.h reads.
#pragma once

#include <cstdint>
#include <vector>

#include "mori/ops/moe/host/plan_state.h"

namespace mori::moe {

int64_t PlacementBytes(const MoeOptions& options, int ranks);

absl::StatusOr<std::vector<uint32_t>> EncodePlacement(
    const PlanState& plan, const std::vector<std::vector<int>>& experts_of_ranks);

}  // namespace mori::moe

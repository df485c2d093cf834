// Refuses the bad arguments of a call that the host can see, before anything is sent.
#pragma once

#include "absl/status/status.h"
#include "mori/ops/moe/layout.h"
#include "mori/ops/moe/moe.h"

namespace mori::moe {

int64_t RouteBytes(int64_t tokens, int top_k, int ranks);

absl::Status CheckDispatch(const MoeOptions& options, const Slot& slot, const DispatchInput& input,
                           Route route, const Received* out);

absl::Status CheckCombine(const MoeOptions& options, const Slot& slot, Rows expert_output,
                          Route route, MutableRows out);

}  // namespace mori::moe

// Refuses the bad arguments of a call that the host can see, before anything is sent.
#pragma once

#include "absl/status/status.h"
#include "mori/ops/moe/plan_state.h"

namespace mori::moe {

struct ArrivingRow {
  DType dtype;
  int64_t scale_bytes;
};
// For an input whose rows have been checked.
ArrivingRow ArrivingRowOf(const DispatchInput& input);

struct CombineRequest {
  Rows expert_output;
  Route route;
  MutableRows out;
  CombineOptions options;
};

absl::Status CheckPlacement(const PlanState& plan, Placement placement);
absl::Status CheckDispatch(const PlanState& plan, const Slot& slot, const DispatchInput& input,
                           Route route);
// `out` may be null.
absl::Status CheckKept(const PlanState& plan, const DispatchArgs& args, const Received* out);
absl::Status CheckCombine(const PlanState& plan, const SlotState& state,
                          const CombineRequest& request);

}  // namespace mori::moe

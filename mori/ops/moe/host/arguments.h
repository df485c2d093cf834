// Refuses the bad arguments of a call that the host can see, before anything is sent.
#pragma once

#include "absl/status/status.h"
#include "mori/ops/moe/host/plan_state.h"

namespace mori::moe {

struct ArrivingRow {
  DType dtype;
  int64_t scale_bytes;
  DType scale_dtype = DType::kFloat32;
};
// The dtype and scales of a row as it arrives, for an input whose rows have been checked.
ArrivingRow ArrivingRowOf(const DispatchInput& input);

// Whether the rows start in the arrays that the slot's dispatches fill.
bool IsInViews(const Slot& slot, const Rows& rows);

struct CombineRequest {
  Rows expert_output;
  Route route;
  MutableRows out;
  CombineOptions options;
};

absl::Status CheckPlacement(const PlanState& plan, Placement placement);
absl::Status CheckDispatch(const PlanState& plan, const Slot& slot, const DispatchInput& input,
                           Route route);
// Checks the arrays into which a dispatch is to copy its rows. `out` may be null.
absl::Status CheckCopyOut(const PlanState& plan, const DispatchArgs& args, const Received* out);
absl::Status CheckCombine(const PlanState& plan, const SlotState& state,
                          const CombineRequest& request);

}  // namespace mori::moe

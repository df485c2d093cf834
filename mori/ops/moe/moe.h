// Mixture-of-experts dispatch and combine. docs/moe.md is the guide.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "mori/comm/communicator.h"
#include "mori/ops/moe/moe_types.h"

namespace mori {
namespace moe {
struct PlanState;
}

// The buffers of one MoE exchange. Any number of layers can share it.
//
// Dispatch and combine are collective: all ranks make the same calls on a slot, in the same order.
// Each slot needs one thread at a time, and its calls must be ordered on the device, as they are on
// one stream. They allocate nothing, do not synchronize, and can be captured in a graph.
//
// A bad argument is refused before anything is sent, and the call can be made again. Any other
// error is the communicator's. On a GPU it may show only later, in Communicator::Check().
class MoePlan {
 public:
  // Collective.
  static absl::StatusOr<MoePlan> Create(Communicator& communicator, const MoeOptions& options);

  // The device memory that each slot takes on each rank, before rounding up to a page. Each node
  // has `ranks_per_node` ranks, and the last has the rest. Zero means one node.
  static absl::StatusOr<int64_t> SlotBytes(const MoeOptions& options, int ranks,
                                           int ranks_per_node = 0);

  MoePlan(MoePlan&&) = default;
  MoePlan& operator=(MoePlan other) noexcept {
    state_.swap(other.state_);
    return *this;
  }
  // Waits for nothing, and calls that are queued still run. Replays of graphs that use the plan
  // must have ended, since the plan cannot see them.
  ~MoePlan();

  // The plan's options, with the defaults filled in, and `blocks` lowered to what fits on the
  // device.
  const MoeOptions& options() const;

  // The most rows that a rank can receive.
  int64_t capacity() const;

  // The experts that `rank` serves without a placement: a contiguous run. If the experts do not
  // divide evenly, the first ranks have one more.
  ExpertRange ExpertsOf(int rank) const;

  // The size of a route for `tokens` tokens.
  int64_t RouteBytes(int64_t tokens) const;
  // The size of a placement for this plan.
  int64_t PlacementBytes() const;

  // Fills `placement`, in stream order, from each rank's list of its local experts. An expert that
  // is listed more than once has replicas, and -1 leaves a local expert empty. It waits for the
  // stream, and cannot be captured; graphs that use the memory then follow the new placement.
  absl::Status WritePlacement(const std::vector<std::vector<int>>& experts_of_ranks,
                              Placement placement, StreamHandle stream = nullptr) const;

  // Sends each token to its experts' ranks.
  //
  // Returns views of the slot, which are valid until this rank's stream reaches the slot's next
  // Dispatch() or DispatchReceive(), and can be written to. With `out`, it also copies the rows to
  // those of its arrays that are not null, and returns `*out`.
  absl::StatusOr<Received> Dispatch(const DispatchInput& input, Route route,
                                    const MoeCall& call = {}, const Received* out = nullptr);

  // The views that a slot's dispatches return, which are always the same. Empty if there is no such
  // slot.
  Received Views(int slot = 0) const;

  // Room for capacity() rows of expert output, which combine reads with no copy. Null if there is
  // no such slot. The stream may write there at any time between this slot's calls, except from a
  // CombineSend() until the slot has received its next dispatch, when peers may be reading it.
  void* CombineBuffer(int slot = 0) const;

  // Sums, for each token of `route`, the rows that the ranks made for it, into `out`.
  //
  // Row i of `expert_output` answers received row i. It starts at CombineBuffer(), or is any other
  // device memory, which costs a copy and overwrites that buffer. It needs only the received rows.
  // If it lies in the slot's views, the slot's last dispatch or replay must be of `route`.
  absl::Status Combine(Rows expert_output, Route route, MutableRows out, const MoeCall& call = {},
                       const CombineOptions& options = {});

  // Dispatch() and Combine() in two halves each, for a plan made with `split`. A send waits for no
  // rank to reach it, and a receive waits only for the ranks' sends. The receive must be the slot's
  // next call.
  //
  // What a send reads is free again when it has run, except for the route and a combine's weights.
  // What the call writes is ready when the receive has run.
  absl::Status DispatchSend(const DispatchInput& input, Route route, const MoeCall& call = {});
  absl::StatusOr<Received> DispatchReceive(const MoeCall& call = {}, const Received* out = nullptr);
  absl::Status CombineSend(Rows expert_output, Route route, MutableRows out,
                           const MoeCall& call = {}, const CombineOptions& options = {});
  absl::Status CombineReceive(const MoeCall& call = {});

 private:
  explicit MoePlan(std::shared_ptr<moe::PlanState> state) : state_(std::move(state)) {}

  std::shared_ptr<moe::PlanState> state_;
};

}  // namespace mori

// A plan's set-up. Its calls are in dispatch_calls.cc and combine_calls.cc.
#include "mori/ops/moe/moe.h"

#include <algorithm>

#include "mori/device/retire.h"
#include "mori/ops/moe/host/arguments.h"
#include "mori/ops/moe/host/placement.h"
#include "mori/ops/moe/host/plan_state.h"

namespace mori {

absl::StatusOr<MoePlan> MoePlan::Create(Communicator& communicator, const MoeOptions& options) {
  MORI_ASSIGN_OR_RETURN(auto state, moe::PlanState::Create(communicator, options));
  return MoePlan(std::move(state));
}

absl::StatusOr<int64_t> MoePlan::SlotBytes(const MoeOptions& options, int ranks,
                                           int ranks_per_node) {
  MORI_ASSIGN_OR_RETURN(const MoeOptions complete, moe::CompleteOptions(options, ranks));
  MORI_RETURN_IF_ERROR(CheckRange("ranks_per_node", ranks_per_node, 0, kMaxRanks));
  return moe::LayOutSlot(complete, ranks, moe::NodeShape::Filled(ranks, ranks_per_node)).bytes;
}

MoePlan::~MoePlan() {
  if (state_ == nullptr || state_->communicator->AbandonIfForked(state_)) return;
  Retire([state = std::move(state_)] {
    return std::ranges::all_of(state->slots, &Launcher::Idle, &moe::SlotState::launcher);
  });
}

const MoeOptions& MoePlan::options() const { return state_->options; }

int64_t MoePlan::capacity() const { return options().max_received; }

ExpertRange MoePlan::ExpertsOf(int rank) const {
  if (rank < 0 || rank >= state_->ranks()) return {};
  return {state_->expert_map.runs.FirstExpert(rank), state_->expert_map.runs.FirstExpert(rank + 1)};
}

int64_t MoePlan::RouteBytes(int64_t tokens) const {
  return moe::RouteView::Bytes(state_->slots[0].slot,
                               std::clamp<int64_t>(tokens, 0, options().max_tokens));
}

int64_t MoePlan::PlacementBytes() const { return moe::PlacementBytes(options(), state_->ranks()); }

absl::Status MoePlan::WritePlacement(const std::vector<std::vector<int>>& experts_of_ranks,
                                     Placement placement, StreamHandle stream) const {
  MORI_RETURN_IF_ERROR(moe::CheckPlacement(*state_, placement));
  MORI_ASSIGN_OR_RETURN(const std::vector<uint32_t> words,
                        moe::EncodePlacement(*state_, experts_of_ranks));
  Device& device = state_->communicator->device();
  // This fails in a capture, before that has recorded where `words` is.
  MORI_RETURN_IF_ERROR(device.Synchronize(stream));
  MORI_RETURN_IF_ERROR(device.Copy(placement.data, words.data(), PlacementBytes(), stream));
  return device.Synchronize(stream);
}

void* MoePlan::CombineBuffer(int slot) const {
  if (slot < 0 || slot >= options().slots) return nullptr;
  return state_->slots[slot].slot.Local(state_->layout.areas.expert_output);
}

}  // namespace mori

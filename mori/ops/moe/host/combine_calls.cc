// The host's side of a combine: from its arguments to its launches.
#include "mori/ops/moe/combine/combine_stage.h"
#include "mori/ops/moe/host/arguments.h"
#include "mori/ops/moe/host/plan_state.h"
#include "mori/ops/moe/moe.h"

namespace mori {
namespace moe {
namespace {

// The combine kernel's arguments for a whole call.
CombineArgs ArgsOf(const PlanState& plan, const Slot& slot, const CombineRequest& request) {
  const MutableRows& out = request.out;
  const CombineOptions& options = request.options;
  const bool gradients = options.weight_gradients.has_value();
  const RouteView route = RouteView::At(request.route.data, slot, out.count);
  const float* weights = options.weights != nullptr ? options.weights : route.weights;
  return {.slot = slot,
          .part = CallPart::kWhole,
          .output = {route, static_cast<const char*>(request.expert_output.data),
                     Min<int64_t>(request.expert_output.count, slot.capacity),
                     static_cast<int32_t>(out.count)},
          .split = SplitRows({out.count, out.hidden * SizeOf(out.dtype), plan.options.blocks,
                              plan.workers(), gradients ? 1 : 0}),
          .weights = options.unweighted ? nullptr : weights,
          .out = static_cast<char*>(out.data),
          .weight_gradients = gradients ? options.weight_gradients->out : nullptr,
          .dtype = out.dtype,
          .signature = Signature(2, out.hidden, static_cast<int>(out.dtype), gradients)};
}

// The workers of a send that only waits for acks and opens. An eighth of a block polls 256 acks,
// two in each lane.
int WorkersForAcks(const PlanState& plan) {
  const int acks = plan.ranks() * plan.layout.split_combines.block_words();
  return DivideUp(plan.workers() * Min(DivideUp(Max(acks, 1), 256), 8), 8);
}

StagedRows StagedRowsOf(const PlanState& plan, const CombineArgs& args,
                        const CombineRequest& request, bool whole) {
  const Slot& slot = args.slot;
  const Group& group = plan.communicator->group();
  const bool alone = group.nodes().RanksOf(group.nodes().NodeOf(group.rank())).size() == 1;
  const bool in_place =
      args.output.rows == slot.Local(slot.areas.expert_output) || (alone && whole);
  return {.lends_own = !whole,
          .views = IsInViews(slot, request.expert_output),
          .row_bytes = in_place ? 0 : args.split.row_bytes,
          .weight_gradients = request.options.weight_gradients.value_or(WeightGradients{}).rows};
}

// On one node, puts what the peers will read where they can reach it.
absl::Status Stage(PlanState& plan, const CombineArgs& args, const StagedRows& staged, bool sends,
                   const MoeCall& call) {
  if (!sends && !staged.copies()) return absl::OkStatus();
  CombineStageArgs stage{args.slot, sends, args.output, staged, args.signature};
  stage.slot.handshake = plan.layout.split_combines;
  stage.slot.Rename(Operation::kCombineSend);
  const int most_blocks = sends ? stage.slot.handshake.max_blocks() : kMaxBlocks;
  const Grid grid{staged.copies() ? Min(plan.options.blocks, most_blocks) : 1, ScratchBytes(stage),
                  plan.Copies(args.output.tokens) * staged.row_bytes,
                  staged.copies() ? 0 : WorkersForAcks(plan)};
  return plan.slots[call.slot].launcher->Launch(plan.kernels.stage, grid, &stage, call.stream);
}

// On one node, launches the kernel that sums: a whole call or a receive.
absl::Status Sum(PlanState& plan, const CombineArgs& args, const MoeCall& call) {
  const Grid grid{BlocksOf(args.split), ScratchBytes(args),
                  args.split.tokens * args.split.row_bytes, args.split.workers};
  const bool fast = TakesFastPath(args) && !plan.communicator->needs_internode_kernels();
  plan.Chose(Operation::kCombine, fast);
  const Kernel whole = fast ? plan.kernels.fast_combine : plan.kernels.combine;
  return plan.slots[call.slot].launcher->Launch(
      args.part == CallPart::kWhole ? whole : plan.kernels.combine_receive, grid, &args,
      call.stream);
}

// Launches `part` of a call across nodes, given the arguments that it would have on one node.
absl::Status LaunchAcrossNodes(PlanState& plan, const CombineArgs& whole, const StagedRows& staged,
                               CallPart part, const MoeCall& call) {
  const InternodePlan sizes = plan.across_nodes();
  InternodeCombineArgs args = AcrossNodes(sizes, whole, staged);
  args.internode.part = part;
  if (part == CallPart::kSend) args.slot.Rename(Operation::kCombineSend);
  Grid grid = GridOf(sizes, args);
  grid.written_bytes = Max(plan.Copies(whole.split.tokens) * staged.row_bytes,
                           whole.split.tokens * whole.split.row_bytes);
  plan.Chose(Operation::kCombine, /*fast=*/false);
  return plan.slots[call.slot].launcher->Launch(plan.kernels.internode_combine, grid, &args,
                                                call.stream);
}

// Checks and launches a whole call or a send.
absl::Status StartCombine(PlanState& plan, const CombineRequest& request, const MoeCall& call,
                          CallPart part) {
  MORI_ASSIGN_OR_RETURN(SlotState * state, plan.Start(call, part));
  MORI_RETURN_IF_ERROR(CheckCombine(plan, *state, request));
  const bool whole = part == CallPart::kWhole;
  if (!whole) ++state->slot.pair;
  CombineArgs args = ArgsOf(plan, state->slot, request);
  args.slot.context.call =
      CallName(Operation::kCombine, request.out.count, request.out.dtype, call.slot);
  const StagedRows staged = StagedRowsOf(plan, args, request, whole);
  if (plan.internode()) {
    MORI_RETURN_IF_ERROR(LaunchAcrossNodes(plan, args, staged, part, call));
  } else {
    MORI_RETURN_IF_ERROR(Stage(plan, args, staged, /*sends=*/!whole, call));
    if (whole) MORI_RETURN_IF_ERROR(Sum(plan, args, call));
  }
  if (whole) {
    state->buffer_lent = false;
  } else {
    args.slot.handshake = plan.layout.split_combines;
    args.slot.Rename(Operation::kCombineReceive);
    args.part = CallPart::kReceive;
    args.output.rows = args.slot.Local(args.slot.areas.expert_output);
    state->pending = args;
  }
  return plan.communicator->Check();
}

}  // namespace
}  // namespace moe

absl::Status MoePlan::Combine(Rows expert_output, Route route, MutableRows out, const MoeCall& call,
                              const CombineOptions& options) {
  return moe::StartCombine(*state_, {expert_output, route, out, options}, call, CallPart::kWhole);
}

absl::Status MoePlan::CombineSend(Rows expert_output, Route route, MutableRows out,
                                  const MoeCall& call, const CombineOptions& options) {
  return moe::StartCombine(*state_, {expert_output, route, out, options}, call, CallPart::kSend);
}

absl::Status MoePlan::CombineReceive(const MoeCall& call) {
  moe::PlanState& plan = *state_;
  MORI_ASSIGN_OR_RETURN(moe::SlotState * state, plan.Resume<moe::CombineArgs>(call));
  const moe::CombineArgs args = std::get<moe::CombineArgs>(state->pending);
  MORI_RETURN_IF_ERROR(plan.internode()
                           ? moe::LaunchAcrossNodes(plan, args, {}, CallPart::kReceive, call)
                           : moe::Sum(plan, args, call));
  state->pending = {};
  state->buffer_lent = true;
  return plan.communicator->Check();
}

}  // namespace mori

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

// Checks a whole call or a send, and puts what the peers will read where they can reach it. Returns
// the arguments of the kernel that sums.
absl::StatusOr<CombineArgs> Stage(PlanState& plan, const CombineRequest& request,
                                  const MoeCall& call, CallPart part) {
  MORI_ASSIGN_OR_RETURN(SlotState * state, plan.Start(call, part));
  MORI_RETURN_IF_ERROR(CheckCombine(plan, *state, request));
  const bool whole = part == CallPart::kWhole;
  const bool sends = !whole || plan.internode();
  if (sends) ++state->slot.pair;
  CombineArgs args = ArgsOf(plan, state->slot, request);
  args.slot.context.call =
      CallName(Operation::kCombine, request.out.count, request.out.dtype, call.slot);
  const Group& group = plan.communicator->group();
  const bool alone = group.nodes().RanksOf(group.nodes().NodeOf(group.rank())).size() == 1;
  char* const buffer = state->slot.Local(plan.layout.areas.expert_output);
  const bool in_place = args.output.rows == buffer || (alone && whole);
  CombineStageArgs stage{
      .slot = args.slot,
      .sends = sends,
      .lends_own = !whole,
      .views = IsInViews(state->slot, request.expert_output),
      .output = args.output,
      .row_bytes = in_place ? 0 : args.split.row_bytes,
      .weight_gradients = request.options.weight_gradients.value_or(WeightGradients{}).rows,
      .weights = args.weights,
      .signature = args.signature};
  if (!sends && !stage.copies()) return args;
  stage.slot.handshake = plan.layout.split_combines;
  stage.slot.Rename(Operation::kCombineSend);
  const int most_blocks = sends ? stage.slot.handshake.max_blocks() : kMaxBlocks;
  const Grid grid{stage.copies() ? Min(plan.options.blocks, most_blocks) : 1, ScratchBytes(stage),
                  plan.Copies(args.output.tokens) * stage.row_bytes,
                  stage.copies() ? 0 : WorkersForAcks(plan)};
  MORI_RETURN_IF_ERROR(state->launcher->Launch(plan.kernels.stage, grid, &stage, call.stream));
  if (!sends) return args;
  args.slot.handshake = plan.layout.split_combines;
  args.slot.Rename(Operation::kCombineReceive);
  args.part = CallPart::kReceive;
  args.holds_rows = whole;
  if (!whole) args.output.rows = buffer;
  return args;
}

absl::Status Sum(PlanState& plan, const CombineArgs& args, const MoeCall& call) {
  // A gateway works for its rail peers, however few tokens it has itself.
  const int blocks = plan.internode() ? Min(plan.options.blocks, args.slot.handshake.block_words())
                                      : BlocksOf(args.split);
  const Grid grid{blocks, ScratchBytes(args), args.split.tokens * args.split.row_bytes,
                  args.split.workers};
  SlotState& state = plan.slots[call.slot];
  const bool fast = TakesFastPath(args) && !plan.communicator->needs_internode_kernels();
  plan.Chose(Operation::kCombine, fast && args.part == CallPart::kWhole);
  const Kernel whole = fast ? plan.kernels.fast_combine : plan.kernels.combine;
  MORI_RETURN_IF_ERROR(
      state.launcher->Launch(args.part == CallPart::kWhole ? whole : plan.kernels.combine_receive,
                             grid, &args, call.stream));
  state.pending = {};
  state.buffer_lent = args.part == CallPart::kReceive && !args.holds_rows;
  return plan.communicator->Check();
}

}  // namespace
}  // namespace moe

absl::Status MoePlan::Combine(Rows expert_output, Route route, MutableRows out, const MoeCall& call,
                              const CombineOptions& options) {
  MORI_ASSIGN_OR_RETURN(
      const moe::CombineArgs args,
      moe::Stage(*state_, {expert_output, route, out, options}, call, CallPart::kWhole));
  return moe::Sum(*state_, args, call);
}

absl::Status MoePlan::CombineSend(Rows expert_output, Route route, MutableRows out,
                                  const MoeCall& call, const CombineOptions& options) {
  MORI_ASSIGN_OR_RETURN(
      const moe::CombineArgs args,
      moe::Stage(*state_, {expert_output, route, out, options}, call, CallPart::kSend));
  state_->slots[call.slot].pending = args;
  return state_->communicator->Check();
}

absl::Status MoePlan::CombineReceive(const MoeCall& call) {
  MORI_ASSIGN_OR_RETURN(const moe::SlotState* state, state_->Resume<moe::CombineArgs>(call));
  const moe::CombineArgs args = std::get<moe::CombineArgs>(state->pending);
  return moe::Sum(*state_, args, call);
}

}  // namespace mori

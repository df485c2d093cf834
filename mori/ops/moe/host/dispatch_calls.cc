// The host's side of a dispatch: from its arguments to its launches.
#include "mori/channel/opaque_dtype.h"
#include "mori/ops/moe/dispatch/copy_out.h"
#include "mori/ops/moe/dispatch/token_writer.h"
#include "mori/ops/moe/host/arguments.h"
#include "mori/ops/moe/host/plan_state.h"
#include "mori/ops/moe/moe.h"

namespace mori {
namespace moe {
namespace {

// The order of the scales in arrays that have room for `capacity` rows.
ScaleOrder OrderOf(int64_t row_bytes, bool columns, const Bins& bins, int64_t capacity) {
  return {row_bytes, columns,
          Divisor(bins.fixed_rows > 0 ? bins.fixed_rows
                                      : static_cast<int32_t>(Max<int64_t>(capacity, 1)))};
}

// The dispatch kernel's arguments for a whole call.
DispatchArgs ArgsOf(const PlanState& plan, const Slot& slot, const DispatchInput& input,
                    Route route) {
  const Rows& tokens = input.tokens;
  const ArrivingRow arriving = ArrivingRowOf(input);
  const bool columns = input.scale_layout == ScaleLayout::kColumnMajor;
  const int32_t fixed_rows = input.expert_capacity == 0
                                 ? slot.bins.fixed_rows
                                 : static_cast<int32_t>(input.expert_capacity);
  DispatchArgs args{
      .slot = slot,
      .features = {.by_expert = slot.bins.by_expert,
                   .capped = MayOverflow(plan.options, plan.ranks()),
                   .zero_padding = plan.options.zero_padding,
                   .replay = input.replay,
                   .placed = input.placement.data != nullptr,
                   .counts_load = input.load != nullptr,
                   .quantizes = input.quantize.dtype != DType{},
                   .column_scales = columns},
      .expert_map = plan.expert_map,
      .tile_words = TileWords(tokens.count, plan.ranks()),
      .route = RouteView::At(route.data, slot, tokens.count),
      .tokens = static_cast<int32_t>(tokens.count),
      .load = reinterpret_cast<uint64_t*>(input.load),
      .split = SplitRows({tokens.count, tokens.hidden * MovedSizeOf(tokens.dtype),
                          plan.options.blocks, plan.workers(), kOtherDispatchTasks}),
      .row_bytes = tokens.hidden * MovedSizeOf(arriving.dtype),
      .signature = Signature(input.replay ? 3 : 1, tokens.hidden, static_cast<int>(arriving.dtype),
                             arriving.scale_bytes, static_cast<int>(arriving.scale_dtype), columns,
                             input.quantize.power_of_two, fixed_rows)};
  if (fixed_rows != slot.bins.fixed_rows) {
    args.slot.bins.fixed_rows = fixed_rows;
    args.slot.capacity = fixed_rows * slot.bins.per_rank.value();
  }
  args.scales = OrderOf(arriving.scale_bytes, columns, args.slot.bins, args.slot.capacity);
  args.slot.context.call = CallName(Operation::kDispatch, tokens.count, arriving.dtype, slot.index);
  args.expert_map.ids = {input.expert_ids, input.id_dtype == DType::kInt64};
  args.expert_map.table = static_cast<const PlacementHeader*>(input.placement.data);
  args.batch = {.rank = slot.context.rank,
                .tokens = static_cast<const char*>(tokens.data),
                .scales = static_cast<const char*>(input.scales),
                .ids = args.expert_map.ids,
                .weights = input.weights,
                .hops = {args.route.hops}};
  args.quantizer = {input.quantize.dtype, input.quantize.power_of_two, args.scales.step()};
  args.scratch = LayOutScratch(args);
  return args;
}

// Turns a whole call's arguments into a send's. The outbox has its scales in row-major order.
DispatchArgs SendArgsOf(DispatchArgs args) {
  args.slot.Rename(Operation::kDispatchSend);
  args.features.column_scales = args.scales.columns = false;
  args.quantizer.scale_step = 1;
  return args;
}

// Turns a whole call's arguments into a receive's. Only the device will know how many tokens the
// ranks have sent, so the work is split for the most that they can.
DispatchArgs ReceiveArgsOf(const PlanState& plan, DispatchArgs args) {
  args.slot.Rename(Operation::kDispatchReceive);
  args.split = SplitRows({plan.options.max_tokens * plan.ranks(), args.row_bytes,
                          plan.options.blocks, plan.workers(), kOtherDispatchTasks});
  args.scratch = LayOutScratch(args);
  args.list_steps = ListSteps::For(BlocksOf(args.split) * args.split.workers, plan.ranks(),
                                   args.split.tasks.value());
  return args;
}

const DispatchKernels& KernelsFor(const PlanState& plan, const DispatchArgs& args) {
  const bool fast = args.features == Features{} && !plan.communicator->needs_internode_kernels();
  plan.Chose(Operation::kDispatch, fast);
  return fast ? plan.kernels.fast : plan.kernels.general;
}

absl::Status Launch(SlotState& state, Kernel kernel, const DispatchArgs& args, int64_t rows_written,
                    const MoeCall& call) {
  const Grid grid{BlocksOf(args.split), int64_t{4} * args.scratch.end,
                  rows_written * args.row_bytes, args.split.workers};
  return state.launcher->Launch(kernel, grid, &args, call.stream);
}

// Launches `part` of a call across nodes, given the arguments that it would have on one node.
absl::Status LaunchAcrossNodes(PlanState& plan, const DispatchArgs& whole, CallPart part,
                               const MoeCall& call) {
  const InternodePlan sizes = plan.across_nodes();
  InternodeDispatchArgs args = AcrossNodes(sizes, whole);
  args.internode.part = part;
  if (part != CallPart::kWhole)
    args.slot.Rename(part == CallPart::kSend ? Operation::kDispatchSend
                                             : Operation::kDispatchReceive);
  Grid grid = GridOf(sizes, args);
  grid.written_bytes =
      (part == CallPart::kSend ? args.tokens : plan.Copies(args.tokens)) * args.row_bytes;
  plan.Chose(Operation::kDispatch, /*fast=*/false);
  return plan.slots[call.slot].launcher->Launch(plan.kernels.internode_dispatch, grid, &args,
                                                call.stream);
}

// `all`, without the arrays that this dispatch does not fill.
Received Filled(Received all, const DispatchArgs& args) {
  if (!args.slot.bins.by_expert) all.expert_counts = all.expert_offsets = nullptr;
  if (!args.features.replay) return all;
  all.expert_ids = all.source_ranks = all.source_indices = nullptr;
  all.weights = nullptr;
  return all;
}

Received ViewsOf(const Slot& slot) {
  const Areas& areas = slot.areas;
  return {.capacity = slot.capacity,
          .count = &slot.holding().count,
          .tokens = slot.Local(areas.received.tokens),
          .scales = slot.Local(areas.received.scales),
          .expert_ids = slot.Local<int32_t>(areas.received.expert_ids),
          .weights = slot.Local<float>(areas.received.weights),
          .source_ranks = slot.Local<int32_t>(areas.source_ranks),
          .source_indices = slot.Local<int32_t>(areas.source_indices),
          .expert_counts = slot.Local<int32_t>(areas.expert_counts),
          .expert_offsets = slot.Local<int32_t>(areas.expert_offsets)};
}

CopyOutArgs CopyOutArgsOf(const DispatchArgs& args, const Received& out) {
  const Slot& slot = args.slot;
  const Areas& areas = slot.areas;
  const ScaleOrder& order = args.scales;
  return {.slot = slot,
          .labels = {{out.weights, areas.received.weights, int64_t{4} * slot.labels.value()},
                     {out.source_ranks, areas.source_ranks, 4},
                     {out.source_indices, areas.source_indices, 4}},
          .rows = {{order.columns ? nullptr : out.scales, areas.received.scales, order.row_bytes},
                   {out.tokens, areas.received.tokens, args.row_bytes}},
          .column_scales = order.columns ? static_cast<char*>(out.scales) : nullptr,
          .slot_order = order,
          .out_order = OrderOf(order.row_bytes, order.columns, slot.bins, out.capacity),
          .expert_ids = out.expert_ids,
          .count = out.count,
          .expert_counts = out.expert_counts,
          .expert_offsets = out.expert_offsets,
          .capacity = out.capacity};
}

// Runs a whole call or a receive. It does so even on a failed communicator, to set the count to
// zero.
absl::StatusOr<Received> Receive(PlanState& plan, CallPart part, const DispatchArgs& args,
                                 const MoeCall& call, const Received* out) {
  SlotState& state = plan.slots[call.slot];
  const int64_t rows = plan.Copies(args.tokens);
  if (plan.internode()) {
    MORI_RETURN_IF_ERROR(LaunchAcrossNodes(plan, args, part, call));
  } else {
    const DispatchKernels& kernels = KernelsFor(plan, args);
    MORI_RETURN_IF_ERROR(Launch(state, part == CallPart::kWhole ? kernels.whole : kernels.receive,
                                args, rows, call));
  }
  state.pending = {};
  state.buffer_lent = false;  // every peer has sent this dispatch, after its last combine
  const Received result = Filled(out != nullptr ? *out : ViewsOf(args.slot), args);
  if (out != nullptr) {
    const CopyOutArgs copy_out = CopyOutArgsOf(args, result);
    MORI_RETURN_IF_ERROR(state.launcher->Launch(
        plan.kernels.copy_out, {plan.options.blocks, ScratchBytes(copy_out), rows * args.row_bytes},
        &copy_out, call.stream));
  }
  MORI_RETURN_IF_ERROR(plan.communicator->Check());
  return result;
}

// Launches the send of a call that has been checked, given the arguments of the whole call. Returns
// those of its receive.
absl::StatusOr<DispatchArgs> Send(PlanState& plan, DispatchArgs args, const MoeCall& call) {
  SlotState& state = plan.slots[call.slot];
  args.slot.pair = ++state.slot.pair;
  if (plan.internode()) {
    MORI_RETURN_IF_ERROR(LaunchAcrossNodes(plan, args, CallPart::kSend, call));
    return args;
  }
  args.slot.handshake = plan.layout.split_dispatches;
  MORI_RETURN_IF_ERROR(
      Launch(state, KernelsFor(plan, args).send, SendArgsOf(args), args.tokens, call));
  return ReceiveArgsOf(plan, args);
}

}  // namespace
}  // namespace moe

absl::StatusOr<Received> MoePlan::Dispatch(const DispatchInput& input, Route route,
                                           const MoeCall& call, const Received* out) {
  moe::PlanState& plan = *state_;
  MORI_ASSIGN_OR_RETURN(const moe::SlotState* state, plan.Start(call, CallPart::kWhole));
  MORI_RETURN_IF_ERROR(moe::CheckDispatch(plan, state->slot, input, route));
  const moe::DispatchArgs args = moe::ArgsOf(plan, state->slot, input, route);
  MORI_RETURN_IF_ERROR(moe::CheckCopyOut(plan, args, out));
  return moe::Receive(plan, CallPart::kWhole, args, call, out);
}

Received MoePlan::Views(int slot) const {
  if (slot < 0 || slot >= options().slots) return {};
  return moe::Filled(moe::ViewsOf(state_->slots[slot].slot), {.slot = state_->slots[slot].slot});
}

absl::Status MoePlan::DispatchSend(const DispatchInput& input, Route route, const MoeCall& call) {
  moe::PlanState& plan = *state_;
  MORI_ASSIGN_OR_RETURN(moe::SlotState * state, plan.Start(call, CallPart::kSend));
  MORI_RETURN_IF_ERROR(moe::CheckDispatch(plan, state->slot, input, route));
  MORI_ASSIGN_OR_RETURN(state->pending,
                        moe::Send(plan, moe::ArgsOf(plan, state->slot, input, route), call));
  return plan.communicator->Check();
}

absl::StatusOr<Received> MoePlan::DispatchReceive(const MoeCall& call, const Received* out) {
  moe::PlanState& plan = *state_;
  MORI_ASSIGN_OR_RETURN(const moe::SlotState* state, plan.Resume<moe::DispatchArgs>(call));
  const moe::DispatchArgs args = std::get<moe::DispatchArgs>(state->pending);
  MORI_RETURN_IF_ERROR(moe::CheckCopyOut(plan, args, out));
  return moe::Receive(plan, CallPart::kReceive, args, call, out);
}

}  // namespace mori

// Dispatch and combine: from buffers with sizes to the plan's arguments.
#include <optional>

#include "capi/moe_plan.h"
#include "capi/moved_dtype.h"
#include "mori/comm/state.h"
#include "mori/ops/moe/host/arguments.h"

namespace mori::capi {
namespace {

// An empty buffer is one that was not given, wherever it points.
template <class T = const void, class Buffer>
T* DataOf(Buffer buffer) {
  return buffer.bytes == 0 ? nullptr : static_cast<T*>(buffer.data);
}

absl::Status CheckOptional(const char* name, Bytes buffer, int64_t bytes) {
  return buffer.data == nullptr && buffer.empty() ? absl::OkStatus()
                                                  : CheckSize(name, buffer, bytes);
}

absl::StatusOr<Rows> RowsOf(const char* name, Bytes buffer, int64_t hidden, DType dtype) {
  MORI_RETURN_IF_ERROR(CheckRange("hidden", hidden, 1, INT32_MAX));
  MORI_ASSIGN_OR_RETURN(const int64_t count,
                        CountOf(name, buffer, hidden * MovedSizeOf(dtype), "rows"));
  return Rows{DataOf(buffer), count, hidden, dtype};
}

struct Dispatch {
  RowBytes arriving() const {
    const moe::ArrivingRow row = moe::ArrivingRowOf(input);
    return {input.tokens.hidden * MovedSizeOf(row.dtype), row.scale_bytes};
  }

  DispatchInput input;
  Route route;
};

absl::StatusOr<Dispatch> DispatchOf(const MoeOptions& plan, const mori_dispatch_args* given) {
  MORI_ASSIGN_OR_RETURN(const mori_dispatch_args args, Read("args", given));
  MORI_RETURN_IF_ERROR(CheckFlags(
      args.flags, MORI_DISPATCH_REPLAY | MORI_DISPATCH_POWER_OF_TWO | MORI_DISPATCH_COLUMN_SCALES));
  const bool replay = (args.flags & MORI_DISPATCH_REPLAY) != 0;
  MORI_ASSIGN_OR_RETURN(const DType quantized, DTypeOr("quantize", args.quantize, {}));
  MORI_ASSIGN_OR_RETURN(
      const DType dtype,
      MovedDTypeOr("dtype", args.dtype, args.quantize == 0 ? plan.dtype : DType::kBFloat16));
  MORI_ASSIGN_OR_RETURN(const DType scale_dtype, MovedDTypeOr("scale_dtype", args.scale_dtype, {}));
  MORI_ASSIGN_OR_RETURN(
      const Rows tokens,
      RowsOf("tokens", args.tokens, args.hidden == 0 ? plan.hidden : args.hidden, dtype));
  MORI_RETURN_IF_ERROR(CheckRange("the number of tokens", tokens.count, 0, plan.max_tokens));
  MORI_RETURN_IF_ERROR(CheckRange("scale_bytes", args.scale_bytes, 0, plan.scale_bytes));
  const int64_t cells = tokens.count * plan.top_k;
  const bool has_ids = !replay && cells != 0;
  if (has_ids && args.id_dtype != MORI_INT32 && args.id_dtype != MORI_INT64)
    return InvalidArgument("id_dtype is ", args.id_dtype, ", but must be MORI_INT32 or MORI_INT64");
  const DType id_dtype = args.id_dtype == MORI_INT64 ? DType::kInt64 : DType::kInt32;
  MORI_RETURN_IF_ERROR(
      CheckSize("expert_ids", args.expert_ids, has_ids ? cells * SizeOf(id_dtype) : 0));
  MORI_RETURN_IF_ERROR(CheckOptional("weights", args.weights, cells * 4));
  MORI_RETURN_IF_ERROR(CheckSize("scales", args.scales, tokens.count * args.scale_bytes));
  MORI_RETURN_IF_ERROR(CheckOptional("load", args.load, int64_t{8} * plan.num_experts));
  const bool columns = (args.flags & MORI_DISPATCH_COLUMN_SCALES) != 0;
  return Dispatch{{.tokens = tokens,
                   .expert_ids = DataOf(args.expert_ids),
                   .id_dtype = id_dtype,
                   .weights = DataOf<const float>(args.weights),
                   .scales = DataOf(args.scales),
                   .scale_bytes = args.scale_bytes,
                   .scale_dtype = scale_dtype,
                   .quantize = {quantized, (args.flags & MORI_DISPATCH_POWER_OF_TWO) != 0},
                   .scale_layout = columns ? ScaleLayout::kColumnMajor : ScaleLayout::kRowMajor,
                   .placement = {const_cast<void*>(args.placement.data), args.placement.bytes},
                   .load = DataOf<int64_t>(args.load),
                   .replay = replay,
                   .expert_capacity = args.expert_capacity},
                  {args.route.data, args.route.bytes}};
}

// Gives `receive` the arrays of `given`, if that is not null.
absl::Status ReceiveInto(const MoeOptions& plan, const mori_moe_received* given, RowBytes row,
                         absl::FunctionRef<absl::StatusOr<Received>(const Received*)> receive) {
  if (given == nullptr) return receive(nullptr).status();
  MORI_ASSIGN_OR_RETURN(const mori_moe_received out, Read("out", given));
  MORI_RETURN_IF_ERROR(CheckRange("out.capacity", out.capacity, 1, INT32_MAX));
  // A row longer than this is refused later, and would overflow here.
  row.token = Min<int64_t>(row.token, INT32_MAX);
  for (const ReceivedArray& array : ArraysOf(plan, out.capacity, row)) {
    const mori_buffer buffer = out.*array.member;
    if (buffer.bytes != 0) MORI_RETURN_IF_ERROR(CheckRoom(array.name, buffer, array.bytes));
  }
  const Received kept{.capacity = out.capacity,
                      .count = DataOf<int32_t>(out.count),
                      .tokens = DataOf<void>(out.tokens),
                      .scales = DataOf<void>(out.scales),
                      .expert_ids = DataOf<int32_t>(out.expert_ids),
                      .weights = DataOf<float>(out.weights),
                      .source_ranks = DataOf<int32_t>(out.source_ranks),
                      .source_indices = DataOf<int32_t>(out.source_indices),
                      .expert_counts = DataOf<int32_t>(out.expert_counts),
                      .expert_offsets = DataOf<int32_t>(out.expert_offsets)};
  return receive(&kept).status();
}

using CombineMethod = decltype(&MoePlan::Combine);

absl::Status Combine(MoePlan& moe, CombineMethod method, const mori_combine_args* given,
                     const MoeCall& call) {
  const MoeOptions& plan = moe.options();
  MORI_ASSIGN_OR_RETURN(const mori_combine_args args, Read("args", given));
  MORI_RETURN_IF_ERROR(
      CheckFlags(args.flags, MORI_COMBINE_UNWEIGHTED | MORI_COMBINE_WEIGHT_GRADIENTS));
  MORI_ASSIGN_OR_RETURN(const DType dtype, DTypeOr("dtype", args.dtype, plan.combine_dtype));
  const int64_t hidden = args.hidden == 0 ? plan.hidden : args.hidden;
  MORI_ASSIGN_OR_RETURN(const Rows rows,
                        RowsOf("expert_output", args.expert_output, hidden, dtype));
  MORI_ASSIGN_OR_RETURN(const Rows out, RowsOf("out", args.out, hidden, dtype));
  const int64_t cell_bytes = out.count * plan.top_k * 4;
  MORI_RETURN_IF_ERROR(CheckOptional("weights", args.weights, cell_bytes));
  const bool gradients = (args.flags & MORI_COMBINE_WEIGHT_GRADIENTS) != 0;
  MORI_RETURN_IF_ERROR(CheckSize("weight_gradient_rows", args.weight_gradient_rows,
                                 gradients ? rows.count * LabelsOf(plan) * 4 : 0));
  MORI_RETURN_IF_ERROR(
      CheckSize("weight_gradients", args.weight_gradients, gradients ? cell_bytes : 0));
  CombineOptions options{.unweighted = (args.flags & MORI_COMBINE_UNWEIGHTED) != 0,
                         .weights = DataOf<const float>(args.weights)};
  if (gradients) {
    options.weight_gradients = {DataOf<const float>(args.weight_gradient_rows),
                                DataOf<float>(args.weight_gradients)};
  }
  return (moe.*method)(rows, {const_cast<void*>(args.route.data), args.route.bytes},
                       {DataOf<void>(args.out), out.count, hidden, dtype}, call, options);
}

mori_status OnSlot(mori_moe* moe, int32_t slot, void* stream,
                   absl::FunctionRef<absl::Status(MoePlan&, const MoeCall&)> work) {
  return CallOn("moe", moe, [&] {
    MORI_RETURN_IF_ERROR(moe->CheckSlot(slot));
    MORI_RETURN_IF_ERROR(CheckStream(stream));
    moe->graphs.TieCapturingGraph("mori_moe");
    return moe->slots[slot].turn.Take("this slot", [&] { return work(moe->plan, {stream, slot}); });
  });
}

}  // namespace
}  // namespace mori::capi

using mori::MoeCall;
using mori::MoePlan;
using mori::Received;
using mori::capi::OnSlot;
using mori::capi::ReceiveInto;

mori_status mori_moe_dispatch(mori_moe* moe, int32_t slot, const mori_dispatch_args* args,
                              const mori_moe_received* out, void* stream) {
  return OnSlot(moe, slot, stream, [&](MoePlan& plan, const MoeCall& call) {
    MORI_ASSIGN_OR_RETURN(const auto own, mori::capi::DispatchOf(plan.options(), args));
    return ReceiveInto(plan.options(), out, own.arriving(), [&](const Received* kept) {
      return plan.Dispatch(own.input, own.route, call, kept);
    });
  });
}

mori_status mori_moe_dispatch_send(mori_moe* moe, int32_t slot, const mori_dispatch_args* args,
                                   void* stream) {
  return OnSlot(moe, slot, stream, [&](MoePlan& plan, const MoeCall& call) {
    MORI_ASSIGN_OR_RETURN(const auto own, mori::capi::DispatchOf(plan.options(), args));
    absl::Status status = plan.DispatchSend(own.input, own.route, call);
    if (status.ok()) moe->slots[slot].sent = own.arriving();
    return status;
  });
}

mori_status mori_moe_dispatch_receive(mori_moe* moe, int32_t slot, const mori_moe_received* out,
                                      void* stream) {
  return OnSlot(moe, slot, stream, [&](MoePlan& plan, const MoeCall& call) {
    // After a failure, the send that is pending may not be the one whose sizes are known.
    const bool failed = !moe->communicator->Check().ok();
    return ReceiveInto(plan.options(), failed ? nullptr : out, moe->slots[slot].sent,
                       [&](const Received* kept) { return plan.DispatchReceive(call, kept); });
  });
}

mori_status mori_moe_combine(mori_moe* moe, int32_t slot, const mori_combine_args* args,
                             void* stream) {
  return OnSlot(moe, slot, stream, [&](MoePlan& plan, const MoeCall& call) {
    return mori::capi::Combine(plan, &MoePlan::Combine, args, call);
  });
}

mori_status mori_moe_combine_send(mori_moe* moe, int32_t slot, const mori_combine_args* args,
                                  void* stream) {
  return OnSlot(moe, slot, stream, [&](MoePlan& plan, const MoeCall& call) {
    return mori::capi::Combine(plan, &MoePlan::CombineSend, args, call);
  });
}

mori_status mori_moe_combine_receive(mori_moe* moe, int32_t slot, void* stream) {
  return OnSlot(moe, slot, stream,
                [](MoePlan& plan, const MoeCall& call) { return plan.CombineReceive(call); });
}

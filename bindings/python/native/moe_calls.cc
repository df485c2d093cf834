// Dispatch and combine, on arrays.
#include <algorithm>
#include <optional>
#include <vector>

#include "bindings/python/native/arrays.h"
#include "bindings/python/native/memory.h"
#include "bindings/python/native/methods.h"
#include "bindings/python/native/moe.h"

namespace mori::python {
namespace {

// Describes where the library copies what is received. `arrays` is a list that mori has just made,
// or None for no copy.
std::optional<mori_moe_received> CopyOf(const Moe& moe, nb::handle arrays) {
  if (arrays.is_none()) return std::nullopt;
  mori_moe_received copy{.struct_size = sizeof(copy), .capacity = moe.options.max_received};
  for (size_t i = 0; i < nb::len(arrays); ++i) {
    const nb::object array = arrays[i];
    copy.*kReceivedArrays[i] =
        Array("the copy", array, moe.context->place, Array::kWrite | Array::kOptional).output();
  }
  return copy;
}

void CheckRows(const Moe& moe, const char* name, nb::handle rows) {
  RequireRows(Array(name, rows, moe.context->place, Array::kNoAutograd));
}

void ReceiveDispatch(const Moe& moe, int32_t slot, nb::handle copy_arrays, uintptr_t stream) {
  const std::optional<mori_moe_received> copy = CopyOf(moe, copy_arrays);
  moe([&](mori_moe* raw) {
    return mori_moe_dispatch_receive(raw, slot, copy ? &*copy : nullptr, StreamOf(stream));
  });
  moe.slots.at(slot).MarkReceivedWritten();
}

void RequireRowsOfRoute(const Moe& moe, const Array& rows, const Array& route) {
  const auto other = std::ranges::find_if(moe.slots, [&](const MoeSlot& slot) {
    return slot.HoldsOtherRows(rows.input().data, route.input().data);
  });
  if (other == moe.slots.end()) return;
  Refuse("rows is a view of the tokens that slot " + std::to_string(other - moe.slots.begin()) +
         " has received, but its last dispatch was not this route's; to keep rows past a slot's " +
         "next dispatch, pass copy=True or use another slot");
}

// `dispatched` is false for a route that the caller has made. `own_out` is true for an `out` that
// mori has just made.
void Combine(const Moe& moe, int32_t slot, nb::handle row_array, nb::handle route_array,
             bool dispatched, int64_t tokens, bool own_out, nb::handle out_array,
             nb::handle weight_array, nb::handle gradient_row_array, nb::handle gradient_array,
             bool unweighted, bool only_send, uintptr_t stream) {
  const DLDevice place = moe.context->place;
  const mori_moe_options& plan = moe.options;
  const Array rows("rows", row_array, place);
  rows.RequireDType({MORI_BFLOAT16, MORI_FLOAT32, MORI_FLOAT16, MORI_FLOAT8_E4M3FN,
                     MORI_FLOAT8_E4M3FNUZ, MORI_FLOAT8_E5M2});
  if (plan.expert_capacity != 0 && rows.shape().size() == 3 && rows.shape()[2] != 0) {
    rows.RequireShape({plan.local_experts, plan.expert_capacity, -1});
  } else {
    RequireRows(rows);
  }
  const int64_t hidden = rows.shape().back();
  const Array route("route", route_array, place);
  if (dispatched) RequireRowsOfRoute(moe, rows, route);
  const Array out("out", out_array, place, Array::kWrite);
  out.RequireDTypeOf(rows);
  out.RequireShape({tokens, hidden});
  const Array weights("weights", weight_array, place, Array::kOptional);
  weights.RequireDType({MORI_FLOAT32});
  weights.RequireShape({tokens, plan.top_k});

  const bool backward = !gradient_row_array.is_none() || !gradient_array.is_none();
  const int needed = backward ? 0 : Array::kOptional;
  const Array gradient_rows("weight_gradient_rows", gradient_row_array, place, needed);
  const Array gradients("weight_gradients", gradient_array, place, needed | Array::kWrite);
  if (backward) {
    std::vector<int64_t> labels(rows.shape().begin(), rows.shape().end() - 1);
    if (plan.layout == MORI_MOE_LAYOUT_TOKEN) labels.push_back(plan.top_k);
    gradient_rows.RequireDType({MORI_FLOAT32});
    gradient_rows.RequireShape(labels);
    gradients.RequireDType({MORI_FLOAT32});
    gradients.RequireShape({tokens, plan.top_k});
  }

  const mori_combine_args args{
      .struct_size = sizeof(args),
      .expert_output = rows.input(),
      .route = route.input(),
      .out = out.output(),
      .hidden = hidden,
      .dtype = rows.dtype(),
      .flags = static_cast<uint32_t>((unweighted ? MORI_COMBINE_UNWEIGHTED : 0) |
                                     (backward ? MORI_COMBINE_WEIGHT_GRADIENTS : 0)),
      .weights = weights.input(),
      .weight_gradient_rows = gradient_rows.input(),
      .weight_gradients = gradients.output()};
  moe([&](mori_moe* raw) {
    return (only_send ? mori_moe_combine_send : mori_moe_combine)(raw, slot, &args,
                                                                  StreamOf(stream));
  });
  MoeSlot& state = moe.slots.at(slot);
  if (rows.input().data != state.combine_buffer.data) state.MarkCombineBufferWritten();
  if (only_send) {
    state.awaited = {args.out.data, args.weights.data, args.weight_gradients.data};
    return;
  }
  if (!own_out) out.MarkWritten();
  gradients.MarkWritten();
}

// Receives a combine. The arrays must be those of the send, whose addresses the library has kept.
void ReceiveCombine(const Moe& moe, int32_t slot, nb::handle out_array, nb::handle weight_array,
                    nb::handle gradient_array, uintptr_t stream) {
  const DLDevice place = moe.context->place;
  constexpr int kUse = Array::kOptional | Array::kNoAutograd;
  const Array out("out", out_array, place, kUse);
  const Array weights("weights", weight_array, place, kUse);
  const Array gradients("weight_gradients", gradient_array, place, kUse);
  if (moe.slots.at(slot).awaited !=
      std::array{out.input().data, weights.input().data, gradients.input().data}) {
    Raise(MORI_ERROR_FAILED_PRECONDITION,
          "out, weights or weight_gradients has been given other memory since combine_send()");
  }
  moe([&](mori_moe* raw) { return mori_moe_combine_receive(raw, slot, StreamOf(stream)); });
  out.MarkWritten();
  gradients.MarkWritten();
}

}  // namespace

void RequireRows(const Array& rows) {
  if (rows.shape().size() != 2 || rows.shape()[1] == 0)
    rows.RefuseShape("two axes, and rows that are not empty");
}

void Dispatch(const Moe& moe, const DispatchCall& call) {
  const DLDevice place = moe.context->place;
  const bool replay = (call.flags & MORI_DISPATCH_REPLAY) != 0;
  const Array& tokens = call.tokens;
  if (call.quantize != 0) tokens.RequireDType({MORI_BFLOAT16});
  const int64_t count = tokens.shape()[0];
  const Array ids("expert_ids", call.ids, place, replay ? Array::kOptional : Array::kRead);
  ids.RequireDType({MORI_INT32, MORI_INT64});
  ids.RequireShape({count, moe.options.top_k});
  const Array weights("weights", call.weights, place, Array::kOptional);
  weights.RequireDType({MORI_FLOAT32});
  weights.RequireShape({count, moe.options.top_k});
  const Array& scales = call.scales;
  scales.RequireShape({count, -1});
  const Array load("load", call.load, place, Array::kWrite | Array::kOptional);
  load.RequireDType({MORI_INT64});
  load.RequireShape({moe.options.num_experts});

  const mori_buffer placed = call.placement == nullptr ? mori_buffer{} : call.placement->buffer;
  const mori_dispatch_args args{
      .struct_size = sizeof(args),
      .tokens = tokens.input(),
      .hidden = tokens.shape()[1] * (tokens.dtype() == 0 ? tokens.item_bytes() : 1),
      .dtype = tokens.dtype_or_bytes(),
      .id_dtype = ids.dtype(),
      .expert_ids = ids.input(),
      .weights = weights.input(),
      .route = call.route,
      .scales = scales.input(),
      .scale_bytes = scales.given() ? scales.shape()[1] * scales.item_bytes() : 0,
      .placement = {placed.data, placed.bytes},
      .load = load.output(),
      .quantize = call.quantize,
      .flags = call.flags,
      .scale_dtype = scales.given() ? scales.dtype_or_bytes() : 0,
      .expert_capacity = moe.call_capacity};
  const std::optional<mori_moe_received> copy = CopyOf(moe, call.copy);
  void* const stream = StreamOf(call.stream);
  moe([&](mori_moe* raw) {
    return call.only_send
               ? mori_moe_dispatch_send(raw, call.slot, &args, stream)
               : mori_moe_dispatch(raw, call.slot, &args, copy ? &*copy : nullptr, stream);
  });
  moe.slots[call.slot].MarkReceivedWritten();
  load.MarkWritten();
}

void DefineMoeCalls(nb::class_<Moe>& type) {
  Define<CheckRows>(type, "check_rows");
  Define<ReceiveDispatch>(type, "dispatch_receive");
  Define<Combine>(type, "combine");
  Define<ReceiveCombine>(type, "combine_receive");
}

}  // namespace mori::python

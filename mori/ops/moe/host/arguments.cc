#include "mori/ops/moe/host/arguments.h"

#include <algorithm>

#include "mori/base/dtype_name.h"
#include "mori/base/status.h"
#include "mori/channel/opaque_dtype.h"
#include "mori/ops/moe/host/placement.h"

namespace mori::moe {
namespace {

struct Span {
  absl::string_view name;
  const void* data;
  int64_t bytes;
  int alignment = 1;  // a power of two
  bool optional = false;

  uintptr_t begin() const { return reinterpret_cast<uintptr_t>(data); }
  bool empty() const { return data == nullptr || bytes == 0; }
  bool Overlaps(const Span& other) const {
    return begin() < other.begin() + other.bytes && other.begin() < begin() + bytes && !empty() &&
           !other.empty();
  }
};

inline absl::Status CheckPointer(const Span& span) {
  if (span.data == nullptr && span.bytes > 0 && !span.optional) {
    return InvalidArgument(span.name, " is null, but must have ", span.bytes, " bytes");
  }
  if (span.empty() || (span.begin() & (span.alignment - 1)) == 0) return absl::OkStatus();
  return InvalidArgument(span.name, " must be aligned to ", span.alignment, " bytes");
}

absl::Status CheckApart(const Span& a, const Span& b) {
  return a.Overlaps(b) ? InvalidArgument(a.name, " must not overlap ", b.name) : absl::OkStatus();
}

// The bytes of a row of the argument `name`. Fails unless they fit in the plan's `limit`.
absl::StatusOr<int64_t> CheckRow(absl::string_view name, int64_t hidden, DType dtype,
                                 int64_t limit) {
  const int size = MovedSizeOf(dtype);
  if (size == 0) return InvalidArgument("the dtype of ", name, " is ", DTypeName(dtype));
  if (hidden >= 1 && hidden <= limit / size) return hidden * size;
  return InvalidArgument("a row of ", name, " has ", hidden,
                         IsOpaque(dtype) ? " " : " elements of ", MovedDTypeName(dtype),
                         ", but must have from 1 to ", limit / size, " to fit the plan");
}

// Each of `spans` must be usable, and lie outside all of `others`.
absl::Status CheckSpans(std::initializer_list<Span> spans, std::initializer_list<Span> others) {
  for (const Span& span : spans) {
    MORI_RETURN_IF_ERROR(CheckPointer(span));
    if (span.empty()) continue;
    for (const Span& other : others) {
      if (span.Overlaps(other)) return CheckApart(span, other);
    }
  }
  return absl::OkStatus();
}

Span RouteSpan(const Slot& slot, const void* data, int64_t tokens) {
  return {"route", data, RouteView::Bytes(slot, tokens), 8};
}

absl::StatusOr<Span> CheckRouteSize(const Slot& slot, Route route, int64_t tokens) {
  const Span span = RouteSpan(slot, route.data, tokens);
  if (route.bytes >= span.bytes) return span;
  return InvalidArgument("route has ", route.bytes, " bytes, but ", tokens, " tokens need ",
                         span.bytes);
}

Span ReceivingSpan(const Slot& slot) {
  return {"the rows that this slot receives", slot.Local(0), slot.areas.expert_output};
}

absl::Status CheckQuantization(const MoeOptions& options, const DispatchInput& input) {
  const DType dtype = input.quantize.dtype;
  if (dtype == DType{}) {
    if (input.quantize.power_of_two)
      return InvalidArgument("quantize has power_of_two, but no dtype");
    return CheckRow("tokens", input.tokens.hidden, input.tokens.dtype,
                    options.hidden * SizeOf(options.dtype))
        .status();
  }
  if (dtype != DType::kFloat8E4M3 && dtype != DType::kFloat8E4M3Fnuz) {
    return InvalidArgument("cannot quantize to ", DTypeName(dtype),
                           ", only to float8_e4m3fn or float8_e4m3fnuz");
  }
  if (input.tokens.dtype != DType::kBFloat16) {
    return InvalidArgument("cannot quantize tokens of ", DTypeName(input.tokens.dtype),
                           ", only of bfloat16");
  }
  if (input.scales != nullptr || input.scale_bytes != 0) {
    return InvalidArgument("quantizing makes the scales, so the call must give none");
  }
  MORI_RETURN_IF_ERROR(
      CheckRow("tokens", input.tokens.hidden, dtype, options.hidden * SizeOf(options.dtype))
          .status());
  const int64_t needed = ArrivingRowOf(input).scale_bytes;
  if (needed <= options.scale_bytes) return absl::OkStatus();
  return InvalidArgument("quantizing ", input.tokens.hidden,
                         " values needs a plan with scale_bytes of ", needed, ", but it has ",
                         options.scale_bytes);
}

absl::Status CheckScales(const MoeOptions& options, const DispatchInput& input) {
  MORI_RETURN_IF_ERROR(CheckRange("scale_bytes", input.scale_bytes, 0, options.scale_bytes));
  MORI_RETURN_IF_ERROR(CheckRange("scale_layout", static_cast<int>(input.scale_layout), 0, 1));
  if (input.scale_dtype != DType{} && MovedSizeOf(input.scale_dtype) == 0)
    return InvalidArgument("scale_dtype is ", DTypeName(input.scale_dtype));
  if (input.scales != nullptr && input.scale_bytes == 0) {
    return InvalidArgument("scales are given, but scale_bytes is 0");
  }
  if (input.scale_layout == ScaleLayout::kColumnMajor && input.scale_bytes % 4 != 0) {
    return InvalidArgument("scale_bytes is ", input.scale_bytes,
                           ", but column-major scales need a multiple of 4");
  }
  return absl::OkStatus();
}

absl::Status CheckExpertCapacity(const MoeOptions& options, int64_t rows) {
  MORI_RETURN_IF_ERROR(CheckRange("the call's expert_capacity", rows, 0, options.expert_capacity));
  if (rows % options.alignment == 0) return absl::OkStatus();
  return InvalidArgument("the call's expert_capacity is ", rows,
                         ", but must be a multiple of the alignment, ", options.alignment);
}

absl::Status CheckRouting(const PlanState& plan, const DispatchInput& input) {
  if (input.replay) {
    for (const auto& [name, data] : std::initializer_list<std::pair<const char*, const void*>>{
             {"expert_ids", input.expert_ids},
             {"weights", input.weights},
             {"placement", input.placement.data},
             {"load", input.load}}) {
      if (data != nullptr)
        return InvalidArgument("a replay follows its route, so it takes no ", name);
    }
    return absl::OkStatus();
  }
  if (input.tokens.count > 0 && input.id_dtype != DType::kInt32 &&
      input.id_dtype != DType::kInt64) {
    return InvalidArgument("id_dtype is ", DTypeName(input.id_dtype),
                           ", but must be int32 or int64");
  }
  const bool placed = input.placement.data != nullptr || input.placement.bytes != 0;
  return placed ? CheckPlacement(plan, input.placement) : absl::OkStatus();
}

absl::Status CheckWeighting(const MoeOptions& plan, const CombineOptions& options) {
  if (options.weights == nullptr) return absl::OkStatus();
  if (options.unweighted)
    return InvalidArgument("a combine cannot both be unweighted and have weights");
  if (plan.layout == MoeLayout::kExpert) return absl::OkStatus();
  return InvalidArgument(
      "in the token layout the experts apply the weights, so combine takes none");
}

}  // namespace

ArrivingRow ArrivingRowOf(const DispatchInput& input) {
  if (input.quantize.dtype != DType{})
    return {input.quantize.dtype, 4 * DivideUp<int64_t>(input.tokens.hidden, kScaleGroup)};
  if (input.scale_bytes == 0 || input.scale_dtype == DType{})
    return {input.tokens.dtype, input.scale_bytes};
  return {input.tokens.dtype, input.scale_bytes, input.scale_dtype};
}

bool IsInViews(const Slot& slot, const Rows& rows) {
  return rows.count > 0 && ReceivingSpan(slot).Overlaps({"", rows.data, 1});
}

absl::Status CheckPlacement(const PlanState& plan, Placement placement) {
  const int64_t bytes = PlacementBytes(plan.options, plan.ranks());
  if (placement.bytes < bytes)
    return InvalidArgument("placement has ", placement.bytes, " bytes, but needs ", bytes);
  return CheckPointer({"placement", placement.data, bytes, 8});
}

absl::Status CheckDispatch(const PlanState& plan, const Slot& slot, const DispatchInput& input,
                           Route route) {
  const int64_t tokens = input.tokens.count;
  MORI_RETURN_IF_ERROR(CheckRange("the number of tokens", tokens, 0, plan.options.max_tokens));
  MORI_RETURN_IF_ERROR(CheckQuantization(plan.options, input));
  MORI_RETURN_IF_ERROR(CheckScales(plan.options, input));
  MORI_RETURN_IF_ERROR(CheckRouting(plan, input));
  if (input.expert_capacity != 0)
    MORI_RETURN_IF_ERROR(CheckExpertCapacity(plan.options, input.expert_capacity));
  MORI_ASSIGN_OR_RETURN(const Span route_span, CheckRouteSize(slot, route, tokens));
  const Span load{"load", input.load, int64_t{8} * plan.options.num_experts, 8, true};
  MORI_RETURN_IF_ERROR(CheckSpans({route_span, load}, {ReceivingSpan(slot)}));
  MORI_RETURN_IF_ERROR(CheckApart(load, route_span));

  const int64_t cells = tokens * slot.top_k;
  const int id_bytes = SizeOf(input.id_dtype);
  return CheckSpans(
      {{"tokens", input.tokens.data, tokens * input.tokens.hidden * MovedSizeOf(input.tokens.dtype),
        input.quantize.dtype == DType{} ? 1 : 2},
       {"expert_ids", input.expert_ids, cells * id_bytes, id_bytes, input.replay},
       {"weights", input.weights, cells * 4, 4, true},
       {"scales", input.scales, tokens * input.scale_bytes,
        input.scale_layout == ScaleLayout::kColumnMajor ? 4 : 1},
       {"placement", input.placement.data, PlacementBytes(plan.options, plan.ranks()), 8, true}},
      {ReceivingSpan(slot), route_span, load});
}

absl::Status CheckCopyOut(const PlanState& plan, const DispatchArgs& args, const Received* out) {
  if (out == nullptr) return absl::OkStatus();
  const Slot& slot = args.slot;
  const int64_t rows = out->capacity;
  MORI_RETURN_IF_ERROR(
      CheckRange("out.capacity", rows, slot.bins.fixed_rows > 0 ? slot.capacity : 0, INT32_MAX));
  const int64_t labels = rows * slot.labels.value() * 4;
  const int64_t counts = int64_t{4} * plan.options.local_experts;
  return CheckSpans({{"out.count", out->count, 4, 4, true},
                     {"out.tokens", out->tokens, rows * args.row_bytes, 1, true},
                     {"out.scales", out->scales, rows * args.scales.row_bytes, 1, true},
                     {"out.expert_ids", out->expert_ids, labels, 4, true},
                     {"out.weights", out->weights, labels, 4, true},
                     {"out.source_ranks", out->source_ranks, rows * 4, 4, true},
                     {"out.source_indices", out->source_indices, rows * 4, 4, true},
                     {"out.expert_counts", out->expert_counts, counts, 4, true},
                     {"out.expert_offsets", out->expert_offsets, counts + 4, 4, true}},
                    {ReceivingSpan(slot), RouteSpan(slot, args.route.header, args.tokens)});
}

absl::Status CheckCombine(const PlanState& plan, const SlotState& state,
                          const CombineRequest& request) {
  const auto& [expert_output, route, out, options] = request;
  const Slot& slot = state.slot;
  MORI_RETURN_IF_ERROR(
      CheckRange("the number of rows in out", out.count, 0, plan.options.max_tokens));
  MORI_RETURN_IF_ERROR(
      CheckRange("the number of rows in expert_output", expert_output.count, 0, INT64_MAX));
  MORI_ASSIGN_OR_RETURN(const int64_t row_bytes,
                        CheckRow("out", out.hidden, out.dtype,
                                 plan.options.hidden * SizeOf(plan.options.combine_dtype)));
  if (!FitsFloat32(out.dtype)) return InvalidArgument("combine cannot sum ", DTypeName(out.dtype));
  if (expert_output.hidden != out.hidden || expert_output.dtype != out.dtype) {
    return InvalidArgument("a row of expert_output has ", expert_output.hidden, " elements of ",
                           DTypeName(expert_output.dtype), ", but one of out has ", out.hidden,
                           " of ", DTypeName(out.dtype));
  }
  MORI_RETURN_IF_ERROR(CheckWeighting(plan.options, options));
  MORI_ASSIGN_OR_RETURN(const Span route_span, CheckRouteSize(slot, route, out.count));

  const int64_t rows = Min<int64_t>(expert_output.count, slot.capacity);
  const int64_t cell_bytes = out.count * slot.top_k * 4;
  const WeightGradients gradients = options.weight_gradients.value_or(WeightGradients{});
  const bool no_gradients = !options.weight_gradients.has_value();
  const Span source{"expert_output", expert_output.data, rows * row_bytes, SizeOf(out.dtype)};
  const Span result{"out", out.data, out.count * row_bytes, SizeOf(out.dtype)};
  const Span weights{"weights", options.weights, cell_bytes, 4, true};
  const Span gradient_rows{"weight_gradients.rows", gradients.rows, rows * slot.labels.value() * 4,
                           4, no_gradients};
  const Span gradients_out{"weight_gradients.out", gradients.out, cell_bytes, 4, no_gradients};
  const Span buffer{"the slot's combine buffer", slot.Local(slot.areas.expert_output),
                    plan.layout.bytes - slot.areas.expert_output};
  MORI_RETURN_IF_ERROR(CheckPointer(source));
  MORI_RETURN_IF_ERROR(CheckSpans({route_span, weights, gradient_rows}, {buffer}));
  MORI_RETURN_IF_ERROR(CheckSpans({result, gradients_out}, {source, buffer, route_span, weights}));
  MORI_RETURN_IF_ERROR(CheckApart(result, gradients_out));
  if (source.data != buffer.data && source.Overlaps(buffer)) {
    return InvalidArgument(
        "expert_output is inside the slot's combine buffer, but not at its start");
  }
  if (source.data != buffer.data || !state.buffer_lent) return absl::OkStatus();
  MORI_RETURN_IF_ERROR(plan.communicator->Check());
  return InvalidArgument(
      "peers may read the combine buffer from a send until the slot's next dispatch, so this "
      "combine's expert_output must be in other memory");
}

}  // namespace mori::moe

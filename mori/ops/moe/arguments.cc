#include "mori/ops/moe/arguments.h"

#include <algorithm>

#include "mori/base/dtype_name.h"
#include "mori/base/status.h"

namespace mori::moe {
namespace {

struct Span {
  absl::string_view name;
  const void* data;
  int64_t bytes;
  int alignment = 1;
  bool optional = false;

  uintptr_t begin() const { return reinterpret_cast<uintptr_t>(data); }
  bool empty() const { return data == nullptr || bytes == 0; }
};

absl::Status CheckPointer(const Span& span) {
  if (span.data == nullptr && span.bytes > 0 && !span.optional) {
    return InvalidArgument(span.name, " is null, but must have ", span.bytes, " bytes");
  }
  if (span.empty() || span.begin() % span.alignment == 0) return absl::OkStatus();
  return InvalidArgument(span.name, " must be aligned to ", span.alignment, " bytes");
}

absl::Status CheckApart(const Span& a, const Span& b) {
  if (a.empty() || b.empty() || a.begin() >= b.begin() + b.bytes ||
      b.begin() >= a.begin() + a.bytes) {
    return absl::OkStatus();
  }
  return InvalidArgument(a.name, " must not overlap ", b.name);
}

// The bytes of a row, if they fit in those of the plan's.
absl::StatusOr<int64_t> CheckRow(absl::string_view name, int64_t hidden, DType dtype,
                                 int64_t limit) {
  if (SizeOf(dtype) == 0) return InvalidArgument("the dtype of ", name, " is ", DTypeName(dtype));
  if (hidden >= 1 && hidden <= limit / SizeOf(dtype)) return hidden * SizeOf(dtype);
  return InvalidArgument("a row of ", name, " has ", hidden, " elements of ", DTypeName(dtype),
                         ", but must have from 1 to ", limit / SizeOf(dtype), " to fit the plan");
}

absl::StatusOr<Span> CheckRouteSize(const Slot& slot, Route route, int64_t tokens) {
  const Span span{"route", route.data, RouteBytes(tokens, slot.top_k, slot.context.size), 8};
  if (route.bytes < span.bytes) {
    return InvalidArgument("route has ", route.bytes, " bytes, but ", tokens, " tokens need ",
                           span.bytes);
  }
  MORI_RETURN_IF_ERROR(CheckPointer(span));
  return span;
}

}  // namespace

int64_t RouteBytes(int64_t tokens, int top_k, int ranks) {
  return RouteView::HopsOffset(ranks) + tokens * top_k * int64_t{sizeof(Hop)};
}

absl::Status CheckDispatch(const MoeOptions& options, const Slot& slot, const DispatchInput& input,
                           Route route, const Received* out) {
  const int64_t tokens = input.tokens.count;
  MORI_RETURN_IF_ERROR(CheckRange("the number of tokens", tokens, 0, options.max_tokens));
  MORI_RETURN_IF_ERROR(CheckRange("scale_bytes", input.scale_bytes, 0, options.scale_bytes));
  MORI_ASSIGN_OR_RETURN(const int64_t row_bytes,
                        CheckRow("tokens", input.tokens.hidden, input.tokens.dtype,
                                 options.hidden * SizeOf(options.dtype)));
  if (tokens > 0 && input.id_dtype != DType::kInt32 && input.id_dtype != DType::kInt64) {
    return InvalidArgument("id_dtype is ", DTypeName(input.id_dtype),
                           ", but must be int32 or int64");
  }
  if (input.scales != nullptr && input.scale_bytes == 0) {
    return InvalidArgument("scales are given, but scale_bytes is 0");
  }
  MORI_ASSIGN_OR_RETURN(const Span route_span, CheckRouteSize(slot, route, tokens));
  const Span receiving{"the rows that this slot receives", slot.region.At(slot.context.rank, 0),
                       slot.layout.expert_output};
  MORI_RETURN_IF_ERROR(CheckApart(route_span, receiving));

  const int64_t cells = tokens * slot.top_k;
  const int id_bytes = SizeOf(input.id_dtype);
  for (const Span& span : {Span{"tokens", input.tokens.data, tokens * row_bytes},
                           Span{"expert_ids", input.expert_ids, cells * id_bytes, id_bytes},
                           Span{"weights", input.weights, cells * 4, 4, true},
                           Span{"scales", input.scales, tokens * input.scale_bytes}}) {
    MORI_RETURN_IF_ERROR(CheckPointer(span));
    MORI_RETURN_IF_ERROR(CheckApart(span, receiving));
    MORI_RETURN_IF_ERROR(CheckApart(span, route_span));
  }
  if (out == nullptr) return absl::OkStatus();

  const int64_t rows = out->capacity;
  MORI_RETURN_IF_ERROR(CheckRange("out.capacity", rows, 0, INT32_MAX));
  for (Span span :
       {Span{"out.count", out->count, 4, 4}, Span{"out.tokens", out->tokens, rows * row_bytes},
        Span{"out.scales", out->scales, rows * input.scale_bytes},
        Span{"out.expert_ids", out->expert_ids, rows * slot.top_k * 4, 4},
        Span{"out.weights", out->weights, rows * slot.top_k * 4, 4},
        Span{"out.source_ranks", out->source_ranks, rows * 4, 4},
        Span{"out.source_indices", out->source_indices, rows * 4, 4}}) {
    span.optional = true;
    MORI_RETURN_IF_ERROR(CheckPointer(span));
    MORI_RETURN_IF_ERROR(CheckApart(span, receiving));
    MORI_RETURN_IF_ERROR(CheckApart(span, route_span));
  }
  return absl::OkStatus();
}

absl::Status CheckCombine(const MoeOptions& options, const Slot& slot, Rows expert_output,
                          Route route, MutableRows out) {
  MORI_RETURN_IF_ERROR(CheckRange("the number of rows in out", out.count, 0, options.max_tokens));
  MORI_RETURN_IF_ERROR(
      CheckRange("the number of rows in expert_output", expert_output.count, 0, INT64_MAX));
  MORI_ASSIGN_OR_RETURN(
      const int64_t row_bytes,
      CheckRow("out", out.hidden, out.dtype, options.hidden * SizeOf(options.combine_dtype)));
  if (!IsFloat(out.dtype)) return InvalidArgument("combine cannot sum ", DTypeName(out.dtype));
  if (expert_output.hidden != out.hidden || expert_output.dtype != out.dtype) {
    return InvalidArgument("a row of expert_output has ", expert_output.hidden, " elements of ",
                           DTypeName(expert_output.dtype), ", but one of out has ", out.hidden,
                           " of ", DTypeName(out.dtype));
  }
  MORI_ASSIGN_OR_RETURN(const Span route_span, CheckRouteSize(slot, route, out.count));
  const Span source{"expert_output", expert_output.data,
                    Min<int64_t>(expert_output.count, slot.capacity) * row_bytes,
                    SizeOf(out.dtype)};
  const Span result{"out", out.data, out.count * row_bytes, SizeOf(out.dtype)};
  const Span buffer{"the slot's combine buffer",
                    slot.region.At(slot.context.rank, slot.layout.expert_output),
                    slot.layout.bytes - slot.layout.expert_output};
  MORI_RETURN_IF_ERROR(CheckPointer(source));
  MORI_RETURN_IF_ERROR(CheckPointer(result));
  for (const Span& other : {source, buffer, route_span})
    MORI_RETURN_IF_ERROR(CheckApart(result, other));
  MORI_RETURN_IF_ERROR(CheckApart(route_span, buffer));
  if (source.data == buffer.data || CheckApart(source, buffer).ok()) return absl::OkStatus();
  return InvalidArgument("expert_output is inside the slot's combine buffer, but not at its start");
}

}  // namespace mori::moe

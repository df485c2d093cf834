#include "mori/ops/collectives/arguments.h"

#include <algorithm>

#include "mori/base/dtype_name.h"
#include "mori/base/status.h"
#include "mori/channel/opaque_dtype.h"

namespace mori::collectives {
namespace {

constexpr int64_t kMostBytes = int64_t{1} << 48;

int64_t AddressOf(const void* data) { return reinterpret_cast<intptr_t>(data); }

absl::StatusOr<int64_t> BytesOfNamed(absl::string_view name, int64_t count, DType dtype) {
  if (MovedSizeOf(dtype) == 0)
    return InvalidArgument("dtype is ", static_cast<int>(dtype), ", which is no element type");
  MORI_RETURN_IF_ERROR(CheckRange(name, count, 0, kMostBytes / MovedSizeOf(dtype)));
  return count * MovedSizeOf(dtype);
}

}  // namespace

absl::StatusOr<int64_t> BytesOfCount(int64_t count, DType dtype) {
  return BytesOfNamed("count", count, dtype);
}

absl::StatusOr<Reduction> ReductionOf(DType dtype, ReduceOp op, int ranks) {
  if (!IsReducible(dtype)) {
    return InvalidArgument("dtype is ", MovedDTypeName(dtype),
                           ", but a reduction takes float16, bfloat16, float32, float64, int32 or "
                           "int64");
  }
  if (op < ReduceOp::kSum || op > ReduceOp::kAvg)
    return InvalidArgument("op is ", static_cast<int>(op), ", which is no reduction");
  return Reduction{dtype, op, op == ReduceOp::kAvg ? ranks : 1};
}

absl::Status CheckNotNull(const char* name, BufferArgument buffer) {
  if (buffer.data != nullptr || buffer.bytes == 0) return absl::OkStatus();
  return InvalidArgument(name, " is null, but must hold ", buffer.bytes, " bytes");
}

absl::Status CheckBuffers(BufferArgument input, BufferArgument output, bool in_place,
                          const char* rule) {
  MORI_RETURN_IF_ERROR(CheckNotNull("input", input));
  MORI_RETURN_IF_ERROR(CheckNotNull("output", output));
  const int64_t apart = AddressOf(output.data) - AddressOf(input.data);
  if (in_place || apart >= input.bytes || -apart >= output.bytes) return absl::OkStatus();
  return InvalidArgument("input and output overlap: ", rule);
}

absl::StatusOr<std::vector<Range>> RangesOf(const char* name, const Portions& portions, DType dtype,
                                            int ranks) {
  const auto wrong_length = [&](const char* field, size_t length) {
    return InvalidArgument(name, ".", field, " has ", length, " entries, but there are ", ranks,
                           " ranks");
  };
  if (std::ssize(portions.counts) != ranks) return wrong_length("counts", portions.counts.size());
  if (!portions.offsets.empty() && std::ssize(portions.offsets) != ranks)
    return wrong_length("offsets", portions.offsets.size());
  const auto bytes_of = [&](const char* field, std::span<const int64_t> values, int rank) {
    absl::StatusOr<int64_t> bytes = BytesOfCount(values[rank], dtype);
    if (bytes.ok()) return bytes;
    return BytesOfNamed(absl::StrCat(name, ".", field, "[", rank, "]"), values[rank], dtype);
  };
  std::vector<Range> ranges(ranks);
  int64_t at = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    MORI_ASSIGN_OR_RETURN(const int64_t bytes, bytes_of("counts", portions.counts, rank));
    // The offset of an empty portion means nothing.
    if (bytes == 0) continue;
    if (!portions.offsets.empty()) {
      MORI_ASSIGN_OR_RETURN(at, bytes_of("offsets", portions.offsets, rank));
    }
    ranges[rank] = {at, at + bytes};
    at += bytes;
  }
  return ranges;
}

absl::Status CheckApart(const void* input, const std::vector<Range>& sent, const void* output,
                        const std::vector<Range>& received) {
  struct Span {
    Range addresses;
    int rank;
    bool written;
  };
  std::vector<Span> spans;
  for (const bool written : {false, true}) {
    const int64_t base = AddressOf(written ? output : input);
    for (int rank = 0; const Range& range : written ? received : sent) {
      MORI_RETURN_IF_ERROR(
          CheckNotNull(written ? "output" : "input", {written ? output : input, range.end}));
      if (range.size() > 0)
        spans.push_back({{base + range.begin, base + range.end}, rank, written});
      ++rank;
    }
  }
  std::ranges::stable_sort(spans, {}, [](const Span& span) { return span.addresses.begin; });
  const auto describe = [](const Span& span) {
    return absl::StrCat(span.written ? "received from rank " : "sent to rank ", span.rank);
  };
  const Span* furthest[2] = {};  // the read span and the written span that end last so far
  for (const Span& span : spans) {
    for (const Span* other : furthest) {
      if (other != nullptr && (span.written || other->written) &&
          span.addresses.begin < other->addresses.end) {
        return InvalidArgument("the portion ", describe(*other), " overlaps that ", describe(span));
      }
    }
    const Span*& own = furthest[span.written ? 1 : 0];
    if (own == nullptr || own->addresses.end < span.addresses.end) own = &span;
  }
  return absl::OkStatus();
}

}  // namespace mori::collectives

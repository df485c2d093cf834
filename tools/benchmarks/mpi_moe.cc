#include "tools/benchmarks/mpi_moe.h"

#include <algorithm>
#include <numeric>

#include "mori/base/status.h"
#include "mori/kernels/cpu_lane.h"
#include "mori/kernels/cpu_rows.h"

namespace mori::bench {
namespace {

using Array = MoeWorkload::Array;
constexpr Array kArrays[] = {Array::kTokens, Array::kScales, Array::kWeights, Array::kIds};
constexpr int kMaxTopK = 32;

}  // namespace

absl::Status MpiMoe::CheckShape(const MoeOptions& shape, const MoeWire& wire) {
  if (shape.layout == MoeLayout::kToken && wire.quantize.dtype == DType{} &&
      wire.scale_layout == ScaleLayout::kRowMajor) {
    return absl::OkStatus();
  }
  return InvalidArgument(
      "MPI is compared only in the token layout, with scales in rows and no quantization");
}

MpiMoe::MpiMoe(const OpenMpi& mpi, const MoePlan& plan, const MoeWorkload& workload, int rank,
               int ranks, const DispatchInput& input, const void* expert_output, char* out)
    : mpi_(mpi),
      workload_(workload),
      shape_(plan.options()),
      rank_(rank),
      input_(input),
      expert_output_(static_cast<const char*>(expert_output)),
      out_(out),
      destinations_(shape_.max_tokens * shape_.top_k),
      destination_counts_(shape_.max_tokens),
      sent_{std::vector<int>(ranks), std::vector<int>(ranks)},
      received_(sent_) {
  for (int r = 0; r < ranks; ++r) owners_.resize(plan.ExpertsOf(r).end, r);
}

absl::Status MpiMoe::Prepare(Harness& harness) {
  for (const Array array : kArrays) {
    Buffers& buffers = arrays_.emplace_back(Buffers{workload_.ArrivingRowBytes(array)});
    MORI_ASSIGN_OR_RETURN(buffers.packed, harness.Allocate(workload_.sent() * buffers.row_bytes));
    MORI_ASSIGN_OR_RETURN(buffers.received, harness.Allocate(workload_.ArrivingBytes(array)));
  }
  MORI_ASSIGN_OR_RETURN(
      returned_, harness.Allocate(workload_.sent() * shape_.hidden * SizeOf(shape_.combine_dtype)));
  return absl::OkStatus();
}

absl::Status MpiMoe::Route() {
  const auto* ids = static_cast<const int64_t*>(input_.expert_ids);
  std::ranges::fill(sent_.rows, 0);
  for (int64_t token = 0; token < shape_.max_tokens; ++token) {
    Destination* const first = &destinations_[token * shape_.top_k];
    Destination* end = first;
    for (int k = 0; k < shape_.top_k; ++k) {
      const int owner = owners_[ids[token * shape_.top_k + k]];
      if (std::ranges::find(first, end, owner, &Destination::rank) == end)
        *end++ = {owner, sent_.rows[owner]++};
    }
    destination_counts_[token] = static_cast<int>(end - first);
  }
  MORI_RETURN_IF_ERROR(mpi_.AllToAll(sent_.rows.data(), received_.rows.data()));
  for (Counts* counts : {&sent_, &received_}) {
    std::exclusive_scan(counts->rows.begin(), counts->rows.end(), counts->first.begin(), 0);
    if (bypassed_ >= 0) counts->rows[bypassed_] = 0;
  }
  return absl::OkStatus();
}

absl::Status MpiMoe::Dispatch() {
  const CpuRows& rows = SupportedCpuRows().front();
  const auto* ids = static_cast<const int64_t*>(input_.expert_ids);
  const bool streaming = workload_.sent() * arrays_[0].row_bytes > kStreamingBytes;
  for (int64_t token = 0; token < shape_.max_tokens; ++token) {
    int32_t narrow_ids[kMaxTopK];
    std::copy_n(ids + token * shape_.top_k, shape_.top_k, narrow_ids);
    const void* const sources[] = {input_.tokens.data, input_.scales, input_.weights, narrow_ids};
    for (int a = 0; Buffers& array : arrays_) {
      void* to[kMaxTopK];
      for (int i = 0; i < destination_counts_[token]; ++i) {
        const auto [rank, row] = destinations_[token * shape_.top_k + i];
        to[i] = rank == bypassed_ ? array.received + (received_.first[rank] + row) * array.row_bytes
                                  : array.packed + (sent_.first[rank] + row) * array.row_bytes;
      }
      const int64_t at = sources[a] == narrow_ids ? 0 : token * array.row_bytes;
      rows.copy_to_many(to, destination_counts_[token], static_cast<const char*>(sources[a]) + at,
                        array.row_bytes, streaming && a == 0);
      ++a;
    }
  }
  CpuLane::FlushWrites();
  for (Buffers& array : arrays_) {
    if (array.row_bytes == 0) continue;
    MORI_RETURN_IF_ERROR(mpi_.AllToAllV(
        {array.packed, sent_.rows.data(), sent_.first.data()},
        {array.received, received_.rows.data(), received_.first.data()}, array.row_bytes));
  }
  return absl::OkStatus();
}

absl::Status MpiMoe::Combine() {
  const int64_t bytes = shape_.hidden * SizeOf(shape_.combine_dtype);
  MORI_RETURN_IF_ERROR(mpi_.AllToAllV(
      {const_cast<char*>(expert_output_), received_.rows.data(), received_.first.data()},
      {returned_, sent_.rows.data(), sent_.first.data()}, bytes));
  const CpuRows& rows = SupportedCpuRows().front();
  for (int64_t token = 0; token < shape_.max_tokens; ++token) {
    const void* from[kMaxTopK];
    for (int i = 0; i < destination_counts_[token]; ++i) {
      const auto [rank, row] = destinations_[token * shape_.top_k + i];
      from[i] = rank == bypassed_ ? expert_output_ + (received_.first[rank] + row) * bytes
                                  : returned_ + (sent_.first[rank] + row) * bytes;
    }
    rows.sum_from_many(shape_.combine_dtype, out_ + token * bytes, from, destination_counts_[token],
                       bytes, shape_.max_tokens * bytes > kStreamingBytes);
  }
  CpuLane::FlushWrites();
  return absl::OkStatus();
}

absl::Status MpiMoe::RoundTrip(bool bypass) {
  bypassed_ = bypass ? rank_ : -1;
  MORI_RETURN_IF_ERROR(Route());
  MORI_RETURN_IF_ERROR(Dispatch());
  return Combine();
}

bool MpiMoe::HasReceived() const {
  return std::ranges::all_of(kArrays, [&](Array array) {
    return workload_.HasArrived(array, {arrays_[static_cast<int>(array)].received,
                                        static_cast<size_t>(workload_.ArrivingBytes(array))});
  });
}

}  // namespace mori::bench

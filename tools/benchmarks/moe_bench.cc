#include "tools/benchmarks/moe_bench.h"

#include <cstring>
#include <numeric>

#include "mori/base/dtype_name.h"
#include "mori/base/status.h"
#include "tools/benchmarks/harness.h"
#include "tools/benchmarks/moe_workload.h"

namespace mori::bench {
namespace {

using Array = MoeWorkload::Array;

// One rank's buffers, and the calls that are timed.
class MoeBench {
 public:
  MoeBench(Harness& harness, MoePlan& plan)
      : harness_(harness),
        plan_(plan),
        shape_(plan.options()),
        workload_(plan, harness.communicator().rank(), harness.communicator().size()) {}

  absl::Status Prepare() {
    input_ = {.tokens = {nullptr, shape_.max_tokens, shape_.hidden, shape_.dtype},
              .id_dtype = DType::kInt64,
              .scale_bytes = shape_.scale_bytes};
    MORI_ASSIGN_OR_RETURN(input_.tokens.data, Upload<char>(workload_.Input(Array::kTokens)));
    MORI_ASSIGN_OR_RETURN(input_.scales, Upload<char>(workload_.Input(Array::kScales)));
    MORI_ASSIGN_OR_RETURN(input_.expert_ids, Upload(workload_.expert_ids()));
    MORI_ASSIGN_OR_RETURN(const void* weights, Upload<char>(workload_.Input(Array::kWeights)));
    input_.weights = static_cast<const float*>(weights);
    MORI_ASSIGN_OR_RETURN(ordinary_, Upload<char>(workload_.ExpertOutput()));
    route_.bytes = plan_.RouteBytes(shape_.max_tokens);
    MORI_ASSIGN_OR_RETURN(route_.data, harness_.Allocate(route_.bytes));
    MORI_ASSIGN_OR_RETURN(out_, harness_.Allocate(shape_.max_tokens * CombineRowBytes()));
    combined_ = workload_.Combined();
    return absl::OkStatus();
  }

  absl::Status Dispatch(StreamHandle stream) {
    MORI_ASSIGN_OR_RETURN(received_, plan_.Dispatch(input_, route_, {stream}));
    return absl::OkStatus();
  }

  absl::Status Combine(bool from_ordinary, StreamHandle stream) {
    return plan_.Combine({from_ordinary ? ordinary_ : plan_.CombineBuffer(), workload_.received(),
                          shape_.hidden, shape_.combine_dtype},
                         route_, {out_, shape_.max_tokens, shape_.hidden, shape_.combine_dtype},
                         {stream});
  }

  // Checks both ways to combine, each into a cleared output, and leaves the plan's buffer full.
  absl::Status RunChecked() {
    MORI_RETURN_IF_ERROR(harness_.communicator().HostBarrier());
    MORI_RETURN_IF_ERROR(Dispatch(harness_.stream()));
    for (const bool from_ordinary : {true, false}) {
      const std::vector<char> zeros(combined_.size());
      MORI_RETURN_IF_ERROR(harness_.Copy(out_, zeros.data(), std::ssize(zeros)));
      if (!from_ordinary) {
        MORI_RETURN_IF_ERROR(harness_.Copy(plan_.CombineBuffer(), ordinary_,
                                           workload_.received() * CombineRowBytes()));
      }
      MORI_RETURN_IF_ERROR(harness_.communicator().HostBarrier());
      MORI_RETURN_IF_ERROR(Combine(from_ordinary, harness_.stream()));
      MORI_RETURN_IF_ERROR(CheckResults());
    }
    return absl::OkStatus();
  }

  absl::Status CheckResults() {
    const std::vector count{static_cast<int32_t>(workload_.received())};
    MORI_RETURN_IF_ERROR(Compare("count", received_.count, count));
    MORI_RETURN_IF_ERROR(Compare("tokens", received_.tokens, workload_.Arrived(Array::kTokens)));
    MORI_RETURN_IF_ERROR(Compare("scales", received_.scales, workload_.Arrived(Array::kScales)));
    MORI_RETURN_IF_ERROR(Compare("weights", received_.weights, workload_.Arrived(Array::kWeights)));
    MORI_RETURN_IF_ERROR(Compare("ids", received_.expert_ids, workload_.ArrivedIds()));
    return Compare("sums", out_, combined_);
  }

  // Each input read once and each output written once, by this rank. Ids go in as 8 bytes and come
  // out as 4, weights are 4 bytes, and a received row also gets its source rank and index.
  int64_t DispatchBytes() const {
    const int64_t row = shape_.hidden * SizeOf(shape_.dtype) + shape_.scale_bytes;
    return shape_.max_tokens * (row + int64_t{12} * shape_.top_k) +
           workload_.sent() * (row + int64_t{8} * shape_.top_k + 8);
  }
  int64_t CombineBytes() const {
    return (workload_.sent() + shape_.max_tokens) * CombineRowBytes();
  }

 private:
  int64_t CombineRowBytes() const { return shape_.hidden * SizeOf(shape_.combine_dtype); }

  template <class T>
  absl::StatusOr<const void*> Upload(std::span<const T> values) {
    MORI_ASSIGN_OR_RETURN(char* data, harness_.Allocate(values.size_bytes()));
    MORI_RETURN_IF_ERROR(harness_.Copy(data, values.data(), values.size_bytes()));
    return data;
  }

  template <class T>
  absl::Status Compare(absl::string_view what, const void* data, const std::vector<T>& expected) {
    std::vector<T> actual(expected.size());
    MORI_RETURN_IF_ERROR(harness_.Copy(actual.data(), data, actual.size() * sizeof(T)));
    if (actual == expected) return absl::OkStatus();
    return absl::DataLossError(
        absl::StrCat("rank ", harness_.communicator().rank(), " got the wrong ", what));
  }

  Harness& harness_;
  MoePlan& plan_;
  const MoeOptions& shape_;
  MoeWorkload workload_;
  DispatchInput input_;
  Route route_;
  Received received_;
  const void* ordinary_ = nullptr;
  char* out_ = nullptr;
  std::vector<char> combined_;
};

int DefaultSteps(const MoeOptions& shape, DeviceKind kind) {
  if (shape.max_tokens <= 1000) return 100;
  return kind == DeviceKind::kCpu ? 3 : 10;
}

absl::StatusOr<std::vector<Measurement>> Measure(Harness& harness, MoeBench& bench, int blocks,
                                                 int steps, int repeats) {
  const Step dispatch = [&](StreamHandle stream) { return bench.Dispatch(stream); };
  const Step combine = [&](StreamHandle stream) { return bench.Combine(false, stream); };
  const Step ordinary = [&](StreamHandle stream) { return bench.Combine(true, stream); };
  const Step round_trip = [&](StreamHandle stream) {
    MORI_RETURN_IF_ERROR(dispatch(stream));
    return combine(stream);
  };
  std::vector<Step> kinds = {round_trip, dispatch, combine, ordinary};
  std::vector<int64_t> totals;
  for (const int64_t bytes : {bench.DispatchBytes() + bench.CombineBytes(), bench.DispatchBytes(),
                              bench.CombineBytes()}) {
    MORI_ASSIGN_OR_RETURN(kinds.emplace_back(), harness.Floor(bytes, blocks));
    MORI_ASSIGN_OR_RETURN(const std::vector<int64_t> all, harness.Gather(bytes));
    totals.push_back(std::reduce(all.begin(), all.end()));
  }
  MORI_RETURN_IF_ERROR(bench.RunChecked());
  MORI_ASSIGN_OR_RETURN(const std::vector<double> us, harness.Time(kinds, steps, repeats));
  MORI_RETURN_IF_ERROR(bench.CheckResults());
  return std::vector<Measurement>{{"moe", totals[0], us[0], us[4]},
                                  {"dispatch", totals[1], us[1], us[5]},
                                  {"combine", totals[2], us[2], us[6]},
                                  {"combine_ordinary", totals[2], us[3], us[6]}};
}

}  // namespace

absl::Status CheckMoeBench(const MoeBenchOptions& options, int ranks) {
  MORI_RETURN_IF_ERROR(MoePlan::SlotBytes(options.plan, ranks).status());
  MORI_RETURN_IF_ERROR(CheckRange("top_k", options.plan.top_k, 1, options.plan.num_experts));
  MORI_RETURN_IF_ERROR(CheckRange("steps", options.steps, 0, 100'000));
  return CheckRange("repeats", options.repeats, 1, 100'000);
}

absl::StatusOr<Report> RunMoeBench(Communicator& communicator, const MoeBenchOptions& options) {
  MORI_RETURN_IF_ERROR(CheckMoeBench(options, communicator.size()));
  MORI_ASSIGN_OR_RETURN(MoePlan plan, MoePlan::Create(communicator, options.plan));
  MORI_ASSIGN_OR_RETURN(const int64_t slot_bytes,
                        MoePlan::SlotBytes(options.plan, communicator.size()));
  MORI_ASSIGN_OR_RETURN(Harness harness, Harness::Create(communicator));
  MoeBench bench(harness, plan);
  MORI_RETURN_IF_ERROR(bench.Prepare());

  const MoeOptions& shape = plan.options();
  const DeviceInfo& device = communicator.device().info();
  const int steps = options.steps > 0 ? options.steps : DefaultSteps(shape, device.kind);
  MORI_ASSIGN_OR_RETURN(std::vector<Measurement> measurements,
                        Measure(harness, bench, shape.blocks, steps, options.repeats));
  MORI_RETURN_IF_ERROR(communicator.HostBarrier());  // every rank's results were right
  return Report{.device = std::string(DeviceKindName(device.kind)),
                .model = device.model,
                .ranks = communicator.size(),
                .numbers = {{"tokens", shape.max_tokens},
                            {"hidden", shape.hidden},
                            {"experts", shape.num_experts},
                            {"top_k", shape.top_k},
                            {"scale_bytes", shape.scale_bytes},
                            {"blocks", shape.blocks},
                            {"slot_bytes", slot_bytes}},
                .words = {{"dtype", DTypeName(shape.dtype)},
                          {"combine_dtype", DTypeName(shape.combine_dtype)}},
                .measurements = std::move(measurements)};
}

}  // namespace mori::bench

#include "tools/benchmarks/moe_bench.h"

#include "mori/base/dtype_name.h"
#include "mori/base/status.h"
#include "tools/benchmarks/mpi_moe.h"
#include "tools/benchmarks/network_meter.h"

namespace mori::bench {
namespace {

using Array = MoeWorkload::Array;

// One rank's buffers, and the calls that are timed.
class MoeBench {
 public:
  MoeBench(Harness& harness, MoePlan& plan, const MoeWire& wire)
      : harness_(harness),
        plan_(plan),
        shape_(plan.options()),
        workload_(plan, wire, harness.communicator().rank(), harness.communicator().size(),
                  harness.nodes()),
        input_{.tokens = {nullptr, shape_.max_tokens, shape_.hidden,
                          wire.quantize.dtype == DType{} ? shape_.dtype : DType::kBFloat16},
               .id_dtype = DType::kInt64,
               .scale_bytes = workload_.InputRowBytes(Array::kScales),
               .quantize = wire.quantize,
               .scale_layout = wire.scale_layout} {}

  absl::Status Prepare() {
    MORI_ASSIGN_OR_RETURN(input_.tokens.data, Upload(workload_.Input(Array::kTokens)));
    MORI_ASSIGN_OR_RETURN(input_.scales, Upload(workload_.Input(Array::kScales)));
    MORI_ASSIGN_OR_RETURN(input_.expert_ids, Upload(workload_.Input(Array::kIds)));
    MORI_ASSIGN_OR_RETURN(const void* weights, Upload(workload_.Input(Array::kWeights)));
    input_.weights = static_cast<const float*>(weights);
    MORI_ASSIGN_OR_RETURN(ordinary_, Upload(workload_.ExpertOutput()));
    route_.bytes = plan_.RouteBytes(shape_.max_tokens);
    MORI_ASSIGN_OR_RETURN(route_.data, harness_.Allocate(route_.bytes));
    MORI_ASSIGN_OR_RETURN(out_, harness_.Allocate(shape_.max_tokens * CombineRowBytes()));
    combined_ = workload_.Combined(/*by_node=*/true);
    return absl::OkStatus();
  }

  absl::Status Dispatch(StreamHandle stream) {
    MORI_ASSIGN_OR_RETURN(received_, plan_.Dispatch(input_, route_, {stream}));
    return absl::OkStatus();
  }

  absl::Status Combine(bool from_ordinary, StreamHandle stream) {
    return plan_.Combine(ExpertOutput(from_ordinary), route_, Out(), {stream});
  }

  absl::Status SplitRoundTrip(StreamHandle stream) {
    MORI_RETURN_IF_ERROR(plan_.DispatchSend(input_, route_, {stream}));
    MORI_RETURN_IF_ERROR(plan_.DispatchReceive({stream}).status());
    MORI_RETURN_IF_ERROR(plan_.CombineSend(ExpertOutput(false), route_, Out(), {stream}));
    return plan_.CombineReceive({stream});
  }

  // Checks each way to call, into cleared outputs, and leaves the plan's buffer full.
  absl::Status RunChecked() {
    const StreamHandle stream = harness_.stream();
    MORI_RETURN_IF_ERROR(harness_.communicator().HostBarrier());
    MORI_RETURN_IF_ERROR(Dispatch(stream));
    MORI_RETURN_IF_ERROR(CheckReceived());
    MORI_RETURN_IF_ERROR(CheckSums([&] { return Combine(true, stream); }));
    MORI_RETURN_IF_ERROR(
        harness_.Copy(plan_.CombineBuffer(), ordinary_, workload_.received() * CombineRowBytes()));
    MORI_RETURN_IF_ERROR(CheckSums([&] { return Combine(false, stream); }));
    if (!shape_.split) return absl::OkStatus();
    MORI_RETURN_IF_ERROR(Clear(received_.tokens, workload_.ArrivingBytes(Array::kTokens)));
    MORI_RETURN_IF_ERROR(CheckSums([&] { return SplitRoundTrip(stream); }));
    return CheckReceived();
  }

  // A step that makes the round trip through MPI. Its results are checked once, here.
  absl::StatusOr<Step> ThroughMpi(const OpenMpi& mpi, bool bypass) {
    const Communicator& communicator = harness_.communicator();
    const auto peer = std::make_shared<MpiMoe>(mpi, plan_, workload_, communicator.rank(),
                                               communicator.size(), input_, ordinary_, out_);
    MORI_RETURN_IF_ERROR(peer->Prepare(harness_));
    std::vector<char> own = std::exchange(combined_, workload_.Combined(/*by_node=*/false));
    MORI_RETURN_IF_ERROR(CheckSums([&] { return peer->RoundTrip(bypass); }));
    combined_ = std::move(own);
    if (!peer->HasReceived()) return harness_.Wrong("rows from MPI");
    return Step([peer, bypass](StreamHandle) { return peer->RoundTrip(bypass); });
  }

  absl::Status CheckReceived() {
    int32_t count = 0;
    MORI_RETURN_IF_ERROR(harness_.Copy(&count, received_.count, sizeof(count)));
    if (count != workload_.received()) return harness_.Wrong("count");
    for (const auto& [name, array, data] :
         std::initializer_list<std::tuple<const char*, Array, const void*>>{
             {"tokens", Array::kTokens, received_.tokens},
             {"scales", Array::kScales, received_.scales},
             {"weights", Array::kWeights, received_.weights},
             {"ids", Array::kIds, received_.expert_ids}}) {
      MORI_ASSIGN_OR_RETURN(const std::vector<char> bytes,
                            Download(data, workload_.ArrivingBytes(array)));
      if (!workload_.HasArrived(array, bytes)) return harness_.Wrong(name);
    }
    return absl::OkStatus();
  }

  // The last step that was timed may have been MPI's, which rounds differently between nodes, so
  // this combines again before it checks.
  absl::Status CheckCombinedAgain() {
    return CheckSums([&] { return Combine(false, harness_.stream()); });
  }

  absl::Status CheckCombined() {
    MORI_ASSIGN_OR_RETURN(const std::vector<char> sums, Download(out_, std::ssize(combined_)));
    return sums == combined_ ? absl::OkStatus() : harness_.Wrong("sums");
  }

  // The bytes that this rank's dispatch moves, with each input read once and each output written
  // once. A received row also gets its source rank and index. Padding, counts, routes and the
  // weights that combine reads do not count.
  int64_t DispatchBytes() const {
    int64_t bytes = workload_.sent() * 8;
    for (const Array array : {Array::kTokens, Array::kScales, Array::kWeights, Array::kIds}) {
      bytes += shape_.max_tokens * workload_.InputRowBytes(array) +
               workload_.sent() * workload_.ArrivingRowBytes(array);
    }
    return bytes;
  }
  int64_t CombineBytes() const {
    return (workload_.sent() + shape_.max_tokens) * CombineRowBytes();
  }
  // Collective. What must cross in a round trip, a dispatch and a combine: a row out and a row
  // back, for each token and each other node that it goes to.
  absl::StatusOr<std::vector<int64_t>> LeastNetworkBytes() const {
    MORI_ASSIGN_OR_RETURN(const int64_t rows, harness_.Total(workload_.crossings()));
    const int64_t out = rows * (workload_.ArrivingRowBytes(Array::kTokens) +
                                workload_.ArrivingRowBytes(Array::kScales));
    const int64_t back = rows * CombineRowBytes();
    return std::vector{out + back, out, back};
  }

 private:
  int64_t CombineRowBytes() const { return shape_.hidden * SizeOf(shape_.combine_dtype); }
  Rows ExpertOutput(bool ordinary) const {
    return {ordinary ? ordinary_ : plan_.CombineBuffer(), workload_.received(), shape_.hidden,
            shape_.combine_dtype};
  }
  MutableRows Out() const { return {out_, shape_.max_tokens, shape_.hidden, shape_.combine_dtype}; }

  absl::Status CheckSums(absl::FunctionRef<absl::Status()> combine) {
    MORI_RETURN_IF_ERROR(Clear(out_, std::ssize(combined_)));
    MORI_RETURN_IF_ERROR(harness_.communicator().HostBarrier());
    MORI_RETURN_IF_ERROR(combine());
    return CheckCombined();
  }

  absl::Status Clear(void* data, int64_t bytes) {
    return harness_.Copy(data, std::vector<char>(bytes).data(), bytes);
  }

  absl::StatusOr<const void*> Upload(const std::vector<char>& bytes) {
    MORI_ASSIGN_OR_RETURN(char* data, harness_.Allocate(std::ssize(bytes)));
    MORI_RETURN_IF_ERROR(harness_.Copy(data, bytes.data(), std::ssize(bytes)));
    return data;
  }

  absl::StatusOr<std::vector<char>> Download(const void* data, int64_t size) {
    std::vector<char> bytes(size);
    MORI_RETURN_IF_ERROR(harness_.Copy(bytes.data(), data, size));
    return bytes;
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

const char* QuantizationName(const Quantization& quantize) {
  if (quantize.dtype == DType{}) return "no";
  return quantize.power_of_two ? "power_of_two" : "yes";
}

int DefaultSteps(const MoeOptions& shape, DeviceKind kind) {
  if (shape.max_tokens <= 1000) return 100;
  return kind == DeviceKind::kCpu ? 3 : 10;
}

absl::StatusOr<std::vector<Measurement>> Measure(Harness& harness, NetworkMeter& meter,
                                                 MoeBench& bench, const MoeOptions& shape,
                                                 int steps, int repeats, const OpenMpi* mpi) {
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
    MORI_ASSIGN_OR_RETURN(kinds.emplace_back(), harness.Floor(bytes, shape.blocks));
    MORI_ASSIGN_OR_RETURN(totals.emplace_back(), harness.Total(bytes));
  }
  if (shape.split)
    kinds.emplace_back([&](StreamHandle stream) { return bench.SplitRoundTrip(stream); });
  for (const bool bypass : {false, true}) {
    if (mpi == nullptr) break;
    MORI_ASSIGN_OR_RETURN(kinds.emplace_back(), bench.ThroughMpi(*mpi, bypass));
  }
  MORI_RETURN_IF_ERROR(bench.RunChecked());
  MORI_ASSIGN_OR_RETURN(const std::vector<int64_t> least, bench.LeastNetworkBytes());
  MORI_ASSIGN_OR_RETURN(const NetworkMeter::Times times, meter.Time(kinds, least, steps, repeats));
  const std::vector<double>& us = times.us;
  MORI_RETURN_IF_ERROR(bench.CheckReceived());
  MORI_RETURN_IF_ERROR(mpi == nullptr ? bench.CheckCombined() : bench.CheckCombinedAgain());
  std::vector<Measurement> measurements{{"moe", totals[0], us[0], us[4]},
                                        {"dispatch", totals[1], us[1], us[5]},
                                        {"combine", totals[2], us[2], us[6]},
                                        {"combine_ordinary", totals[2], us[3], us[6]}};
  for (size_t i = 0; i < least.size(); ++i) measurements[i].network = times.network[i];
  if (shape.split) measurements.push_back({"moe_split", totals[0], us[7], us[4]});
  if (mpi != nullptr) {
    measurements[0].peer_us = us[kinds.size() - 2];
    measurements.push_back({"moe_beside_bypass", totals[0], us[0], us[4], us[kinds.size() - 1]});
  }
  if (const std::optional<NetworkFigures>& network = times.network[0])
    measurements.push_back({"moe_network", network->wire_bytes, us[0], network->sockets_us});
  return measurements;
}

}  // namespace

absl::Status CheckMoeBench(const MoeBenchOptions& options, int ranks) {
  MORI_RETURN_IF_ERROR(MoePlan::SlotBytes(options.plan, ranks).status());
  return CheckRange("top_k", options.plan.top_k, 1, options.plan.num_experts);
}

absl::Status VerifyMoe(Communicator& communicator, const MoeBenchOptions& options) {
  MORI_ASSIGN_OR_RETURN(MoePlan plan, MoePlan::Create(communicator, options.plan));
  MORI_ASSIGN_OR_RETURN(Harness harness, Harness::Create(communicator));
  MoeBench bench(harness, plan, options.wire);
  MORI_RETURN_IF_ERROR(bench.Prepare());
  MORI_RETURN_IF_ERROR(bench.RunChecked());
  return communicator.HostBarrier();
}

absl::StatusOr<Report> RunMoeBench(Communicator& communicator, const MoeBenchOptions& options,
                                   Timing timing, const OpenMpi* mpi) {
  MORI_RETURN_IF_ERROR(CheckMoeBench(options, communicator.size()));
  if (mpi != nullptr) MORI_RETURN_IF_ERROR(MpiMoe::CheckShape(options.plan, options.wire));
  MORI_ASSIGN_OR_RETURN(MoePlan plan, MoePlan::Create(communicator, options.plan));
  MORI_ASSIGN_OR_RETURN(Harness harness, Harness::Create(communicator));
  const auto per_node = static_cast<int>(harness.nodes().RanksOf(0).size());
  MORI_ASSIGN_OR_RETURN(const int64_t slot_bytes,
                        MoePlan::SlotBytes(options.plan, communicator.size(), per_node));
  MoeBench bench(harness, plan, options.wire);
  MORI_RETURN_IF_ERROR(bench.Prepare());
  NetworkMeter meter(harness);
  MORI_RETURN_IF_ERROR(meter.Prepare(timing));

  const MoeOptions& shape = plan.options();
  const DeviceInfo& device = communicator.device().info();
  const int steps = timing.steps > 0 ? timing.steps : DefaultSteps(shape, device.kind);
  Report report = harness.NewReport();
  MORI_ASSIGN_OR_RETURN(report.measurements,
                        Measure(harness, meter, bench, shape, steps, timing.repeats, mpi));
  MORI_RETURN_IF_ERROR(communicator.HostBarrier());  // every rank's results were right
  if (mpi != nullptr) report.peer = mpi->version();
  report.numbers = {
      {"tokens", shape.max_tokens},         {"hidden", shape.hidden},
      {"experts", shape.num_experts},       {"top_k", shape.top_k},
      {"scale_bytes", shape.scale_bytes},   {"blocks", shape.blocks},
      {"alignment", shape.alignment},       {"expert_capacity", shape.expert_capacity},
      {"max_received", shape.max_received}, {"slot_bytes", slot_bytes}};
  if (report.nodes > 1) {
    MORI_ASSIGN_OR_RETURN(const std::vector<int64_t> least, bench.LeastNetworkBytes());
    report.numbers.emplace_back("least_network_bytes", least[0]);
  }
  report.words = {
      {"layout", shape.layout == MoeLayout::kExpert ? "expert" : "token"},
      {"quantize", QuantizationName(options.wire.quantize)},
      {"scale_layout", options.wire.scale_layout == ScaleLayout::kColumnMajor ? "column" : "row"},
      {"dtype", DTypeName(shape.dtype)},
      {"combine_dtype", DTypeName(shape.combine_dtype)}};
  return report;
}

}  // namespace mori::bench

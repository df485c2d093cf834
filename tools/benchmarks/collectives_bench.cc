#include "tools/benchmarks/collectives_bench.h"

#include <algorithm>

#include "mori/base/signature.h"
#include "mori/base/status.h"
#include "tools/benchmarks/network_meter.h"

namespace mori::bench {
namespace {

// One collective of one size. A buffer has one portion, or one for each rank.
class CollectiveCase {
 public:
  CollectiveCase(const Harness& harness, Collective op, int64_t bytes)
      : nodes_(harness.nodes()),
        rank_(harness.communicator().rank()),
        ranks_(harness.communicator().size()),
        op_(op),
        portion_(op == Collective::kBarrier ? 0 : DivideUp(bytes, BytesOf<int32_t>(ranks_))) {}

  int64_t message_bytes() const { return BytesOf<int32_t>(portion_ * ranks_); }

  std::vector<int32_t> Input() const {
    std::vector<int32_t> input(op_ == Collective::kAllGather ? portion_ : portion_ * ranks_);
    for (int64_t i = 0; i < std::ssize(input); ++i) input[i] = Element(rank_, i);
    return input;
  }
  std::vector<int32_t> Output() const {
    std::vector<int32_t> output(op_ == Collective::kReduceScatter ? portion_ : portion_ * ranks_);
    for (int64_t i = 0; i < std::ssize(output); ++i) output[i] = OutputAt(i);
    return output;
  }
  // A broadcast has only one buffer.
  bool is_in_place() const { return op_ == Collective::kBroadcast; }

  absl::Status Call(Collectives& collectives, const void* input, void* output,
                    StreamHandle stream) const {
    constexpr DType kType = DType::kInt32;
    switch (op_) {
      case Collective::kReduceScatter:
        return collectives.ReduceScatter(input, output, portion_, kType, ReduceOp::kSum, stream);
      case Collective::kAllGather:
        return collectives.AllGather(input, output, portion_, kType, stream);
      case Collective::kBroadcast:
        return collectives.Broadcast(output, portion_ * ranks_, kType, /*root=*/0, stream);
      case Collective::kAllToAll:
        return collectives.AllToAll(input, output, portion_, kType, stream);
      default:
        return collectives.Barrier(stream);
    }
  }

  // In an all-to-all, each portion for another node crosses. Otherwise, each portion of the message
  // crosses once for each node but one.
  int64_t LeastNetworkBytes() const {
    if (op_ != Collective::kAllToAll) return message_bytes() * (nodes_.count() - 1);
    int64_t pairs = int64_t{ranks_} * ranks_;
    for (int node = 0; node < nodes_.count(); ++node)
      pairs -= std::ssize(nodes_.RanksOf(node)) * std::ssize(nodes_.RanksOf(node));
    return BytesOf<int32_t>(pairs * portion_);
  }

 private:
  // No sum over the ranks overflows.
  static int32_t Element(int64_t rank, int64_t index) {
    return static_cast<int32_t>(SignatureOf(rank, index) % (INT32_MAX / kMaxRanks));
  }
  int32_t OutputAt(int64_t i) const {
    if (op_ == Collective::kBroadcast) return Element(0, i);
    if (op_ == Collective::kAllGather) return Element(i / portion_, i % portion_);
    const int64_t own = rank_ * portion_ + i % portion_;
    if (op_ == Collective::kAllToAll) return Element(i / portion_, own);
    int32_t sum = 0;
    for (int rank = 0; rank < ranks_; ++rank) sum += Element(rank, own);
    return sum;
  }

  const Nodes& nodes_;
  int rank_;
  int ranks_;
  Collective op_;
  int64_t portion_;  // in elements
};

class CollectivesBench {
 public:
  CollectivesBench(Harness& harness, Collectives& collectives, Timing timing)
      : harness_(harness), collectives_(collectives), timing_(timing), meter_(harness) {}

  absl::Status Prepare(int64_t most_bytes) {
    MORI_RETURN_IF_ERROR(meter_.Prepare(timing_));
    const int64_t bytes =
        CollectiveCase(harness_, Collective::kAllToAll, most_bytes).message_bytes();
    MORI_ASSIGN_OR_RETURN(input_, harness_.Allocate(bytes));
    MORI_ASSIGN_OR_RETURN(output_, harness_.Allocate(bytes));
    return absl::OkStatus();
  }

  absl::StatusOr<Measurement> Measure(Collective op, int64_t size) {
    const CollectiveCase one(harness_, op, size);
    const std::vector<int32_t> input = one.Input();
    const std::vector<int32_t> expected = one.Output();
    MORI_RETURN_IF_ERROR(Write(output_, std::vector<int32_t>(expected.size())));
    MORI_RETURN_IF_ERROR(Write(one.is_in_place() ? output_ : input_, input));
    const int64_t bytes = BytesOf<int32_t>(std::ssize(input) + std::ssize(expected));
    MORI_ASSIGN_OR_RETURN(const Step floor, harness_.Floor(std::max<int64_t>(bytes, 8),
                                                           collectives_.options().blocks));
    const Step call = [&](StreamHandle stream) {
      return one.Call(collectives_, input_, output_, stream);
    };
    MORI_RETURN_IF_ERROR(harness_.communicator().HostBarrier());
    MORI_RETURN_IF_ERROR(call(harness_.stream()));
    MORI_RETURN_IF_ERROR(Check(expected));
    const bool on_cpu = harness_.communicator().device().info().kind == DeviceKind::kCpu;
    const int steps = timing_.StepsFor(std::max<int64_t>(one.message_bytes(), 1), on_cpu);
    MORI_ASSIGN_OR_RETURN(
        const NetworkMeter::Times times,
        meter_.Time({call, floor}, {one.LeastNetworkBytes()}, steps, timing_.repeats));
    MORI_RETURN_IF_ERROR(Check(expected));
    return Measurement{.op = std::string(kCollectives[static_cast<int>(op)].name),
                       .bytes = bytes * harness_.communicator().size(),
                       .median_us = times.us[0],
                       .floor_us = times.us[1],
                       .message_bytes = one.message_bytes(),
                       .steps = steps,
                       .network = times.network[0]};
  }

 private:
  absl::Status Write(char* to, const std::vector<int32_t>& values) {
    return harness_.Copy(to, values.data(), BytesOf<int32_t>(std::ssize(values)));
  }
  absl::Status Check(const std::vector<int32_t>& expected) {
    std::vector<int32_t> found(expected.size());
    MORI_RETURN_IF_ERROR(harness_.Copy(found.data(), output_, BytesOf<int32_t>(std::ssize(found))));
    return found == expected ? absl::OkStatus() : harness_.Wrong("output");
  }

  Harness& harness_;
  Collectives& collectives_;
  Timing timing_;
  NetworkMeter meter_;
  char* input_ = nullptr;
  char* output_ = nullptr;
};

}  // namespace

absl::StatusOr<Report> RunCollectivesBench(Communicator& communicator,
                                           const CollectivesBenchOptions& options, Timing timing) {
  if (options.sizes.empty()) return InvalidArgument("there is no size");
  for (const int64_t bytes : options.sizes)
    MORI_RETURN_IF_ERROR(CheckRange("a size", bytes, 1, int64_t{1} << 40));
  MORI_ASSIGN_OR_RETURN(Collectives collectives,
                        Collectives::Create(communicator, options.collectives));
  MORI_ASSIGN_OR_RETURN(Harness harness, Harness::Create(communicator));
  CollectivesBench bench(harness, collectives, timing);
  MORI_RETURN_IF_ERROR(bench.Prepare(std::ranges::max(options.sizes)));
  Report report = harness.NewReport();
  report.numbers = {{"blocks", collectives.options().blocks}};
  for (const Collective op : options.ops) {
    for (const int64_t bytes : options.sizes) {
      MORI_ASSIGN_OR_RETURN(report.measurements.emplace_back(), bench.Measure(op, bytes));
      if (op == Collective::kBarrier) break;  // it has no size
    }
  }
  MORI_RETURN_IF_ERROR(communicator.HostBarrier());  // every rank's results were right
  return report;
}

}  // namespace mori::bench

#include "tools/benchmarks/allreduce_bench.h"

#include <algorithm>
#include <cstring>

#include "mori/base/dtype_name.h"
#include "mori/base/signature.h"
#include "mori/base/status.h"
#include "mori/kernels/reduction.h"
#include "tools/benchmarks/network_meter.h"

namespace mori::bench {
namespace {

// The sum of the inputs of the ranks in [first, end). Each input is random, odd, and less than
// `limit` from zero.
std::vector<char> SumOfInputs(DType dtype, int64_t bytes, int first, int end, int limit) {
  std::vector<char> sums(bytes);
  WithReducibleType(dtype, [&](auto type) {
    using Format = ElementFormat<decltype(type)::kValue>;
    using Value = ComputedAs<decltype(type)::kValue>;
    constexpr int64_t kSize = sizeof(typename Format::Bits);
    for (int64_t at = 0; at < bytes; at += kSize) {
      Value sum = 0;
      for (int rank = first; rank < end; ++rank)
        sum += static_cast<Value>(static_cast<int>(SignatureOf(rank, at) % limit) * 2 + 1 - limit);
      StoreAnywhere(sums.data(), at, Format::Encode(sum));
    }
  });
  return sums;
}

// One rank's buffers, for the largest size. A smaller size uses their start.
class Buffers {
 public:
  Buffers(Harness& harness, const AllReduceBenchOptions& options)
      : harness_(harness), options_(options) {}

  absl::Status Prepare() {
    const int64_t bytes = std::ranges::max(options_.sizes);
    const Communicator& communicator = harness_.communicator();
    MORI_ASSIGN_OR_RETURN(input_, Allocate(bytes));
    MORI_ASSIGN_OR_RETURN(output_, options_.in_place ? input_ : Allocate(bytes));
    // Sums must be the same in any order: exact in float32, and a node's sum exact in the type
    // itself.
    const bool rounds = harness_.nodes().count() > 1 && SizeOf(options_.dtype) == 2;
    const int limit = rounds ? std::max(2, 128 / communicator.size() * 2) : 256;
    own_ = SumOfInputs(options_.dtype, bytes, communicator.rank(), communicator.rank() + 1, limit);
    sums_ = SumOfInputs(options_.dtype, bytes, 0, communicator.size(), limit);
    return absl::OkStatus();
  }

  char* input() const { return input_; }
  char* output() const { return output_; }

  // Runs `step` from a fresh input into a cleared output.
  absl::Status RunChecked(const Step& step, int64_t bytes) {
    MORI_RETURN_IF_ERROR(harness_.Copy(output_, std::vector<char>(bytes).data(), bytes));
    MORI_RETURN_IF_ERROR(harness_.Copy(input_, own_.data(), bytes));
    MORI_RETURN_IF_ERROR(harness_.communicator().HostBarrier());
    MORI_RETURN_IF_ERROR(step(harness_.stream()));
    return CheckOutput(bytes);
  }

  absl::Status CheckOutput(int64_t bytes) {
    std::vector<char> found(bytes);
    MORI_RETURN_IF_ERROR(harness_.Copy(found.data(), output_, bytes));
    return std::memcmp(found.data(), sums_.data(), bytes) == 0 ? absl::OkStatus()
                                                               : harness_.Wrong("sums");
  }

 private:
  absl::StatusOr<char*> Allocate(int64_t bytes) {
    if (!options_.symmetric) return harness_.Allocate(bytes);
    MORI_ASSIGN_OR_RETURN(memory_.emplace_back(), harness_.communicator().Allocate(bytes));
    return static_cast<char*>(memory_.back().data());
  }

  Harness& harness_;
  const AllReduceBenchOptions& options_;
  std::vector<SymmetricMemory> memory_;
  char* input_ = nullptr;
  char* output_ = nullptr;
  std::vector<char> own_;
  std::vector<char> sums_;
};

absl::Status CheckOptions(const AllReduceBenchOptions& options, const OpenMpi* mpi) {
  if (!IsReducible(options.dtype)) return InvalidArgument("cannot sum ", DTypeName(options.dtype));
  if (mpi != nullptr) MORI_RETURN_IF_ERROR(OpenMpi::CheckSummable(options.dtype));
  for (const int64_t bytes : options.sizes) {
    if (bytes > 0 && bytes % SizeOf(options.dtype) == 0) continue;
    return InvalidArgument("a size of ", bytes, " bytes is no whole number of ",
                           DTypeName(options.dtype), " elements above zero");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Report> RunAllReduceBench(Communicator& communicator, AllReduceBenchOptions options,
                                         Timing timing, const OpenMpi* mpi) {
  const bool on_cpu = communicator.device().info().kind == DeviceKind::kCpu;
  if (options.dtype == DType{}) options.dtype = on_cpu ? DType::kFloat32 : DType::kBFloat16;
  MORI_RETURN_IF_ERROR(CheckOptions(options, mpi));
  MORI_ASSIGN_OR_RETURN(Collectives collectives,
                        Collectives::Create(communicator, options.collectives));
  const int blocks = collectives.options().blocks;
  MORI_ASSIGN_OR_RETURN(Harness harness, Harness::Create(communicator));
  NetworkMeter meter(harness);
  MORI_RETURN_IF_ERROR(meter.Prepare(timing));
  Buffers buffers(harness, options);
  MORI_RETURN_IF_ERROR(buffers.Prepare());

  Report report = harness.NewReport();
  report.numbers = {{"blocks", blocks}};
  report.words = {{"dtype", DTypeName(options.dtype)},
                  {"memory", options.symmetric ? "symmetric" : "ordinary"},
                  {"in_place", options.in_place ? "yes" : "no"}};
  if (mpi != nullptr) report.peer = mpi->version();
  for (const int64_t bytes : options.sizes) {
    const int64_t count = bytes / SizeOf(options.dtype);
    MORI_ASSIGN_OR_RETURN(const Step floor, harness.Floor(2 * bytes, blocks));
    std::vector<Step> kinds;
    kinds.reserve(options.algorithms.size() + 2);
    for (const AllReduceAlgorithm algorithm : options.algorithms) {
      kinds.emplace_back([&, algorithm](StreamHandle stream) {
        return collectives.AllReduce(buffers.input(), buffers.output(), count, options.dtype,
                                     ReduceOp::kSum, stream, algorithm);
      });
    }
    if (mpi != nullptr) {
      kinds.emplace_back([&](StreamHandle) {
        return mpi->Sum(buffers.input(), buffers.output(), count, options.dtype);
      });
    }
    for (const Step& step : kinds) MORI_RETURN_IF_ERROR(buffers.RunChecked(step, bytes));
    kinds.push_back(floor);
    const int steps = timing.StepsFor(bytes, on_cpu);
    // Each element comes from each node but one to be summed, and its sum goes back.
    const std::vector<int64_t> least(options.algorithms.size(), 2 * bytes * (report.nodes - 1));
    MORI_ASSIGN_OR_RETURN(const NetworkMeter::Times times,
                          meter.Time(kinds, least, steps, timing.repeats));
    const std::vector<double>& us = times.us;
    // In place, each call sums the last one's results.
    MORI_RETURN_IF_ERROR(options.in_place ? buffers.RunChecked(kinds[0], bytes)
                                          : buffers.CheckOutput(bytes));
    for (size_t i = 0; i < options.algorithms.size(); ++i) {
      const AllReduceAlgorithm algorithm = options.algorithms[i];
      const bool chosen = algorithm == AllReduceAlgorithm::kAuto;
      report.measurements.push_back(
          {.op = "allreduce",
           .bytes = 2 * bytes * communicator.size(),
           .median_us = us[i],
           .floor_us = us.back(),
           .peer_us = mpi != nullptr ? us[us.size() - 2] : 0,
           .message_bytes = bytes,
           .steps = steps,
           .algorithm =
               absl::StrCat(chosen ? "auto: " : "",
                            AlgorithmName(chosen ? collectives.AlgorithmFor(bytes) : algorithm)),
           .network = times.network[i]});
    }
  }
  MORI_RETURN_IF_ERROR(communicator.HostBarrier());  // every rank's results were right
  return report;
}

}  // namespace mori::bench

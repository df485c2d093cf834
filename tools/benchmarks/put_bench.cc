#include "tools/benchmarks/put_bench.h"

#include <algorithm>
#include <thread>

#include "mori/base/status.h"
#include "mori/bootstrap/split.h"
#include "mori/comm/state.h"
#include "mori/device/kernel_source.h"
#include "mori/net/tcp/frame.h"
#include "mori/proxy/hooks.h"
#include "mori/shmem/shmem.h"
#include "tools/benchmarks/drain.h"
#include "tools/benchmarks/network_floor.h"
#include "tools/benchmarks/put_kernels.h"

namespace mori::bench {

extern const KernelImages kPutImages;

namespace {

absl::Status CheckLaps(Harness& harness, const SymmetricMemory& words) {
  PutWords end{};
  MORI_RETURN_IF_ERROR(harness.Copy(&end, words.data(), sizeof(end)));
  return end.laps != 0 && end.right == end.laps ? absl::OkStatus() : harness.Wrong("payloads");
}

class PutBench {
 public:
  PutBench(Harness& harness, const Shmem& shmem, const PutBenchOptions& options, Timing timing,
           int blocks)
      : harness_(harness),
        context_(shmem.context()),
        options_(options),
        timing_(timing),
        blocks_(blocks) {
    if (harness.nodes().count() > 1) network_.emplace(harness);
  }

  absl::Status TimeRoundTrips(Report& report) {
    MORI_ASSIGN_OR_RETURN(const SymmetricMemory words, communicator().Allocate(sizeof(PutWords)));
    const LapArgs fenced{context_, words.At<PutWords>(), options_.laps, true, peer()};
    LapArgs unfenced = fenced;
    unfenced.fenced = false;
    std::vector<Step> kinds(network_ ? 1 : 3);
    std::vector<Step> on_host;
    MORI_ASSIGN_OR_RETURN(kinds[0], StepOf<SignalLapsKernel>(fenced, {.workers = 1}));
    if (network_) {
      MORI_ASSIGN_OR_RETURN(on_host.emplace_back(), network_->RoundTrips(peer(), options_.laps));
    } else {
      MORI_ASSIGN_OR_RETURN(kinds[1], StepOf<FlagLapsKernel>(fenced, {.workers = 1}));
      MORI_ASSIGN_OR_RETURN(kinds[2], StepOf<FlagLapsKernel>(unfenced, {.workers = 1}));
    }
    const int steps = timing_.steps > 0 ? timing_.steps : 3;
    MORI_ASSIGN_OR_RETURN(const std::vector<double> us,
                          harness_.Time(kinds, steps, timing_.repeats, on_host));
    MORI_RETURN_IF_ERROR(CheckLaps(harness_, words));
    const double laps = options_.laps;
    report.measurements.push_back({.op = "put_signal",
                                   .bytes = 32,
                                   .median_us = us[0] / laps,
                                   .floor_us = us[1] / laps,
                                   .message_bytes = 8,
                                   .steps = steps});
    if (network_) return absl::OkStatus();
    report.measurements.push_back({.op = "unfenced_flag",
                                   .median_us = us[2] / laps,
                                   .floor_us = us[1] / laps,
                                   .steps = steps});
    return absl::OkStatus();
  }

  absl::Status TimeLongPuts(Report& report) {
    const int64_t most = options_.sizes.empty() ? 0 : std::ranges::max(options_.sizes);
    const int rank = communicator().rank();
    MORI_ASSIGN_OR_RETURN(const SymmetricMemory inbox, communicator().Allocate(most));
    MORI_ASSIGN_OR_RETURN(char* source, harness_.Allocate(most));
    for (const int64_t bytes : options_.sizes) {
      MORI_RETURN_IF_ERROR(
          harness_.Copy(source, Noise(SignatureOf(rank, bytes), bytes).data(), bytes));
      const int64_t block_bytes = RoundUp<int64_t>(DivideUp<int64_t>(bytes, blocks_), 4096);
      MORI_ASSIGN_OR_RETURN(
          const Step put, StepOf<BulkPutKernel>({context_, inbox.At(), source, bytes, block_bytes},
                                                {static_cast<int>(DivideUp(bytes, block_bytes))}));
      MORI_ASSIGN_OR_RETURN(const Step floor, network_ ? network_->Carrying({{peer(), bytes}})
                                                       : harness_.Floor(2 * bytes, blocks_));
      const int steps =
          timing_.StepsFor(bytes, network_ || device().info().kind == DeviceKind::kCpu);
      MORI_ASSIGN_OR_RETURN(const std::vector<double> us,
                            network_ ? harness_.Time({put}, steps, timing_.repeats, {floor})
                                     : harness_.Time({put, floor}, steps, timing_.repeats));
      std::vector<char> found(bytes);
      MORI_RETURN_IF_ERROR(harness_.Copy(found.data(), inbox.data(), bytes));
      if (found != Noise(SignatureOf(peer(), bytes), bytes)) return harness_.Wrong("bytes");
      report.measurements.push_back({.op = "put",
                                     .bytes = 4 * bytes,
                                     .median_us = us[0],
                                     .floor_us = us[1],
                                     .message_bytes = bytes,
                                     .steps = steps});
    }
    return absl::OkStatus();
  }

 private:
  Communicator& communicator() const { return harness_.communicator(); }
  Device& device() const { return communicator().device(); }
  int peer() const { return 1 - communicator().rank(); }

  template <class K>
  absl::StatusOr<Step> StepOf(const typename K::Args& args, Grid grid) const {
    return harness_.StepOf(SourceOf<K>(kPutImages), args, grid);
  }

  Harness& harness_;
  ShmemContext context_;
  const PutBenchOptions& options_;
  Timing timing_;
  int blocks_;
  std::optional<NetworkFloor> network_;
};

// Times the proxy alone, on a communicator of its own whose links discard everything. The floor is
// a plain copy of as many commands.
absl::Status TimeDiscardedPuts(Communicator& parent, int blocks, Timing timing, Report& report) {
  constexpr int kPuts = 1 << 20;
  const auto drain = std::make_shared<Drain::Control>();
  drain->discards = parent.rank() == 0;
  CommunicatorOptions options = parent.state()->Inherited();
  options.hooks = std::make_shared<proxy::Hooks>(
      [] { return net::Nics(); },
      [drain](Fd fd) { return std::make_unique<Drain>(std::move(fd), drain); });
  std::optional<Communicator> own;
  MORI_RETURN_IF_ERROR(
      SplitGroup(parent.state()->group(), 0, parent.rank(), [&](Bootstrap& bootstrap) {
        MORI_ASSIGN_OR_RETURN(own, Communicator::Create(bootstrap, options));
        return absl::OkStatus();
      }));
  Communicator& communicator = own.value();
  MORI_ASSIGN_OR_RETURN(const Shmem shmem, Shmem::Create(communicator));
  MORI_ASSIGN_OR_RETURN(Harness harness, Harness::Create(communicator));
  MORI_ASSIGN_OR_RETURN(const SymmetricMemory words,
                        communicator.Allocate(int64_t{16} * SmallPutsKernel::kPlaces));
  const SmallPutsKernel::Args args{shmem.context(), words.At<uint64_t>(), kPuts / blocks};
  const int64_t puts = int64_t{args.puts} * blocks;
  MORI_ASSIGN_OR_RETURN(const Step step,
                        harness.StepOf(SourceOf<SmallPutsKernel>(kPutImages), args, {blocks}));
  MORI_ASSIGN_OR_RETURN(const Step floor,
                        harness.Floor(2 * puts * int64_t{sizeof(queue::ProxyCommand)}, blocks));
  MORI_ASSIGN_OR_RETURN(const std::vector<double> us,
                        harness.Time({step, floor}, 1, timing.repeats));

  const int64_t bytes = puts * int64_t{sizeof(net::Frame) + 8};
  const int64_t wanted = communicator.rank() == 0 ? bytes * (timing.repeats + 1) : 0;
  for (const Deadline deadline(absl::Seconds(5)); drain->discarded_bytes < wanted;) {
    if (deadline.passed()) return harness.Wrong("number of puts to its link");
    std::this_thread::yield();
  }
  drain->discards = false;
  report.measurements.push_back({.op = "discarded_puts",
                                 .bytes = bytes,
                                 .median_us = us[0],
                                 .floor_us = us[1],
                                 .message_bytes = 8,
                                 .steps = 1});
  report.numbers.emplace_back("discarded_puts_a_second",
                              static_cast<int64_t>(static_cast<double>(puts) / us[0] * 1e6));
  return communicator.HostBarrier();
}

}  // namespace

absl::StatusOr<Report> RunPutBench(Communicator& communicator, const PutBenchOptions& options,
                                   Timing timing) {
  if (communicator.size() != 2)
    return InvalidArgument("this benchmark is for 2 ranks, but there are ", communicator.size());
  const DeviceInfo& device = communicator.device().info();
  MORI_RETURN_IF_ERROR(CheckRange("blocks", options.blocks, 0, device.resident_blocks));
  MORI_RETURN_IF_ERROR(CheckRange("laps", options.laps, 1, 1'000'000));
  for (const int64_t bytes : options.sizes)
    MORI_RETURN_IF_ERROR(CheckRange("a size", bytes, 1, INT64_MAX / 4));
  const int blocks = options.blocks > 0 ? options.blocks : device.kind == DeviceKind::kCpu ? 1 : 32;
  MORI_ASSIGN_OR_RETURN(const Shmem shmem, Shmem::Create(communicator));
  MORI_ASSIGN_OR_RETURN(Harness harness, Harness::Create(communicator));
  Report report = harness.NewReport();
  report.numbers = {{"blocks", blocks}, {"laps", options.laps}};
  PutBench bench(harness, shmem, options, timing, blocks);
  MORI_RETURN_IF_ERROR(bench.TimeRoundTrips(report));
  MORI_RETURN_IF_ERROR(bench.TimeLongPuts(report));
  if (report.nodes > 1)
    MORI_RETURN_IF_ERROR(TimeDiscardedPuts(communicator, blocks, timing, report));
  MORI_RETURN_IF_ERROR(communicator.HostBarrier());  // every rank's results were right
  return report;
}

absl::StatusOr<double> TimeRoundTripBetweenNodes(Harness& harness, Timing timing) {
  constexpr int kLaps = 100;
  constexpr int kMostSteps = 10;
  Communicator& communicator = harness.communicator();
  const int other = harness.nodes().RanksOf(1).front();
  const int peer = communicator.rank() == 0 ? other : communicator.rank() == other ? 0 : -1;
  MORI_ASSIGN_OR_RETURN(const Shmem shmem, Shmem::Create(communicator));
  MORI_ASSIGN_OR_RETURN(SymmetricMemory words, communicator.Allocate(sizeof(PutWords)));
  const LapArgs args{
      .context = shmem.context(), .words = words.At<PutWords>(), .laps = kLaps, .peer = peer};
  MORI_ASSIGN_OR_RETURN(const Step laps, harness.StepOf(SourceOf<SignalLapsKernel>(kPutImages),
                                                        args, {.workers = 1}));
  const int steps = timing.steps > 0 ? std::min(timing.steps, kMostSteps) : kMostSteps;
  MORI_ASSIGN_OR_RETURN(const std::vector<double> us, harness.Time({laps}, steps, timing.repeats));
  if (peer >= 0) MORI_RETURN_IF_ERROR(CheckLaps(harness, words));
  MORI_RETURN_IF_ERROR(communicator.Free(words));
  return us[0] / kLaps;
}

}  // namespace mori::bench

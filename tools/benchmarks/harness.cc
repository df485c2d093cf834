#include "tools/benchmarks/harness.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <thread>

#include "mori/base/signature.h"
#include "mori/base/status.h"
#include "mori/base/system.h"
#include "mori/base/wire.h"
#include "mori/comm/state.h"
#include "mori/device/kernel_source.h"
#include "tools/benchmarks/floor_kernel.h"

namespace mori::bench {

extern const KernelImages kFloorImages;

namespace {

// One thread's share of the floor on the CPU, which is the C library's copy and not mori's.
void MemcpyShare(CpuWorker& worker, const void* erased) {
  const auto& args = *static_cast<const FloorKernel::Args*>(erased);
  const Range part =
      Part(args.bytes, DivideUp<int64_t>(args.bytes, worker.blocks()), worker.block());
  if (part.size() == 0) return;
  std::memcpy(static_cast<char*>(args.to) + part.begin,
              static_cast<const char*>(args.from) + part.begin, part.size());
}

int64_t Now() { return static_cast<int64_t>(CpuLane::Now()); }

}  // namespace

int Timing::StepsFor(int64_t bytes, bool on_cpu) const {
  if (steps > 0) return steps;
  return static_cast<int>(on_cpu ? std::clamp<int64_t>((64 << 20) / (bytes + 4096), 3, 10'000)
                                 : std::clamp<int64_t>((1 << 30) / bytes, 10, 500));
}

std::vector<char> Noise(uint64_t seed, int64_t bytes) {
  std::vector<char> noise(RoundUp<int64_t>(bytes, 8));
  for (int64_t at = 0; at < bytes; at += 8) StoreAnywhere(noise.data(), at, SignatureOf(seed, at));
  noise.resize(bytes);
  return noise;
}

std::vector<double> Medians(std::vector<std::vector<double>> lists) {
  std::vector<double> medians;
  medians.reserve(lists.size());
  for (std::vector<double>& samples : lists) {
    std::ranges::sort(samples);
    medians.push_back(samples[samples.size() / 2]);
  }
  return medians;
}

Report Harness::NewReport() const {
  const DeviceInfo& device = communicator_->device().info();
  return {.device = std::string(DeviceKindName(device.kind)),
          .hardware = device.model,
          .ranks = communicator_->size(),
          .nodes = nodes().count()};
}

const Nodes& Harness::nodes() const { return communicator_->state()->group().nodes(); }

absl::Status Harness::Wrong(absl::string_view what) const {
  return absl::DataLossError(absl::StrCat("rank ", communicator_->rank(), " got the wrong ", what));
}

absl::StatusOr<Harness> Harness::Create(Communicator& communicator) {
  Harness harness(communicator);
  MORI_ASSIGN_OR_RETURN(harness.stream_, communicator.device().NewStream());
  MORI_ASSIGN_OR_RETURN(const std::vector<std::string> kernels, harness.GatherBytes(KernelId()));
  harness.has_one_clock_ = std::ranges::count(kernels, kernels[0]) == communicator.size();
  return harness;
}

absl::StatusOr<char*> Harness::Allocate(int64_t bytes) {
  MORI_ASSIGN_OR_RETURN(memory_.emplace_back(), communicator_->device().Allocate(bytes));
  return memory_.back().get();
}

absl::Status Harness::Copy(void* to, const void* from, int64_t bytes) {
  MORI_RETURN_IF_ERROR(Finish());
  MORI_RETURN_IF_ERROR(communicator_->device().Copy(to, from, bytes, stream()));
  return Finish();
}

absl::Status Harness::Finish() {
  MORI_RETURN_IF_ERROR(communicator_->device().Synchronize(stream()));
  return communicator_->Check();
}

absl::StatusOr<std::vector<int64_t>> Harness::Gather(int64_t value) {
  MORI_ASSIGN_OR_RETURN(const std::vector<std::string> all,
                        GatherBytes(WireWriter().Int(value).Take()));
  std::vector<int64_t> values(all.size());
  std::ranges::transform(all, values.begin(),
                         [](const std::string& bytes) { return WireReader(bytes).Int(); });
  return values;
}

absl::StatusOr<int64_t> Harness::Total(int64_t value) {
  MORI_ASSIGN_OR_RETURN(const std::vector<int64_t> all, Gather(value));
  return std::reduce(all.begin(), all.end());
}

absl::StatusOr<std::vector<std::string>> Harness::GatherBytes(std::string value) {
  MORI_ASSIGN_OR_RETURN(
      const std::vector<Payload> payloads,
      communicator_->state()->group().AllGather("in a benchmark", {}, {}, {std::move(value)}));
  std::vector<std::string> values(payloads.size());
  std::ranges::transform(payloads, values.begin(), &Payload::bytes);
  return values;
}

absl::StatusOr<Step> Harness::Floor(int64_t bytes, int blocks) {
  FloorKernel::Args args{.bytes = bytes / 2};
  MORI_ASSIGN_OR_RETURN(char* from, Allocate(args.bytes));
  MORI_ASSIGN_OR_RETURN(args.to, Allocate(args.bytes));
  args.from = from;
  // The source is random, and touched: pages that were never written would all be one page of
  // zeros.
  MORI_RETURN_IF_ERROR(Copy(from, Noise(1, args.bytes).data(), args.bytes));

  KernelSource source = SourceOf<FloorKernel>(kFloorImages);
  source.run_on_cpu = MemcpyShare;
  return StepOf(source, args, {blocks});
}

absl::StatusOr<double> Harness::TimeOnce(const Graph& graph) {
  // Ranks leave a barrier at different times, so those that share a clock agree on a moment soon
  // after it. On several machines, the time is the longest that any rank takes.
  MORI_ASSIGN_OR_RETURN(const std::vector<int64_t> ready, Gather(Now()));
  const int64_t moment = std::ranges::max(ready) + 2'000'000;
  while (has_one_clock_ && Now() < moment) std::this_thread::yield();
  const int64_t start = Now();
  MORI_RETURN_IF_ERROR(graph(stream()));
  MORI_RETURN_IF_ERROR(Finish());
  const int64_t zero = has_one_clock_ ? 0 : start;
  MORI_ASSIGN_OR_RETURN(const std::vector<int64_t> ends, Gather(Now() - zero));
  MORI_ASSIGN_OR_RETURN(const std::vector<int64_t> starts, Gather(start - zero));
  return static_cast<double>(std::ranges::max(ends) - std::ranges::min(starts)) / 1e3;
}

absl::StatusOr<std::vector<double>> Harness::Time(const std::vector<Step>& kinds, int steps,
                                                  int repeats, const std::vector<Step>& on_host) {
  Device& device = communicator_->device();
  std::vector<Graph> graphs;
  for (const std::vector<Step>* list : {&kinds, &on_host}) {
    for (const Step& step : *list) {
      Graph& graph = graphs.emplace_back([&step, steps](StreamHandle stream) {
        for (int i = 0; i < steps; ++i) MORI_RETURN_IF_ERROR(step(stream));
        return absl::OkStatus();
      });
      if (device.info().kind == DeviceKind::kCpu || list == &on_host) continue;
      MORI_ASSIGN_OR_RETURN(graph, device.Capture(stream(), [&] { return graph(stream()); }));
    }
  }
  MORI_RETURN_IF_ERROR(Finish());
  std::vector<std::vector<double>> times(graphs.size());
  for (int repeat = -1; repeat < repeats; ++repeat) {  // the first is a warm-up
    progress_.Before(repeat, repeats);
    for (size_t kind = 0; kind < graphs.size(); ++kind) {
      MORI_ASSIGN_OR_RETURN(const double time, TimeOnce(graphs[kind]));
      if (repeat >= 0) times[kind].push_back(time / steps);
    }
  }
  return Medians(std::move(times));
}

}  // namespace mori::bench

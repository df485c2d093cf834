// What every benchmark needs on one rank: memory, timing across ranks, and the floor.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "mori/base/status.h"
#include "mori/bootstrap/nodes.h"
#include "mori/comm/communicator.h"
#include "tools/benchmarks/progress.h"
#include "tools/benchmarks/report.h"

namespace mori::bench {

// Puts one step of some work on a stream.
using Step = std::function<absl::Status(StreamHandle)>;

struct Timing {
  // The calls in each timed run, if each moves `bytes`.
  int StepsFor(int64_t bytes, bool on_cpu) const;

  int steps = 0;  // calls in each timed run; zero chooses by the size
  int repeats = 7;
};

std::vector<char> Noise(uint64_t seed, int64_t bytes);

// The median of each list of samples.
std::vector<double> Medians(std::vector<std::vector<double>> lists);

class Harness {
 public:
  // Collective.
  static absl::StatusOr<Harness> Create(Communicator& communicator);

  Communicator& communicator() const { return *communicator_; }
  StreamHandle stream() const { return stream_.get(); }
  const Nodes& nodes() const;
  Progress& progress() { return progress_; }

  // Device memory that lives as long as the harness.
  absl::StatusOr<char*> Allocate(int64_t bytes);
  // Copies after the stream's earlier work, and waits for the copy.
  absl::Status Copy(void* to, const void* from, int64_t bytes);
  // Waits for the stream, and checks the communicator.
  absl::Status Finish();

  // Collective. Every rank's `value`, in the order of the ranks.
  absl::StatusOr<std::vector<int64_t>> Gather(int64_t value);
  // Collective. Gather() for a string.
  absl::StatusOr<std::vector<std::string>> GatherBytes(std::string value);
  // Collective. The sum of all ranks' `value`.
  absl::StatusOr<int64_t> Total(int64_t value);

  // A report with the device and the ranks filled in.
  Report NewReport() const;
  absl::Status Wrong(absl::string_view what) const;

  template <class Args>
  absl::StatusOr<Step> StepOf(const KernelSource& source, const Args& args, Grid grid) const {
    Device& device = communicator_->device();
    MORI_ASSIGN_OR_RETURN(const Kernel kernel, device.Load(source));
    MORI_ASSIGN_OR_RETURN(const std::shared_ptr<Launcher> launcher,
                          device.NewLauncher(grid.blocks));
    return Step([=](StreamHandle stream) { return launcher->Launch(kernel, grid, &args, stream); });
  }

  // A plain copy by `blocks` blocks, or threads with memcpy, that reads and writes `bytes` in all.
  absl::StatusOr<Step> Floor(int64_t bytes, int blocks);

  // Collective. The microseconds of each kind of step: the median, over `repeats` runs of `steps`
  // steps, of the time from the first rank's start to the last one's end. A GPU replays a graph,
  // and the CPU makes the calls. The kinds take turns, so that noise falls on all alike. The steps
  // `on_host` are never captured in a graph, and their times come last.
  absl::StatusOr<std::vector<double>> Time(const std::vector<Step>& kinds, int steps, int repeats,
                                           const std::vector<Step>& on_host = {});

 private:
  explicit Harness(Communicator& communicator)
      : communicator_(&communicator), progress_(communicator.rank() == 0) {}

  absl::StatusOr<double> TimeOnce(const Graph& graph);

  Communicator* communicator_;
  Progress progress_;
  bool has_one_clock_ = true;
  Stream stream_;
  std::vector<Memory> memory_;
};

}  // namespace mori::bench

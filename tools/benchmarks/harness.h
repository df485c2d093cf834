// What every benchmark needs on one rank: memory, timing across ranks, and the floor.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "mori/comm/communicator.h"

namespace mori::bench {

// Puts one step of some work on a stream.
using Step = std::function<absl::Status(StreamHandle)>;

class Harness {
 public:
  static absl::StatusOr<Harness> Create(Communicator& communicator);

  Communicator& communicator() const { return *communicator_; }
  StreamHandle stream() const { return stream_.get(); }

  // Device memory that lives as long as the harness.
  absl::StatusOr<char*> Allocate(int64_t bytes);
  // Both wait for the stream.
  absl::Status Copy(void* to, const void* from, int64_t bytes);
  absl::Status Finish();

  // Collective. Every rank's `value`.
  absl::StatusOr<std::vector<int64_t>> Gather(int64_t value);

  // A plain copy by `blocks` blocks, or threads with memcpy, that reads and writes `bytes` in all.
  absl::StatusOr<Step> Floor(int64_t bytes, int blocks);

  // Collective. The microseconds of each kind of step: the median, over `repeats` replays of a
  // graph of `steps` steps, of the time from the first rank's start to the last one's end. The
  // kinds take turns, so that noise falls on all alike.
  absl::StatusOr<std::vector<double>> Time(const std::vector<Step>& kinds, int steps, int repeats);

 private:
  explicit Harness(Communicator& communicator) : communicator_(&communicator) {}

  absl::StatusOr<double> TimeOnce(const Graph& graph);

  Communicator* communicator_;
  Stream stream_;
  std::vector<Memory> memory_;
};

}  // namespace mori::bench

// `mori bench put`: times a put with a signal beside a bare flag, and long puts beside a plain
// copy. Between nodes both floors are plain sockets, and it also times the proxy alone.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "tools/benchmarks/harness.h"
#include "tools/benchmarks/report.h"

namespace mori::bench {

struct PutBenchOptions {
  std::vector<int64_t> sizes;  // the sizes of the long puts, in bytes
  // The blocks that make the long puts. Zero is 32 on a GPU, and one thread on the CPU.
  int blocks = 0;
  int laps = 1000;  // round trips in one kernel
};

// Collective, between two ranks.
absl::StatusOr<Report> RunPutBench(Communicator& communicator, const PutBenchOptions& options,
                                   Timing timing);

// Collective, on several nodes. The microseconds in which a put of 8 bytes with a signal goes from
// the first rank of one node to that of the next, and its answer comes back. The other ranks rest.
absl::StatusOr<double> TimeRoundTripBetweenNodes(Harness& harness, Timing timing);

}  // namespace mori::bench

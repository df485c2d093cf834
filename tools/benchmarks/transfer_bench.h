// `mori bench transfer`: times the transfer engine's writes and reads, in one piece and scattered,
// beside a plain copy, or over TCP beside a plain socket stream.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "mori/io/options.h"
#include "tools/benchmarks/harness.h"
#include "tools/benchmarks/report.h"

namespace mori::bench {

struct TransferBenchOptions {
  std::vector<int64_t> sizes = {64 << 20};  // the sizes of one-piece transfers, in bytes
  int pieces = 4096;                        // the pieces of a scattered transfer; zero times none
  int64_t piece_bytes = 16 << 10;
  LinkChoice link = LinkChoice::kAuto;
  bool allocated = true;  // whether the agents allocate the regions, or else register them
};

// Collective, between two ranks of one node. Rank 0 posts the transfers, and has the times.
absl::StatusOr<Report> RunTransferBench(Communicator& communicator,
                                        const TransferBenchOptions& options, Timing timing);

}  // namespace mori::bench

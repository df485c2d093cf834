// `mori bench allreduce`: times sums beside a plain copy, and checks every byte.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "mori/ops/collectives/collectives.h"
#include "tools/benchmarks/harness.h"
#include "tools/benchmarks/open_mpi.h"
#include "tools/benchmarks/report.h"

namespace mori::bench {

struct AllReduceBenchOptions {
  std::vector<int64_t> sizes;  // in bytes
  std::vector<AllReduceAlgorithm> algorithms;
  DType dtype{};  // by default bfloat16 on a GPU, and float32 on the CPU
  bool symmetric = true;
  bool in_place = false;
  CollectivesOptions collectives;
};

// Collective. With `mpi`, MPI's all-reduce is timed too, on the same buffers.
absl::StatusOr<Report> RunAllReduceBench(Communicator& communicator, AllReduceBenchOptions options,
                                         Timing timing, const OpenMpi* mpi);

}  // namespace mori::bench

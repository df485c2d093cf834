// The flags of `mori bench collectives`.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "tools/benchmarks/collectives_bench.h"
#include "tools/cli/bench_command.h"

namespace mori::cli {

class BenchCollectivesCommand final : public BenchCommand {
 public:
  explicit BenchCollectivesCommand(CLI::App& command) : BenchCommand(command) {
    for (const auto& op : bench::kCollectives) ops_.emplace_back(op.name);
    command.add_option("--ops,--op", ops_, "Which to time")->delimiter(',');
    AddSizesFlag(options_.sizes, "The bytes of a rank's larger buffer");
    command.add_option("--blocks", options_.collectives.blocks,
                       "Blocks, or CPU threads, for each rank; 0 for the default");
    AddNodeFlags();
  }

 private:
  absl::Status Resolve() override {
    for (std::string name : ops_) {
      std::ranges::replace(name, '-', '_');
      MORI_ASSIGN_OR_RETURN(options_.ops.emplace_back(),
                            ParseKeyword<bench::Collective>("--ops", name, bench::kCollectives));
    }
    return absl::OkStatus();
  }
  absl::StatusOr<bench::Report> RunRank(Communicator& communicator,
                                        const bench::OpenMpi* /*mpi*/) const override {
    return bench::RunCollectivesBench(communicator, options_, timing());
  }

  bench::CollectivesBenchOptions options_{.sizes = {4 << 10, 1 << 20, 64 << 20}};
  std::vector<std::string> ops_;
};

}  // namespace mori::cli

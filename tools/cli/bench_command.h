// What the subcommands of `mori bench` share: their ranks, their timing and their output.
#pragma once

#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "tools/benchmarks/harness.h"
#include "tools/benchmarks/open_mpi.h"
#include "tools/cli/ranks.h"

namespace mori::cli {

// A benchmark's options, which its subcommand fills when the command line is parsed.
class BenchCommand {
 public:
  BenchCommand(const BenchCommand&) = delete;
  BenchCommand& operator=(const BenchCommand&) = delete;
  virtual ~BenchCommand() = default;

  bool parsed() const { return command_.parsed(); }
  // `arguments` are this process's own. Returns an exit code.
  absl::StatusOr<int> Run(std::vector<std::string> arguments);

 protected:
  explicit BenchCommand(CLI::App& command, RankOptions defaults = {});

  void AddNodeFlags();
  void AddMpiFlag(const std::string& description);
  // Such as 8,4KiB,1M.
  void AddSizesFlag(std::vector<int64_t>& sizes, const std::string& description);
  int ranks() const { return ranks_.ranks.value_or(2); }
  bench::Timing timing() const { return timing_; }

 private:
  // Turns the words and what was left unset into options, before any rank is started.
  virtual absl::Status Resolve() { return absl::OkStatus(); }
  virtual absl::StatusOr<bench::Report> RunRank(Communicator& communicator,
                                                const bench::OpenMpi* mpi) const = 0;

  CLI::App& command_;
  bench::Timing timing_;
  RankOptions ranks_;
  bool mpi_ = false;
  bool json_ = false;
};

}  // namespace mori::cli

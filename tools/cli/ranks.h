// Runs a command's work on several ranks, however the command was started.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "mori/comm/communicator.h"

namespace mori::cli {

struct RankOptions {
  std::string device = "cpu";
  std::optional<int> ranks;  // by default the launcher's, or else two
  std::string launch = "auto";
  int nodes = 0;  // how many nodes the ranks act as if they were on; zero keeps the real nodes
  std::optional<int> connections;
  std::vector<std::string> arguments;  // this process's arguments, to start it again with
};

// Under a launcher, this process is one rank. Otherwise it starts the ranks. Returns an exit code.
absl::StatusOr<int> RunOnRanks(const RankOptions& options,
                               const std::function<absl::Status(Communicator&)>& work);

}  // namespace mori::cli

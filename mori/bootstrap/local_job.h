// Starts the ranks of a job as processes on this machine.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "mori/base/fd.h"

namespace mori {

struct RankExit {
  int rank = 0;
  int code = 0;    // if it exited
  int signal = 0;  // if it was killed

  bool ok() const { return code == 0 && signal == 0; }
};

// Each rank leads a process group of its own, and is killed if the thread that started it ends.
class LocalJob {
 public:
  // Runs `command` `ranks` times, with the variables that EnvironmentBootstrap() reads.
  static absl::StatusOr<LocalJob> Start(const std::vector<std::string>& command, int ranks);

  LocalJob(LocalJob&&) = default;
  // Kills the ranks that are left.
  ~LocalJob();

  int running() const;

  // Whether every rank that has not ended is stopped by a signal.
  bool AllStopped() const;

  // Sends `signal` to every rank that is running, and to its children.
  void Signal(int signal) const;

  // Returns a rank that has ended and has not been returned before, if there is one. The processes
  // that it left running are killed.
  std::optional<RankExit> Poll();

 private:
  LocalJob() = default;

  Fd port_;                  // reserved for rank 0
  std::vector<pid_t> pids_;  // by rank; zero once the rank has ended
};

// The command that starts this program again, with `arguments`.
std::vector<std::string> ThisProgram(std::vector<std::string> arguments);

enum class OnFailure : uint8_t { kStopTheRest, kKeepGoing };

// Runs a job to its end as a shell would: forwards signals, and returns the exit code of the first
// rank that fails. For a program that has no other thread.
absl::StatusOr<int> RunLocalJob(const std::vector<std::string>& command, int ranks,
                                OnFailure on_failure = OnFailure::kStopTheRest);

}  // namespace mori

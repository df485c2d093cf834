// For tests of groups whose ranks are processes, and that need no device.
#pragma once

#include <unistd.h>

#include <fstream>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "mori/bootstrap/group.h"
#include "mori/bootstrap/survivors.h"
#include "tests/support/flags.h"
#include "tests/support/matchers.h"
#include "tests/support/rank_processes.h"

namespace mori::testing {

inline constexpr absl::Duration kPatient = absl::Seconds(30);

// Runs `body` in a process for each rank. A test may call it once.
inline void InProcesses(int ranks, const std::function<void(Bootstrap&)>& body) {
  if (TheFlags().rank_of_job < 0) return RunRankProcesses(0, ranks);
  body(*EnvironmentBootstrap().value());
  EndRankProcess();
}

inline std::unique_ptr<Group> Join(Bootstrap& bootstrap, int node) {
  return Group::Connect(bootstrap, kPatient, {}, {absl::StrCat(node)}).value();
}

inline std::vector<pid_t> ProcessesOf(Bootstrap& bootstrap) {
  const std::vector<std::string> all =
      bootstrap.AllGather(absl::StrCat(getpid()), kPatient).value();
  std::vector<pid_t> processes;
  processes.reserve(all.size());
  for (const std::string& number : all) processes.push_back(std::stoi(number));
  return processes;
}

inline bool Eventually(const std::function<bool()>& condition) {
  for (const Deadline deadline(kPatient); !condition(); absl::SleepFor(absl::Milliseconds(5))) {
    if (deadline.passed()) return false;
  }
  return true;
}

inline bool IsStopped(pid_t process) {
  std::string line;
  std::getline(std::ifstream(absl::StrCat("/proc/", process, "/stat")), line);
  return absl::StrContains(line, ") T ");
}

// The group that the survivors of another make.
class NextGroup final : public Regrouping::Successor {
 public:
  NextGroup(int node, absl::Duration timeout) : node_(node), timeout_(timeout) {}

  absl::Status SetUp(Bootstrap& bootstrap) override {
    MORI_ASSIGN_OR_RETURN(group_, Group::Connect(bootstrap, timeout_, {}, {absl::StrCat(node_)}));
    return absl::OkStatus();
  }
  void Discard() override { group_.reset(); }
  Group& group() const { return *group_; }

 private:
  int node_;
  absl::Duration timeout_;
  std::unique_ptr<Group> group_;
};

}  // namespace mori::testing

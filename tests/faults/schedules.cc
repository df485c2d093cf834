// Runs fault schedules, each as a job of processes. docs/testing.md says what they check.
#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/time/clock.h"
#include "mori/base/deadline.h"
#include "mori/base/status.h"
#include "mori/bootstrap/local_job.h"
#include "tests/faults/holdings.h"
#include "tests/faults/rank_run.h"

ABSL_FLAG(uint64_t, seed, 0, "The first schedule");
ABSL_FLAG(uint64_t, count, 1, "How many to run");
ABSL_FLAG(bool, verbose, false, "Print each rank's error");
ABSL_FLAG(bool, as_rank, false, "For the processes that this program starts");

namespace mori::testing {
namespace {

absl::Status RunJob(const Schedule& schedule) {
  MORI_ASSIGN_OR_RETURN(
      LocalJob job,
      LocalJob::Start(ThisProgram({"--as_rank", absl::StrCat("--seed=", schedule.seed),
                                   absl::StrCat("--verbose=", absl::GetFlag(FLAGS_verbose))}),
                      schedule.ranks));
  absl::Status result;
  for (const Deadline deadline(absl::Seconds(150)); job.running() > 0;) {
    if (deadline.passed()) return absl::DeadlineExceededError("a rank hangs");
    const std::optional<RankExit> ended = job.Poll();
    if (!ended) {
      absl::SleepFor(absl::Milliseconds(2));
      continue;
    }
    const bool doomed = schedule.fault == Fault::kKill && ended->rank == schedule.victim;
    if (ended->code == 0 && ended->signal == (doomed ? SIGKILL : 0)) continue;
    // A second fault comes only if the first has led to a regrouping.
    if (schedule.second == SecondFault::kKill && ended->rank == schedule.second_victim &&
        ended->signal == SIGKILL)
      continue;
    result.Update(absl::InternalError(absl::StrCat("rank ", ended->rank, " ended with code ",
                                                   ended->code, " and signal ", ended->signal)));
  }
  return result;
}

// The ranks have `home` as their working and temporary directory.
absl::Status CheckNoFiles(const std::filesystem::path& home) {
  if (EntriesIn(home) > 0) return absl::InternalError("a file is left in the temporary directory");
  for (const auto& entry : std::filesystem::directory_iterator("/dev/shm")) {
    if (absl::StrContains(entry.path().filename().string(), "mori"))
      return absl::InternalError(absl::StrCat(entry.path().string(), " is left"));
  }
  return absl::OkStatus();
}

int RunSchedules(uint64_t first, uint64_t count) {
  std::string home = std::filesystem::temp_directory_path() / "faults.XXXXXX";
  if (mkdtemp(home.data()) == nullptr) return 2;
  setenv("TMPDIR", home.c_str(), 1);  // NOLINT(concurrency-mt-unsafe): there is no other thread
  std::filesystem::current_path(home);
  int failed = 0;
  for (uint64_t seed = first; seed < first + count; ++seed) {
    const Schedule schedule(seed);
    std::printf("%s\n", schedule.Describe().c_str());
    absl::Status status = RunJob(schedule);
    status.Update(CheckNoFiles(home));
    if (status.ok()) continue;
    std::printf("FAILED: %s; to run it again: --seed %lu\n", status.ToString().c_str(), seed);
    ++failed;
  }
  std::filesystem::remove_all(home);
  std::printf("%lu schedules, of which %d failed\n", count, failed);
  return failed == 0 ? 0 : 1;
}

}  // namespace
}  // namespace mori::testing

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  const uint64_t seed = absl::GetFlag(FLAGS_seed);
  if (!absl::GetFlag(FLAGS_as_rank))
    return mori::testing::RunSchedules(seed, absl::GetFlag(FLAGS_count));
  const absl::Status status =
      mori::testing::GoThrough(mori::testing::Schedule(seed), absl::GetFlag(FLAGS_verbose));
  if (!status.ok()) std::printf("  %s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}

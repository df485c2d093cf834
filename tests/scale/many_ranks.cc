// A job of many processes, eight to a node, with `ulimit -n 1024` and listeners' backlogs of 128.
// Its ranks meet, wait for a late one, go on without rank 0, and split. They have no device, so
// the counts are those of the control plane alone.
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <atomic>
#include <cstdio>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "mori/bootstrap/local_job.h"
#include "mori/bootstrap/split.h"
#include "mori/bootstrap/tests/jobs.h"
#include "tests/faults/holdings.h"

ABSL_FLAG(int, ranks, 160, "How many processes");
ABSL_FLAG(bool, as_rank, false, "For the processes that this program starts");

namespace mori::testing {
namespace {

constexpr absl::Duration kTimeout = absl::Seconds(240);
// Twenty relays, seven more ranks of the node with two each, and the process's own few.
constexpr int kMostDescriptors = 48;

std::atomic<int64_t> messages = 0;

// Rank 1 prints the largest of the ranks' values.
absl::Status ExpectAtMost(Group& group, const char* what, int64_t own, int64_t limit) {
  MORI_ASSIGN_OR_RETURN(const std::vector<Payload> all,
                        group.AllGather("counting", {}, {}, {absl::StrCat(own)}));
  int64_t most = 0;
  for (const Payload& one : all) most = std::max<int64_t>(most, std::stoll(one.bytes));
  if (group.rank() == 1) std::printf("%s: at most %ld\n", what, most);
  if (own <= limit) return absl::OkStatus();
  return absl::InternalError(absl::StrCat(what, ": ", own, ", which is over ", limit));
}

// The last rank is late. The others count their messages while all of them wait for it.
absl::Status WaitForALateRank(Group& group) {
  const absl::Duration interval = Group::NoticeInterval(group.size(), kTimeout);
  const absl::Duration lead = absl::Milliseconds(500) + interval;
  const absl::Duration counted = 2 * interval;
  if (group.rank() == group.size() - 1) absl::SleepFor(counted + 1.5 * lead);
  int64_t sent = 0;
  std::thread counter([&] {
    absl::SleepFor(lead);
    const int64_t before = messages;
    absl::SleepFor(counted);
    sent = messages - before;
  });
  const absl::Status status = group.AllGather("waiting").status();
  counter.join();
  MORI_RETURN_IF_ERROR(status);
  // Each of twenty relays gets a message for each pass, and each neighbour the rank's own notice.
  // On a crowded machine, the round's own messages are still being relayed too.
  const int64_t limit = 3 * (20 * Group::kPassesPerInterval + 27) * absl::Seconds(1) / interval;
  return ExpectAtMost(group, "messages a second behind a late rank",
                      sent * absl::Seconds(1) / counted, limit);
}

// On a machine with a few cores, the hub would otherwise get a thousandth of their time.
void YieldToTheHub() {
  setpriority(PRIO_PROCESS, 0, 19);
  std::ofstream("/proc/self/autogroup") << 19;
}

absl::Status RunRank() {
  MORI_ASSIGN_OR_RETURN(std::unique_ptr<Bootstrap> bootstrap, EnvironmentBootstrap());
  const int rank = bootstrap->rank();
  if (rank != 0) YieldToTheHub();
  const RankLocation location{absl::StrCat(rank / 8)};
  MORI_ASSIGN_OR_RETURN(const std::unique_ptr<Group> group,
                        Group::Connect(*bootstrap, kTimeout, {}, location));
  bootstrap.reset();
  MORI_RETURN_IF_ERROR(group->AllGather("starting").status());
  if (rank == 1) std::printf("%d ranks have met\n", group->size());
  MORI_RETURN_IF_ERROR(WaitForALateRank(*group));
  MORI_RETURN_IF_ERROR(
      ExpectAtMost(*group, "descriptors", EntriesIn("/proc/self/fd"), kMostDescriptors));

  // The error can reach a rank that is still in the last round that rank 0 takes part in.
  absl::Status loss = group->AllGather("in rank 0's last round").status();
  if (rank == 0) _exit(0);
  loss.Update(group->AllGather("missing rank 0").status());
  if (BlamedRank(loss) != 0) return absl::InternalError("rank 0 is not blamed: " + loss.ToString());
  Regrouping regrouping(*group);
  NextGroup next(rank / 8, kTimeout);
  MORI_RETURN_IF_ERROR(regrouping.Run(next));
  if (next.group().size() != group->size() - 1) return absl::InternalError("a rank was left out");
  MORI_RETURN_IF_ERROR(ExpectAtMost(next.group(), "descriptors after shrinking",
                                    EntriesIn("/proc/self/fd"), kMostDescriptors + 20));

  std::unique_ptr<Group> rail;
  MORI_RETURN_IF_ERROR(SplitGroup(next.group(), rank % 8, 0, [&](Bootstrap& part) {
    MORI_ASSIGN_OR_RETURN(rail, Group::Connect(part, kTimeout, {}, location));
    return absl::OkStatus();
  }));
  return ExpectAtMost(next.group(), "descriptors with a group for each rail too",
                      EntriesIn("/proc/self/fd"), kMostDescriptors + 20 + 14);
}

absl::Status RunJob(int ranks) {
  const rlimit limit{1024, 1024};
  if (setrlimit(RLIMIT_NOFILE, &limit) != 0) return SystemError("setrlimit");
  MORI_ASSIGN_OR_RETURN(LocalJob job, LocalJob::Start(ThisProgram({"--as_rank"}), ranks));
  for (const Deadline deadline(3 * kTimeout); job.running() > 0;) {
    if (deadline.passed()) return absl::DeadlineExceededError("a rank hangs");
    const std::optional<RankExit> ended = job.Poll();
    if (!ended) absl::SleepFor(absl::Milliseconds(50));
    if (ended && !ended->ok())
      return absl::InternalError(absl::StrCat("rank ", ended->rank, " failed"));
  }
  return absl::OkStatus();
}

}  // namespace

// Has the effect of net.core.somaxconn = 128, which only root could set.
extern "C" int __real_listen(int fd, int backlog);
extern "C" int __wrap_listen(int fd, int backlog) {
  return __real_listen(fd, std::min(backlog, 128));
}

extern "C" ssize_t __real_sendmsg(int fd, const msghdr* message, int flags);
extern "C" ssize_t __wrap_sendmsg(int fd, const msghdr* message, int flags) {
  ++messages;
  return __real_sendmsg(fd, message, flags);
}

}  // namespace mori::testing

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  const absl::Status status = absl::GetFlag(FLAGS_as_rank)
                                  ? mori::testing::RunRank()
                                  : mori::testing::RunJob(absl::GetFlag(FLAGS_ranks));
  const char* const rank = std::getenv("MORI_RANK");  // NOLINT(concurrency-mt-unsafe): none sets it
  if (!status.ok())
    std::printf("FAILED in %s: %s\n", rank == nullptr ? "the job" : rank,
                status.ToString().c_str());
  return status.ok() ? 0 : 1;
}

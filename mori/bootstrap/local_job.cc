#include "mori/bootstrap/local_job.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "mori/base/log.h"
#include "mori/base/portable.h"
#include "mori/base/socket.h"
#include "mori/base/status.h"
#include "mori/base/system.h"

namespace mori {
namespace {

// After a rank fails, the others get this long to report it before they are sent SIGTERM.
constexpr absl::Duration kTimeToReport = absl::Milliseconds(500);
// Ranks get this long to obey SIGTERM before they are sent SIGKILL.
constexpr absl::Duration kTimeToObey = absl::Seconds(5);

std::vector<char*> Pointers(const std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  std::ranges::transform(strings, pointers.begin(),
                         [](const std::string& text) { return const_cast<char*>(text.c_str()); });
  return pointers;
}

// This process's environment, with `entries` in place of any of the same names.
std::vector<std::string> EnvironmentWith(const std::vector<std::string>& entries) {
  std::vector<std::string> all = entries;
  for (char** inherited = environ; *inherited != nullptr; ++inherited) {
    const auto replaces = [inherited](const std::string& entry) {
      return absl::StartsWith(*inherited, entry.substr(0, entry.find('=') + 1));
    };
    if (std::ranges::none_of(entries, replaces)) all.emplace_back(*inherited);
  }
  return all;
}

absl::StatusOr<pid_t> Spawn(const std::vector<std::string>& command,
                            const std::vector<std::string>& environment, bool gets_input) {
  const std::vector<char*> arguments = Pointers(command);
  const std::vector<char*> variables = Pointers(environment);
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return SystemError("pipe");
  const Fd from_child(ends[0]);
  const int to_parent = ends[1];  // not an Fd, which the child would close
  const pid_t parent = getpid();
  const pid_t pid = fork();
  absl::Status forked = pid < 0 ? SystemError("starting a process") : absl::OkStatus();
  if (pid == 0) {
    // In a session of its own, a rank gets Ctrl-C once, from the launcher, and can read a terminal.
    setsid();
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    sigset_t none;
    sigemptyset(&none);
    pthread_sigmask(SIG_SETMASK, &none, nullptr);
    if (!gets_input) dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    if (getppid() == parent) execvpe(arguments[0], arguments.data(), variables.data());
    const int error = errno;
    _exit(write(to_parent, &error, sizeof(error)) < 0 ? 126 : 127);
  }
  close(to_parent);
  if (!forked.ok()) return forked;
  int error = 0;
  if (TEMP_FAILURE_RETRY(read(from_child.get(), &error, sizeof(error))) <= 0) return pid;
  waitpid(pid, nullptr, 0);
  errno = error;
  return SystemError(absl::StrCat("cannot run ", Quoted(command[0])));
}

int ReportExit(const RankExit& ended) {
  Log(LogLevel::kWarning,
      ended.signal != 0
          // NOLINTNEXTLINE(concurrency-mt-unsafe): the launcher has one thread.
          ? absl::StrCat("rank ", ended.rank, " was ended by a signal: ", strsignal(ended.signal))
          : absl::StrCat("rank ", ended.rank, " exited with code ", ended.code));
  return ended.signal != 0 ? 128 + ended.signal : ended.code;
}

}  // namespace

absl::StatusOr<LocalJob> LocalJob::Start(const std::vector<std::string>& command, int ranks) {
  MORI_RETURN_IF_ERROR(CheckRange("the number of ranks", ranks, 1, kMaxRanks));
  if (command.empty()) return InvalidArgument("there is no program to run");
  LocalJob job;
  Address address{"127.0.0.1", 0};
  MORI_ASSIGN_OR_RETURN(job.port_, ReserveTcp(address));
  MORI_ASSIGN_OR_RETURN(address.port, PortOf(job.port_));
  MORI_ASSIGN_OR_RETURN(const std::string token, RandomToken());
  for (int rank = 0; rank < ranks; ++rank) {
    const std::vector<std::string> environment =
        EnvironmentWith({absl::StrCat("MORI_RANK=", rank), absl::StrCat("LOCAL_RANK=", rank),
                         absl::StrCat("MORI_WORLD_SIZE=", ranks),
                         "MORI_ADDRESS=" + address.ToString(), "MORI_TOKEN=" + token});
    MORI_ASSIGN_OR_RETURN(const pid_t pid, Spawn(command, environment, rank == 0));
    job.pids_.push_back(pid);
  }
  return job;
}

LocalJob::~LocalJob() {
  Signal(SIGKILL);
  for (const pid_t pid : pids_) {
    if (pid != 0) TEMP_FAILURE_RETRY(waitpid(pid, nullptr, 0));
  }
}

int LocalJob::running() const {
  return static_cast<int>(std::ssize(pids_) - std::ranges::count(pids_, 0));
}

bool LocalJob::AllStopped() const {
  return std::ranges::all_of(pids_, [](pid_t pid) {
    siginfo_t info{};
    return pid == 0 ||
           (waitid(P_PID, pid, &info, WSTOPPED | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0);
  });
}

void LocalJob::Signal(int signal) const {
  for (const pid_t pid : pids_) {
    if (pid != 0) kill(-pid, signal);
  }
}

std::optional<RankExit> LocalJob::Poll() {
  for (int rank = 0; rank < std::ssize(pids_); ++rank) {
    siginfo_t info{};
    if (pids_[rank] == 0) continue;
    // Until it is collected, the rank's number cannot go to another process group.
    if (waitid(P_PID, pids_[rank], &info, WEXITED | WNOHANG | WNOWAIT) == 0) {
      if (info.si_pid == 0) continue;
      kill(-pids_[rank], SIGKILL);
      waitpid(pids_[rank], nullptr, 0);
    }
    pids_[rank] = 0;
    if (info.si_code == CLD_EXITED) return RankExit{rank, info.si_status, 0};
    return RankExit{rank, 0, info.si_status};
  }
  return std::nullopt;
}

std::vector<std::string> ThisProgram(std::vector<std::string> arguments) {
  std::error_code error;
  const std::filesystem::path path = std::filesystem::read_symlink("/proc/self/exe", error);
  arguments.insert(arguments.begin(), error ? program_invocation_name : path.string());
  return arguments;
}

absl::StatusOr<int> RunLocalJob(const std::vector<std::string>& command, int ranks,
                                OnFailure on_failure) {
  sigset_t watched;
  sigset_t before;
  sigemptyset(&watched);
  for (const int signal : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2}) {
    sigaddset(&watched, signal);
  }
  std::signal(SIGCHLD, SIG_DFL);  // if it is ignored, exit codes are thrown away
  pthread_sigmask(SIG_BLOCK, &watched, &before);
  const absl::Cleanup restore = [&] { pthread_sigmask(SIG_SETMASK, &before, nullptr); };
  MORI_ASSIGN_OR_RETURN(LocalJob job, LocalJob::Start(command, ranks));

  const bool keep_going = on_failure == OnFailure::kKeepGoing;
  int code = 0;
  int next_signal = SIGTERM;
  std::optional<Deadline> escalate;
  while (job.running() > 0) {
    const timespec tick{.tv_nsec = 50'000'000};
    const int signal = sigtimedwait(&watched, nullptr, &tick);
    if (signal > 0 && signal != SIGCHLD) job.Signal(signal);
    while (const std::optional<RankExit> ended = job.Poll()) {
      if (ended->ok() || (code != 0 && !keep_going)) continue;
      const int own_code = ReportExit(*ended);
      if (code == 0) code = own_code;
      if (!keep_going) escalate.emplace(kTimeToReport);
    }
    // The ranks that are left are all stopped. The others have finished without them, so nobody is
    // left to wake them.
    if (keep_going && job.running() < ranks && job.AllStopped()) job.Signal(SIGKILL);
    if (escalate && escalate->passed()) {
      job.Signal(std::exchange(next_signal, SIGKILL));
      escalate.emplace(kTimeToObey);
    }
  }
  return code;
}

}  // namespace mori

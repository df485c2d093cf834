#include "tests/faults/injector.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <ctime>
#include <functional>
#include <vector>

#include "absl/time/clock.h"

namespace mori::testing {
namespace {

constexpr absl::Duration kBrief = absl::Milliseconds(150);

// How many requests of each kind are granted before one is refused. A negative count grants all.
std::atomic<int> memory_left = -1;
std::atomic<int> descriptors_left = -1;
std::atomic<bool> has_refused = false;
// How many messages are sent before the second fault strikes. With a negative count it does not.
std::atomic<int> messages_left = -1;
std::function<void()> second_strike;

bool Refuses(std::atomic<int>& left, int error) {
  if (left < 0 || left.fetch_sub(1) != 0) return false;
  has_refused = true;
  errno = error;
  return true;
}

// The kernel sends the signal, so it also reaches a process that is stopped.
void SignalAfter(absl::Duration time, int signal) {
  sigevent event{};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = signal;
  timer_t timer{};
  const itimerspec when{.it_interval = {}, .it_value = absl::ToTimespec(time)};
  if (timer_create(CLOCK_MONOTONIC, &event, &timer) != 0 ||
      timer_settime(timer, 0, &when, nullptr) != 0)
    abort();
}

void Stop(absl::Duration outage) {
  // The later signals are for a process so slow that it stops only after the first SIGCONT.
  for (int i = 0; i < 8; ++i) SignalAfter(outage + i * i * kBrief, SIGCONT);
  raise(SIGSTOP);
}

void CutConnection(int pick) {
  std::vector<int> connected;
  for (int fd = STDERR_FILENO + 1; fd < 1024; ++fd) {
    sockaddr_storage peer{};
    socklen_t size = sizeof(peer);
    if (getpeername(fd, reinterpret_cast<sockaddr*>(&peer), &size) == 0) connected.push_back(fd);
  }
  if (!connected.empty()) shutdown(connected[pick % connected.size()], SHUT_RDWR);
}

}  // namespace

void FaultInjector::SetOff() {
  const absl::Duration outage = schedule_.outlasts_deadline() ? outage_ : kBrief;
  const auto at_moment = [this](auto strike) {
    timed_ = std::thread([this, strike] {
      absl::SleepFor(schedule_.moment);
      strike();
    });
  };
  switch (schedule_.fault) {
    case Fault::kKill:
      return at_moment([] { raise(SIGKILL); });
    case Fault::kBriefStop:
    case Fault::kLongStop:
      return at_moment([outage] { Stop(outage); });
    case Fault::kBriefDelay:
    case Fault::kLongDelay:
      return absl::SleepFor(outage);
    case Fault::kCut:
      return at_moment([this] { CutConnection(schedule_.pick); });
    case Fault::kNoMemory:
      memory_left = schedule_.pick;
      return;
    case Fault::kNoDescriptor:
      descriptors_left = schedule_.pick;
      return;
    case Fault::kBadRegistration:
      spoils_registration_ = true;
      return;
  }
}

void FaultInjector::SetOffSecond() {
  switch (schedule_.second) {
    case SecondFault::kNone:
      return;
    case SecondFault::kNoDescriptor:
      descriptors_left = schedule_.second_pick;
      return;
    case SecondFault::kKill:
      second_strike = [] { raise(SIGKILL); };
      break;
    case SecondFault::kBriefStop:
      second_strike = [] { Stop(kBrief); };
      break;
    case SecondFault::kLongStop:
      second_strike = [outage = outage_] { Stop(outage); };
      break;
  }
  messages_left = schedule_.second_pick;
}

void FaultInjector::Finish() {
  if (timed_.joinable()) timed_.join();
  memory_left = descriptors_left = -1;
  if (messages_left.exchange(-1) >= 0) second_strike();
  spoils_registration_ = false;
}

bool FaultInjector::HasRefused() { return has_refused; }

extern "C" ssize_t __real_sendmsg(int fd, const msghdr* message, int flags);
extern "C" ssize_t __wrap_sendmsg(int fd, const msghdr* message, int flags) {
  if (messages_left >= 0 && messages_left.fetch_sub(1) == 0) second_strike();
  return __real_sendmsg(fd, message, flags);
}

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are lists.
#define MORI_WRAP(Result, name, parameters, arguments, left, error, refusal) \
  extern "C" Result __real_##name parameters;                                \
  extern "C" Result __wrap_##name parameters {                               \
    return Refuses(left, error) ? refusal : __real_##name arguments;         \
  }
// NOLINTEND(bugprone-macro-parentheses)

MORI_WRAP(void*, mmap, (void* at, size_t bytes, int access, int flags, int fd, off_t offset),
          (at, bytes, access, flags, fd, offset), memory_left, ENOMEM, MAP_FAILED)
MORI_WRAP(int, ftruncate, (int fd, off_t bytes), (fd, bytes), memory_left, ENOMEM, -1)
MORI_WRAP(int, posix_memalign, (void** out, size_t alignment, size_t bytes),
          (out, alignment, bytes), memory_left, ENOMEM, ENOMEM)
MORI_WRAP(int, memfd_create, (const char* name, unsigned flags), (name, flags), descriptors_left,
          EMFILE, -1)
MORI_WRAP(int, eventfd, (unsigned count, int flags), (count, flags), descriptors_left, EMFILE, -1)
MORI_WRAP(int, socket, (int family, int type, int protocol), (family, type, protocol),
          descriptors_left, EMFILE, -1)
MORI_WRAP(int, accept4, (int fd, sockaddr* peer, socklen_t* size, int flags),
          (fd, peer, size, flags), descriptors_left, EMFILE, -1)

}  // namespace mori::testing

// Deadlines, which do not come nearer while the process is stopped.
#pragma once

#include <algorithm>
#include <chrono>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "mori/base/running_clock.h"

namespace mori {

inline constexpr absl::Duration kDefaultTimeout = absl::Seconds(120);
inline constexpr absl::Duration kMaxTimeout = absl::Hours(24 * 365);

inline absl::Status CheckTimeout(absl::Duration timeout) {
  if (timeout > absl::ZeroDuration() && timeout <= kMaxTimeout) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("the timeout is ", absl::FormatDuration(timeout),
                                                 ", but must be above zero and at most a year"));
}

// A time on the RunningClock. That clock must be read often, so a wait for a deadline sleeps only
// for as long as NextLook() or PollMilliseconds() says, and then checks passed().
class Deadline {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Deadline(absl::Duration from_now)
      : at_(RunningClock::Now() + absl::ToChronoNanoseconds(std::min(from_now, 2 * kMaxTimeout))) {}

  bool passed() const { return RunningClock::Now() >= at_; }
  bool operator<(const Deadline& other) const { return at_ < other.at_; }

  // When to check the deadline again, for a condition variable's wait.
  Clock::time_point NextLook() const { return Clock::now() + Slice(); }
  // How long until the deadline is to be checked again, as poll() takes it.
  int PollMilliseconds() const {
    return static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(Slice()).count());
  }

 private:
  std::chrono::nanoseconds Slice() const {
    return std::clamp<std::chrono::nanoseconds>(at_ - RunningClock::Now(), {},
                                                RunningClock::kLookInterval);
  }

  std::chrono::nanoseconds at_;
};

}  // namespace mori

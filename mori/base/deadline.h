// Deadlines on the monotonic clock.
#pragma once

#include <algorithm>
#include <chrono>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"

namespace mori {

inline constexpr absl::Duration kDefaultTimeout = absl::Seconds(120);
inline constexpr absl::Duration kMaxTimeout = absl::Hours(24 * 365);

inline absl::Status CheckTimeout(absl::Duration timeout) {
  if (timeout > absl::ZeroDuration() && timeout <= kMaxTimeout) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("the timeout is ", absl::FormatDuration(timeout),
                                                 ", but must be above zero and at most a year"));
}

class Deadline {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Deadline(absl::Duration from_now)
      : at_(Clock::now() + absl::ToChronoNanoseconds(std::min(from_now, 2 * kMaxTimeout))) {}

  bool passed() const { return Clock::now() >= at_; }
  Clock::time_point at() const { return at_; }

  // The time left, rounded up and capped at a minute, as poll() takes it.
  int PollMilliseconds() const {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(at_ - Clock::now());
    return static_cast<int>(std::clamp<int64_t>(left.count(), 0, 60'000));
  }

 private:
  Clock::time_point at_;
};

}  // namespace mori

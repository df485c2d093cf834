// A clock that stands still while this process does: stopped by a signal, frozen with its cgroup,
// or starved. Time limits use it, so that a suspended job blames no peer when it wakes.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace mori {

// No system call tells a process that it was stopped. So every wait reads this clock at least each
// kLookInterval, and the clock advances by at most kLongestStep between two readings.
class RunningClock {
 public:
  static constexpr std::chrono::milliseconds kLookInterval{50};
  static constexpr std::chrono::milliseconds kLongestStep{200};

  // Thread-safe, and takes no lock.
  static std::chrono::nanoseconds Now() {
    constexpr int64_t kStep = std::chrono::nanoseconds(kLongestStep).count();
    int64_t skipped = skipped_.load();
    while (true) {
      const std::chrono::nanoseconds steady = std::chrono::steady_clock::now().time_since_epoch();
      const int64_t now = steady.count() - skipped;
      int64_t last = last_.load();
      if (now - last > kStep) {
        const int64_t more = skipped + now - last - kStep / 2;
        if (skipped_.compare_exchange_strong(skipped, more)) skipped = more;
        continue;
      }
      // Rare writes keep the cache line shared among threads that spin.
      if (now - last > kStep / 32) last_.compare_exchange_strong(last, now);
      return std::chrono::nanoseconds(now);
    }
  }

 private:
  static inline std::atomic<int64_t> skipped_ = 0;
  static inline std::atomic<int64_t> last_ = 0;  // a recent reading
};

}  // namespace mori

#include "mori/verbs/internal/light_mutex.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <ctime>

namespace mori::verbs {

// A thread that has slept leaves `has_sleeper_` set, so that its own Unlock() wakes the next.
[[gnu::noinline]] void LightMutex::Contend() {
  constexpr timespec kLongestSleep{0, 1'000'000};
  for (has_sleeper_ = true; held_.exchange(1) != 0; has_sleeper_ = true)
    syscall(SYS_futex, &held_, FUTEX_WAIT_PRIVATE, 1, &kLongestSleep);
}

[[gnu::noinline]] void LightMutex::Wake() {
  if (has_sleeper_.exchange(false)) syscall(SYS_futex, &held_, FUTEX_WAKE_PRIVATE, 1);
}

}  // namespace mori::verbs

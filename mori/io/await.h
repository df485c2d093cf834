// A wait on a condition that has a deadline, and that an interrupt ends.
#pragma once

#include <condition_variable>
#include <mutex>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "mori/base/deadline.h"
#include "mori/base/interrupt.h"
#include "mori/base/mutex.h"
#include "mori/base/wait_limit.h"

namespace mori::io {

// Waits on `changed`, and returns whether `done` has come true by the deadline. It calls `done`,
// with `lock` held, at least every `period`.
template <class Condition, class Lock>
absl::StatusOr<bool> Await(Condition& changed, Lock& lock, Deadline deadline,
                           absl::FunctionRef<bool()> done,
                           std::chrono::milliseconds period = Interrupt::kInterval) {
  while (!done()) {
    if (deadline.passed()) return false;
    if (changed.wait_until(lock, std::min(deadline.NextLook(), Deadline::Clock::now() + period),
                           done))
      break;
    lock.unlock();
    const bool interrupted = Interrupt::Asked();
    lock.lock();
    if (interrupted) return absl::CancelledError("the wait was interrupted");
  }
  return true;
}

// Await() for the holder of a Mutex. `done` runs under the mutex, which is held again on return.
inline absl::StatusOr<bool> Await(std::condition_variable& changed, MutexLock& lock,
                                  Deadline deadline, absl::FunctionRef<bool()> done) {
  return Await(changed, static_cast<std::unique_lock<std::mutex>&>(lock), deadline, done);
}

}  // namespace mori::io

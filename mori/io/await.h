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

// Waits on `changed`, and returns whether `done` has come true by the deadline. It calls `done`
// with the mutex, which is held again on return.
inline absl::StatusOr<bool> Await(std::condition_variable& changed, MutexLock& held,
                                  Deadline deadline, absl::FunctionRef<bool()> done) {
  std::unique_lock<std::mutex>& lock = held;
  while (!done()) {
    if (deadline.passed()) return false;
    const auto next_question = Deadline::Clock::now() + Interrupt::kInterval;
    if (changed.wait_until(lock, std::min(deadline.NextLook(), next_question), done)) break;
    lock.unlock();
    const bool interrupted = Interrupt::Asked();
    lock.lock();
    if (interrupted) return absl::CancelledError("the wait was interrupted");
  }
  return true;
}

}  // namespace mori::io

// std::mutex and its lock, with the marks by which clang checks ABSL_GUARDED_BY and its kin.
#pragma once

#include <mutex>

#include "absl/base/thread_annotations.h"

namespace mori {

class ABSL_LOCKABLE Mutex {
 public:
  void Lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { mutex_.lock(); }
  bool TryLock() ABSL_EXCLUSIVE_TRYLOCK_FUNCTION(true) { return mutex_.try_lock(); }
  void Unlock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }

  // Tells clang that the mutex is held where it cannot follow, as in a callback. It has no code.
  void AssumeHeld() const ABSL_ASSERT_EXCLUSIVE_LOCK() {}

 private:
  friend class MutexLock;

  std::mutex mutex_;
};

// Holds a Mutex for a scope. A std::condition_variable waits on it.
class ABSL_SCOPED_LOCKABLE MutexLock : public std::unique_lock<std::mutex> {
 public:
  explicit MutexLock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex)
      : unique_lock(mutex.mutex_) {}
  // Takes over a mutex that is held, as after TryLock().
  MutexLock(Mutex& mutex, std::adopt_lock_t adopt) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex)
      : unique_lock(mutex.mutex_, adopt) {}
  ~MutexLock() ABSL_UNLOCK_FUNCTION() {}

  void Lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { lock(); }
  void Unlock() ABSL_UNLOCK_FUNCTION() { unlock(); }

 private:
  using unique_lock::lock;
  using unique_lock::unlock;
};

}  // namespace mori

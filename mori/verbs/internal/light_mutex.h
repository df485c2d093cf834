// A mutex for the posting path. Taking and releasing it costs one atomic instruction, where a
// std::mutex costs two, and two calls.
#pragma once

#include <atomic>
#include <cstdint>

#include "absl/base/thread_annotations.h"

namespace mori::verbs {

class ABSL_LOCKABLE LightMutex {
 public:
  void Lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() {
    if (held_.exchange(1, std::memory_order_acquire) != 0) [[unlikely]]
      Contend();
  }
  // No fence orders the load after the store, so this can miss a thread that is just going to
  // sleep. Sleeps are therefore short.
  void Unlock() ABSL_UNLOCK_FUNCTION() {
    held_.store(0, std::memory_order_release);
    if (has_sleeper_.load(std::memory_order_relaxed)) [[unlikely]]
      Wake();
  }

  // As Mutex::AssumeHeld().
  void AssumeHeld() const ABSL_ASSERT_EXCLUSIVE_LOCK() {}

 private:
  void Contend();
  void Wake();

  std::atomic<uint32_t> held_ = 0;
  std::atomic<bool> has_sleeper_ = false;
};

// Holds a LightMutex for a scope, and must not outlive it. A std::condition_variable_any waits on
// it.
class ABSL_SCOPED_LOCKABLE LightLock {
 public:
  explicit LightLock(LightMutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : mutex_(mutex) {
    mutex.Lock();
  }
  LightLock(const LightLock&) = delete;
  LightLock& operator=(const LightLock&) = delete;
  ~LightLock() ABSL_UNLOCK_FUNCTION() {
    if (holds_) mutex_.Unlock();
  }

  void Lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { lock(); }
  void Unlock() ABSL_UNLOCK_FUNCTION() { unlock(); }

  // For condition variables.
  void lock() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    mutex_.Lock();
    holds_ = true;
  }
  void unlock() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    holds_ = false;
    mutex_.Unlock();
  }

 private:
  LightMutex& mutex_;
  bool holds_ = true;
};

}  // namespace mori::verbs

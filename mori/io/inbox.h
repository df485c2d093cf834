// What an agent's peers have to tell its user.
#pragma once

#include <vector>

#include "mori/base/mutex.h"
#include "mori/base/status.h"
#include "mori/io/await.h"

namespace mori::io {

// A queue of items that is bounded in bytes. Thread-safe.
template <class T>
class Inbox {
 public:
  static constexpr int64_t kMaxBytes = 256 << 20;

  // Adds an item, or refuses it if the user has left too much unread. Otherwise it calls
  // `accepted`, which no Take() overlaps.
  absl::Status Put(T item, size_t bytes, absl::FunctionRef<void()> accepted = [] {}) {
    const MutexLock lock(mutex_);
    if (bytes_ > kMaxBytes)
      return absl::ResourceExhaustedError(
          absl::StrCat(bytes_, " bytes of notifications have not been taken"));
    bytes_ += static_cast<int64_t>(bytes + sizeof(T));
    items_.push_back(std::move(item));
    accepted();
    changed_.notify_all();
    return absl::OkStatus();
  }

  // Takes all items. It waits for the first, and gives none after `timeout`.
  absl::StatusOr<std::vector<T>> Take(absl::Duration timeout) {
    MORI_RETURN_IF_ERROR(CheckWait(timeout));
    MutexLock lock(mutex_);
    MORI_RETURN_IF_ERROR(Await(changed_, lock, Deadline(timeout), [&] {
                           mutex_.AssumeHeld();
                           return !items_.empty() || closed_;
                         }).status());
    if (items_.empty() && closed_) return absl::FailedPreconditionError("the agent is closed");
    bytes_ = 0;
    return std::exchange(items_, {});
  }

  void Close() {
    const MutexLock lock(mutex_);
    closed_ = true;
    changed_.notify_all();
  }

 private:
  Mutex mutex_;
  std::condition_variable changed_;
  std::vector<T> items_ ABSL_GUARDED_BY(mutex_);
  int64_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace mori::io

// What an agent's peers have to tell its user.
#pragma once

#include <vector>

#include "mori/base/status.h"
#include "mori/io/await.h"

namespace mori::io {

// Thread-safe.
template <class T>
class Inbox {
 public:
  static constexpr int64_t kMaxBytes = 256 << 20;

  // Refuses it if the user has left too much unread. Otherwise it calls `accepted`, which no Take()
  // overlaps.
  absl::Status Put(T item, size_t bytes, absl::FunctionRef<void()> accepted = [] {}) {
    const std::scoped_lock lock(mutex_);
    if (bytes_ > kMaxBytes)
      return absl::ResourceExhaustedError(
          absl::StrCat(bytes_, " bytes of notifications have not been taken"));
    bytes_ += static_cast<int64_t>(bytes + sizeof(T));
    items_.push_back(std::move(item));
    accepted();
    changed_.notify_all();
    return absl::OkStatus();
  }

  // All that there is, once there is something, or after `timeout` nothing.
  absl::StatusOr<std::vector<T>> Take(absl::Duration timeout) {
    MORI_RETURN_IF_ERROR(CheckWait(timeout));
    std::unique_lock lock(mutex_);
    MORI_RETURN_IF_ERROR(Await(changed_, lock, Deadline(timeout), [&] {
                           return !items_.empty() || closed_;
                         }).status());
    if (items_.empty() && closed_) return absl::FailedPreconditionError("the agent is closed");
    bytes_ = 0;
    return std::exchange(items_, {});
  }

  void Close() {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<T> items_;
  int64_t bytes_ = 0;
  bool closed_ = false;
};

}  // namespace mori::io

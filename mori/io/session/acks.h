// The notifications that a session has sent, until the peer has said whether it has taken each.
#pragma once

#include <deque>
#include <functional>
#include <optional>

#include "mori/base/deadline.h"

namespace mori::io {

// Acks come in the order of their notifications. Not thread-safe.
class Acks {
 public:
  // Called once, with the peer's answer or with the reason that there will be none.
  using Done = std::function<void(const absl::Status&)>;

  explicit Acks(absl::Duration timeout) : timeout_(timeout) {}

  bool empty() const { return awaited_.empty(); }
  // Returns the notification's number, which counts from 1.
  uint64_t Expect(Done done);
  // Gives the peer's answer to the oldest notification. Fails if no ack is due.
  absl::Status Take(const absl::Status& answer);
  // Cancels the wait for an ack. A notification cannot be called back, so the wait ends only after
  // a grace period, in which the peer can still tell what became of it.
  void Cancel(uint64_t number);
  // Ends the cancelled waits whose grace period has passed. Fails if no ack has come for the
  // timeout.
  absl::Status CheckDeadlines();
  void FailAll(const absl::Status& why);

 private:
  void End(uint64_t number, const absl::Status& status);

  const absl::Duration timeout_;
  uint64_t answered_ = 0;
  std::deque<Done> awaited_;  // null once a cancel has ended the wait
  std::deque<std::pair<uint64_t, Deadline>> cancelled_;
  std::optional<Deadline> stall_;
};

}  // namespace mori::io

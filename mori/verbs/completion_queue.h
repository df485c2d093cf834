// Where the completions of one or more endpoints arrive.
#pragma once

#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "mori/verbs/request.h"

namespace mori {

namespace verbs {
class Poller;
}

// Thread-safe. Copies share one queue. It never overflows: completions wait in it until they are
// taken.
class RdmaCompletionQueue {
 public:
  explicit RdmaCompletionQueue(std::shared_ptr<verbs::Poller> poller)
      : poller_(std::move(poller)) {}

  // Fills the start of `completions` with those that are ready, and returns how many.
  absl::StatusOr<int> Poll(std::span<RdmaCompletion> completions) const;

  // Like Poll(), but waits for a completion, and returns zero if none comes within `timeout`. It
  // spins briefly, then sleeps until the NIC's interrupt.
  absl::StatusOr<int> Wait(std::span<RdmaCompletion> completions, absl::Duration timeout) const;

  // Returns a file descriptor for an event loop. The queue owns it, and it is always the same.
  // After this call it is readable when there may be a completion, also one that came before the
  // call. Then call Poll(), and Arm() again.
  absl::StatusOr<int> Arm() const;

 private:
  friend class RdmaDeviceContext;

  std::shared_ptr<verbs::Poller> poller_;
};

}  // namespace mori

// Reads and writes that are under way.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace mori {

namespace io {
struct TransferState;
}

// One run of a batch. Thread-safe. Copies share the transfer, and it goes on when all are gone.
//
// Once it has ended, in any way, its local memory is not touched again. Success means that the
// bytes are readable at their destination, and that the peer has the notification, if there is one.
// After anything else, the bytes may be there in part.
class Transfer {
 public:
  explicit Transfer(std::shared_ptr<io::TransferState> state) : state_(std::move(state)) {}

  // True if the transfer has succeeded, false if it is under way, or else its failure.
  absl::StatusOr<bool> Poll() const { return Wait(absl::ZeroDuration()); }
  // Waits for the transfer to end, and gives true or its failure. After `timeout` it gives false,
  // and cancels nothing.
  absl::StatusOr<bool> Wait(absl::Duration timeout) const;

  // Whether all `transfers` have ended within `timeout`. If so, it gives the first failure among
  // them.
  static absl::StatusOr<bool> WaitAll(std::span<const Transfer> transfers, absl::Duration timeout);
  // The index of a transfer that has ended, in any way, or none after `timeout`.
  static absl::StatusOr<std::optional<size_t>> WaitAny(std::span<const Transfer> transfers,
                                                       absl::Duration timeout);

  // Makes the transfer end soon with kCancelled and no notification, unless it has ended. That
  // needs nothing of the peer. Bytes that have been sent can still land there. If its notification
  // has been sent, it succeeds once the peer has that, or else is cancelled after a second.
  void Cancel() const;

 private:
  std::shared_ptr<io::TransferState> state_;
};

}  // namespace mori

// What copies of a Transfer share.
#pragma once

#include "mori/io/session/session.h"

namespace mori::io {

struct TransferState : std::enable_shared_from_this<TransferState> {
  void End(absl::Status result);
  // Sends a notification, and ends the transfer when the peer's ack comes. It needs the lock of the
  // session's loop, and so do `work` and `notification`.
  void EndWithNotification(absl::string_view message);

  std::shared_ptr<Session> session;
  std::weak_ptr<Work> work;
  uint64_t notification = 0;  // the notification's number, once it has been sent
  std::atomic<bool> ended = false;
  absl::Status status;  // valid once `ended` is set
};

}  // namespace mori::io

// What copies of a Transfer share.
#pragma once

#include "mori/io/peer.h"

namespace mori::io {

struct TransferState : std::enable_shared_from_this<TransferState> {
  void End(absl::Status result);
  // Sends a notification, and ends the transfer when the peer's ack comes. The caller drives
  // `session`, which is that of `peer`.
  void EndWithNotification(transport::Session& session, absl::string_view message);

  std::shared_ptr<Peer> peer;
  // Only whoever drives the peer's session may use `work` and `notification`.
  std::weak_ptr<transport::Work> work;
  uint64_t notification = 0;  // the notification's number, once it has been sent
  std::atomic<bool> ended = false;
  absl::Status status;  // valid once `ended` is set
};

}  // namespace mori::io

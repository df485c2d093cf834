// What copies of a Transfer share.
#pragma once

#include "mori/io/peer.h"

namespace mori::io {

struct TransferState : std::enable_shared_from_this<TransferState> {
  void End(absl::Status result);
  // Ends it with the peer's ack. The caller drives `session`, which is that of `peer`.
  void EndWithNotification(transport::Session& session, absl::string_view message);

  std::shared_ptr<Peer> peer;
  // The session guards these two.
  std::weak_ptr<transport::Work> work;
  uint64_t notification = 0;  // its number, once it has been sent
  std::atomic<bool> ended = false;
  absl::Status status;  // once it has
};

}  // namespace mori::io

// The target's end of a link within one node.
#pragma once

#include "mori/base/message_socket.h"
#include "mori/io/node/protocol.h"
#include "mori/io/session/buffer.h"

namespace mori::io {

class NodeTarget {
 public:
  // `greeting` gets what NodeLink::Create() needs.
  static absl::StatusOr<std::unique_ptr<NodeTarget>> Create(Message& greeting);

  // What lets the initiator reach a buffer.
  struct Offer {
    std::string bytes;
    std::vector<std::shared_ptr<const Fd>> fds;
  };
  static Offer OfferOf(const Buffer& buffer);

  // The initiator starts no further copy until it has been told of this withdrawal.
  void CountWithdrawal() { ++guard().withdrawals; }
  // Whether the initiator cannot be using what has been withdrawn, even if it has not said so.
  bool Fenced() const { return guard().idle(); }

 private:
  RevocationGuard& guard() const { return *reinterpret_cast<RevocationGuard*>(page_.get()); }

  Memory page_;
};

}  // namespace mori::io

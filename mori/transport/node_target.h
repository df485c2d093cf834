// The target's end of a link within one node.
#pragma once

#include "mori/transport/link.h"
#include "mori/transport/node_protocol.h"

namespace mori::transport {

class NodeTarget final : public LinkTarget {
 public:
  // `greeting` gets what NodeLink::Create() needs.
  static absl::StatusOr<std::unique_ptr<NodeTarget>> Create(Message& greeting);

  AccessOffer Grant(const std::shared_ptr<Buffer>& buffer) override;
  void Withdraw(const Buffer& /*buffer*/) override { ++guard().withdrawals; }
  // Counts a withdrawal that the initiator is never told of, so it starts no further copy.
  void Close() override { ++guard().withdrawals; }
  bool Fenced() const override { return guard().idle(); }
  bool CanForce() const override { return false; }

 private:
  RevocationGuard& guard() const { return *reinterpret_cast<RevocationGuard*>(page_.get()); }

  Memory page_;
};

}  // namespace mori::transport

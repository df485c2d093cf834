// The target's end of a verbs link. It only makes endpoints: the NICs do the rest.
#pragma once

#include "mori/transport/link.h"

namespace mori::transport {

// The initiator's control message about a rail has the rail's number, the target's NIC for it, and
// a handle. The target destroys that rail's endpoint, and connects a new one unless the handle is
// empty. It answers with the number, and a handle or an error. So an answer also says that nothing
// more lands from the old endpoint.
class VerbsTarget final : public LinkTarget {
 public:
  VerbsTarget(std::span<const Nic> nics, ControlSender send_control)
      : nics_(nics), send_control_(std::move(send_control)) {}

  // The addresses of this side's ports, for VerbsLink::Create().
  std::string Greeting() const;

  absl::Status Take(WireReader& message) override;
  AccessOffer Grant(const std::shared_ptr<Buffer>& buffer) override;
  void Close() override { endpoints_.clear(); }
  bool Fenced() const override { return endpoints_.empty(); }

 private:
  absl::StatusOr<RdmaEndpoint> Connect(const Nic& nic, const std::string& handle) const;

  std::span<const Nic> nics_;
  ControlSender send_control_;
  std::map<int, RdmaEndpoint> endpoints_;
};

// An endpoint that posts nothing, to learn a port's addresses or to be written to.
absl::StatusOr<RdmaEndpoint> PassiveEndpoint(const Nic& nic);

}  // namespace mori::transport

#include "mori/transport/verbs_target.h"

namespace mori::transport {

absl::StatusOr<RdmaEndpoint> PassiveEndpoint(const Nic& nic) {
  return nic.context.CreateRdmaEndpoint(
      {.port = nic.port, .send_depth = 1, .receive_depth = 1, .pieces = 1, .inline_bytes = 0});
}

std::string VerbsTarget::Greeting() const {
  WireWriter greeting;
  greeting.Int(std::ssize(nics_));
  for (const Nic& nic : nics_) {
    const absl::StatusOr<RdmaEndpoint> endpoint = PassiveEndpoint(nic);
    greeting.String(endpoint.ok() ? endpoint->handle().Serialize() : "");
  }
  return greeting.Take();
}

absl::StatusOr<RdmaEndpoint> VerbsTarget::Connect(const Nic& nic, const std::string& handle) const {
  MORI_ASSIGN_OR_RETURN(const RdmaEndpointHandle peer, RdmaEndpointHandle::Parse(handle));
  MORI_ASSIGN_OR_RETURN(RdmaEndpoint endpoint, PassiveEndpoint(nic));
  MORI_RETURN_IF_ERROR(nic.context.ConnectEndpoint(endpoint, peer));
  return endpoint;
}

absl::Status VerbsTarget::Take(WireReader& message) {
  const int rail = message.Int(0, kMaxNics - 1);
  const Nic& nic = nics_[message.Int<int64_t>(0, std::ssize(nics_) - 1)];
  const std::string handle = message.String();
  MORI_RETURN_IF_ERROR(message.Finish("a request for a rail"));
  endpoints_.erase(rail);
  const absl::StatusOr<RdmaEndpoint> endpoint = Connect(nic, handle);
  if (endpoint.ok()) endpoints_.emplace(rail, *endpoint);
  WireWriter answer;
  answer.Int(rail).String(endpoint.ok() ? endpoint->handle().Serialize() : "");
  send_control_(answer.String(endpoint.status().message()).Take());
  return absl::OkStatus();
}

LinkTarget::AccessOffer VerbsTarget::Grant(const std::shared_ptr<Buffer>& buffer) {
  const auto regions = buffer->RegisteredWith(nics_);
  WireWriter offer;
  offer.Error({regions.status().code(), -1, std::string(regions.status().message())});
  for (size_t i = 0; regions.ok() && i < nics_.size(); ++i)
    offer.String((*regions)[i].Descriptor());
  return {offer.Take()};
}

}  // namespace mori::transport

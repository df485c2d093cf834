// What all of an agent's connections share, and how they start.
#pragma once

#include "mori/base/address.h"
#include "mori/base/settings.h"
#include "mori/base/track.h"
#include "mori/io/options.h"
#include "mori/io/peer.h"
#include "mori/transport/establish.h"

namespace mori::io {

// An agent's identity, settings, NICs and regions. Thread-safe.
class AgentContext {
 public:
  absl::Status Configure(const std::string& name, const AgentOptions& options);

  // The Unix socket of the agent that is bound to a numeric address. Only its user gets in.
  std::string LocalName(const Address& bound) const;
  bool takes_local() const { return link == LinkChoice::kAuto || link == LinkChoice::kLocal; }
  // The agent's RDMA ports. Each call opens those that have come up since the last.
  absl::StatusOr<std::span<const transport::Nic>> Nics() { return nics_->Refresh(); }
  transport::LinkOptions LinkOptionsFor(transport::Direct direct);
  // Adds a work that finishes now to the trace. Requires a `track`.
  void Trace(const std::string& peer, const transport::Work& work) const;

  Identity identity;
  std::string token;
  std::string given_token;  // the token that the user gave, and so likely the peers' token too
  std::string interfaces;
  LinkChoice link = LinkChoice::kAuto;
  Transport between_nodes = Transport::kAuto;
  absl::Duration timeout;
  transport::Directory directory;
  std::unique_ptr<Track> track;  // null without MORI_TRACE

 private:
  std::string node_id_;
  int queue_depth_ = 0;
  std::unique_ptr<transport::NicList> nics_;
};

// After its token, a connection says what it is for. A session has two, with the same nonce.
struct Hello {
  enum class Role : uint8_t { kInquiry, kControl, kData };

  Message Serialize() const;
  static absl::StatusOr<Hello> Parse(const Message& message);

  Role role{};
  std::string nonce;
  Identity identity;
  std::string token;  // over a Unix socket, where it may be empty
  Transport between_nodes{};
};

// The answer to an inquiry, or on a session's control connection.
struct Welcome {
  Message Serialize() const;
  // A refusal in the message becomes the error.
  static absl::StatusOr<Welcome> Parse(const Message& message);

  absl::Status refusal;
  Identity identity;
  std::string token;  // the token that answers an inquiry
  transport::Direct direct{};
};

// Makes the handler of a peer's notifications.
using Listen = std::function<transport::NotificationHandler(const Identity&)>;

}  // namespace mori::io

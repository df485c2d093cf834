// What all of an agent's sessions share.
#pragma once

#include "mori/base/address.h"
#include "mori/base/settings.h"
#include "mori/base/track.h"
#include "mori/io/options.h"
#include "mori/io/session/directory.h"
#include "mori/io/session/session.h"

namespace mori::io {

// An agent's identity, settings, NICs and regions. Thread-safe.
class AgentContext {
 public:
  absl::Status Configure(const std::string& name, const AgentOptions& options);

  // The Unix socket of the agent that is bound to a numeric address. Only its user gets in.
  std::string LocalName(const Address& bound) const;
  const std::string& interfaces() const { return settings_.socket_interfaces; }
  bool takes_local() const { return link == LinkChoice::kAuto || link == LinkChoice::kLocal; }
  // The link between nodes that was asked for.
  Transport transport() const { return settings_.transport; }
  bool needs_nics() const { return transport() > Transport::kTcp; }
  // The agent's NICs. Each call opens those that have come up since the last, and keeps the others.
  absl::StatusOr<net::Nics> Nics();

  // What a session with `peer` starts from. It has no nonce yet.
  absl::StatusOr<SessionSetup> SetupFor(const Identity& peer, MessageSocket control,
                                        MessageSocket data, bool same_node, net::Nics nics) const;
  // What adds a peer's works to the trace. Null without MORI_TRACE.
  std::function<void(const Work&)> TracerFor(const std::string& peer) const;

  Identity identity;
  std::string token;
  std::string given_token;  // the token that the user gave, and so likely the peers' token too
  LinkChoice link = LinkChoice::kAuto;
  absl::Duration timeout;
  std::shared_ptr<Directory> directory;
  std::shared_ptr<Track> track;
  // Makes the handler of a peer's notifications.
  std::function<NotificationHandler(const Identity&)> listen;

 private:
  Settings settings_;
  int queue_depth_ = 0;
  Mutex mutex_;
  net::Nics nics_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace mori::io

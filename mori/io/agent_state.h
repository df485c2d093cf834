// An agent's peers, from when they connect until they have gone. Its regions keep it alive.
#pragma once

#include <set>

#include "mori/io/agent.h"
#include "mori/io/inbox.h"
#include "mori/io/listener.h"

namespace mori::io {

// Thread-safe.
class AgentState {
 public:
  // How long a destructor waits for a peer to let go of memory. A NIC is made to sooner.
  static constexpr absl::Duration kLastWait = absl::Seconds(5);

  static absl::StatusOr<std::shared_ptr<AgentState>> Create(const std::string& name,
                                                            const AgentOptions& options);

  const Address& address() const { return listener_->address(); }
  absl::Status CheckOpen() const;

  // With an id, it takes a connection that is there, and refuses any other agent.
  absl::StatusOr<std::shared_ptr<Peer>> Reach(const Address& address, const std::string& token,
                                              const std::string& id);
  absl::StatusOr<std::shared_ptr<Peer>> Find(absl::string_view name);

  absl::StatusOr<PeerCounters> Counters(absl::string_view name);

  absl::Status Withdraw(transport::Buffer& buffer, absl::Duration timeout);
  absl::Status Revoke(const std::string& name);
  absl::Status Close();

  Site site;
  Inbox<Notification> notifications;
  Inbox<LostPeer> losses;

 private:
  struct Member {
    std::shared_ptr<Peer> peer;
    bool dismissed = false;  // by this side, so its end is no loss
    bool ended = false;
  };

  Listen listen();
  absl::StatusOr<std::shared_ptr<Peer>> Add(Identity identity,
                                            std::unique_ptr<transport::Session> session,
                                            bool outbound);
  std::shared_ptr<Peer> Outbound(const std::string& id) const;
  absl::StatusOr<std::shared_ptr<Peer>> DialAnew(const Address& address, const std::string& token,
                                                 const std::string& id);
  void NoteEnd(Peer& peer, const absl::Status& failure);
  void Reap();
  // A forked child has none of the threads, and must leave the parent's sessions alone.
  bool forked() const { return getpid() != process_; }

  const pid_t process_ = getpid();
  std::unique_ptr<Listener> listener_;
  std::mutex closing_;
  absl::Status close_result_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  bool closed_ = false;
  std::vector<Member> members_;    // the oldest first
  std::set<std::string> dialing_;  // addresses
};

}  // namespace mori::io

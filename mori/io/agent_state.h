// An agent's peers, from when they connect until they have gone. Its regions keep it alive.
#pragma once

#include <map>

#include "mori/base/mutex.h"
#include "mori/io/agent.h"
#include "mori/io/inbox.h"
#include "mori/io/listener.h"

namespace mori::io {

// What an Agent and its regions share. Thread-safe.
class AgentState {
 public:
  // How long a destructor waits for a peer to let go of memory. Access by a NIC is cut off sooner.
  static constexpr absl::Duration kLastWait = absl::Seconds(5);

  static absl::StatusOr<std::shared_ptr<AgentState>> Create(const std::string& name,
                                                            const AgentOptions& options);

  const Address& address() const { return listener_->address(); }
  absl::Status CheckOpen() const;

  // Connects to the agent at `address`. If `id` is not empty, it reuses an existing connection to
  // that agent, and refuses any other agent.
  absl::StatusOr<std::shared_ptr<Peer>> Reach(const Address& address, const std::string& token,
                                              const std::string& id);
  absl::StatusOr<std::shared_ptr<Peer>> Find(absl::string_view name);

  absl::StatusOr<PeerCounters> Counters(absl::string_view name);

  // Ends all transfers from and to the buffer.
  absl::Status Withdraw(transport::Buffer& buffer, absl::Duration timeout);
  // Gives up the buffer of a region that is destroyed. It ends peers' transfers, and lets this
  // agent's own finish.
  absl::Status Release(transport::Buffer& buffer);
  // Waits until this agent's own transfers have ended. Those with a silent peer end at the timeout.
  void FinishTransfers();
  absl::Status Revoke(const std::string& name);
  absl::Status Close();

  AgentContext context;
  Inbox<Notification> notifications;
  Inbox<LostPeer> losses;

 private:
  struct Member {
    std::shared_ptr<Peer> peer;
    bool dismissed = false;  // this side dismissed the peer, so the peer's end is no loss
    bool ended = false;
    // An earlier connection to the same agent was lost, and that was not reported because this one
    // was still there.
    bool inherits_loss = false;
  };
  enum class Side : uint8_t { kInbound, kOutbound, kBoth };
  // One thread's attempt to connect to an address, for which other threads wait.
  struct Attempt {
    bool ended = false;
    absl::Status status;
  };

  Listen listen();
  absl::StatusOr<std::shared_ptr<Peer>> Add(Identity identity,
                                            std::unique_ptr<transport::Session> session,
                                            bool outbound);
  std::shared_ptr<Peer> Outbound(const std::string& id) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<std::shared_ptr<Peer>> DialAnew(const Address& address, const std::string& token,
                                                 const std::string& id);
  std::vector<std::shared_ptr<Peer>> Peers(Side side) const;
  void NoteEnd(Peer& peer, const absl::Status& failure);
  void Reap();
  // A forked child has none of the threads, and must leave the parent's sessions alone.
  bool forked() const { return origin_.inherited(); }

  const Origin origin_;
  std::unique_ptr<Listener> listener_;
  Mutex closing_;
  absl::Status close_result_ ABSL_GUARDED_BY(closing_);
  std::atomic<bool> inbox_is_full_ = false;

  mutable Mutex mutex_;
  std::condition_variable changed_;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<Member> members_ ABSL_GUARDED_BY(mutex_);  // the oldest first
  std::map<std::string, std::shared_ptr<Attempt>> dialing_ ABSL_GUARDED_BY(mutex_);  // by address
};

}  // namespace mori::io

// An agent's peers, from when they connect until they have gone. Its regions keep it alive.
#pragma once

#include <map>

#include "mori/base/mutex.h"
#include "mori/io/agent.h"
#include "mori/io/descriptor.h"
#include "mori/io/dial.h"
#include "mori/io/inbox.h"
#include "mori/io/listener.h"
#include "mori/io/session/initiator.h"

namespace mori::io {

// What an Agent and its regions share. Thread-safe.
class AgentState : public std::enable_shared_from_this<AgentState> {
 public:
  // How long a destructor waits for a peer to let go of memory. Access by a NIC is cut off then.
  static constexpr absl::Duration kLastWait = absl::Seconds(5);

  static absl::StatusOr<std::shared_ptr<AgentState>> Create(const std::string& name,
                                                            const AgentOptions& options);

  const Address& address() const { return listener_->address(); }
  absl::Status CheckOpen() const;

  // Dials `address`, unless the agent with `id` has a session there. Without an id, any agent will
  // do, and the result may have no session. Threads that dial one address take turns.
  absl::StatusOr<Dialed> Reach(const Address& address, const Credential& credential,
                               const std::string& id);
  absl::StatusOr<std::shared_ptr<Session>> Find(absl::string_view name);

  absl::StatusOr<PeerCounters> Counters(absl::string_view name);

  // Ends all transfers from and to the buffer.
  absl::Status Withdraw(Buffer& buffer, absl::Duration timeout);
  // Gives up the buffer of a region that is destroyed. It ends peers' transfers, and lets this
  // agent's own finish.
  absl::Status Release(Buffer& buffer);
  // Waits until this agent's own transfers have ended. Those with a silent peer end at the timeout.
  void FinishTransfers();
  absl::Status Revoke(const std::string& name);
  absl::Status Close();

  AgentContext context;
  Inbox<Notification> notifications;
  Inbox<LostPeer> losses;

 private:
  struct Member {
    std::shared_ptr<Session> session;
    // If this side has connected: the same session, and the address that it has dialled.
    std::shared_ptr<Initiator> initiator = {};
    std::string address = {};
    bool dismissed = false;  // this side dismissed the peer, so the peer's end is no loss
    // An earlier connection to the same agent was lost, and that was not reported because this one
    // was still there.
    bool inherits_loss = false;
  };
  // One thread's attempt to connect to an address, for which other threads wait.
  struct Attempt {
    bool ended = false;
    absl::Status status;
  };

  NotificationHandler HandlerFor(const Identity& peer);
  void Admit(Caller control, Caller data);
  absl::Status Add(const Member& member);
  absl::StatusOr<Dialed> DialAnew(const Address& address, const Credential& credential,
                                  const std::string& id);
  std::vector<Member> Members() const;
  // Ends the access of the sessions that `matches` to the buffer.
  absl::Status WithdrawFrom(absl::FunctionRef<bool(const Member&)> matches, Buffer& buffer,
                            absl::Duration timeout) const;
  void NoteEnd(Session& session);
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

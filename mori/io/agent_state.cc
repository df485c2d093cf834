#include "mori/io/agent_state.h"

#include "absl/cleanup/cleanup.h"
#include "mori/base/log.h"
#include "mori/io/dial.h"

namespace mori::io {
namespace {

using transport::Session;

void Dismiss(Peer& peer, const absl::Status& failure, const absl::Status& reason) {
  peer.Drive([&](Session& session) {
        session.Close(failure, reason);
        return absl::OkStatus();
      })
      .IgnoreError();
}

absl::Status StillCopying(const Peer& peer) {
  return peer.Blame(
      absl::DeadlineExceededError("it is in the middle of a copy and does not get on, so that "
                                  "memory may still change; continue or end its process"));
}

absl::Status WithdrawFrom(const std::vector<std::shared_ptr<Peer>>& peers,
                          transport::Buffer& buffer, absl::Duration timeout) {
  for (const auto& peer : peers) {
    peer->Drive([&](Session& session) {
          session.Withdraw(buffer);
          return absl::OkStatus();
        })
        .IgnoreError();
  }
  buffer.CloseSegments();
  const Deadline deadline(timeout);
  for (const auto& peer : peers) {
    MORI_ASSIGN_OR_RETURN(const bool free, peer->Await(deadline, [&](Session& session) {
      return !session.Uses(buffer);
    }));
    if (!free) return StillCopying(*peer);
  }
  return absl::OkStatus();
}

absl::Status Closed() { return absl::FailedPreconditionError("the agent is closed"); }

}  // namespace

absl::StatusOr<std::shared_ptr<AgentState>> AgentState::Create(const std::string& name,
                                                               const AgentOptions& options) {
  std::shared_ptr<AgentState> state(new AgentState, [](AgentState* owned) {
    if (!owned->forked()) delete owned;
  });
  MORI_RETURN_IF_ERROR(state->context.Configure(name, options));
  AgentState* const own = state.get();
  const auto arrived = [own](Identity identity, std::unique_ptr<transport::Target> target) {
    const absl::Status status = own->Add(std::move(identity), std::move(target), false).status();
    if (!status.ok())
      Log(LogLevel::kWarning, absl::StrCat("a peer was turned away: ", status.message()));
  };
  // No peer is added before the listener is there to be woken by its end.
  const MutexLock lock(state->mutex_);
  MORI_ASSIGN_OR_RETURN(state->listener_,
                        Listener::Start(state->context, options.listen,
                                        {own->listen(), arrived, [own] { own->Reap(); }}));
  return state;
}

absl::Status AgentState::CheckOpen() const {
  MORI_RETURN_IF_ERROR(origin_.Check("an agent"));
  const MutexLock lock(mutex_);
  return closed_ ? Closed() : absl::OkStatus();
}

Listen AgentState::listen() {
  return [this](const Identity& identity) {
    return [this, name = identity.name](std::string message, absl::FunctionRef<void()> confirm) {
      const size_t bytes = name.size() + message.size();
      absl::Status status = notifications.Put({name, std::move(message)}, bytes, confirm);
      // A sender that has dropped its transfer does not see the failure.
      if (!inbox_is_full_.exchange(!status.ok()) && !status.ok()) {
        Log(LogLevel::kWarning, absl::StrCat("agent ", Quoted(context.identity.name),
                                             " refuses notifications: ", status.message()));
      }
      return status;
    };
  };
}

absl::StatusOr<std::shared_ptr<Peer>> AgentState::Add(Identity identity,
                                                      std::unique_ptr<Session> session,
                                                      bool outbound) {
  const MutexLock lock(mutex_);
  if (closed_) return Closed();
  if (outbound && context.track != nullptr) {
    static_cast<transport::Initiator&>(*session).Observe(
        std::bind_front(&AgentContext::Trace, &context, identity.name));
  }
  MORI_ASSIGN_OR_RETURN(auto peer, Peer::Start(std::move(identity), std::move(session), outbound,
                                               std::bind_front(&AgentState::NoteEnd, this)));
  members_.push_back({peer});
  return peer;
}

void AgentState::NoteEnd(Peer& peer, const absl::Status& failure) {
  const MutexLock lock(mutex_);
  Member& member =
      *std::ranges::find(members_, &peer, [](const Member& each) { return each.peer.get(); });
  member.ended = true;
  const bool is_loss = !member.dismissed && (peer.has_begun() || member.inherits_loss);
  bool has_other = false;
  for (Member& other : members_) {
    if (other.ended || other.dismissed || other.peer->identity().id != peer.identity().id) continue;
    has_other = true;
    other.inherits_loss |= is_loss;
  }
  if (is_loss && !has_other)
    losses.Put({peer.identity().name, peer.Blame(failure)}, failure.message().size()).IgnoreError();
  listener_->Wake();
}

void AgentState::Reap() {
  const MutexLock lock(mutex_);
  std::erase_if(members_, [](const Member& member) {
    if (member.ended) member.peer->Join(Deadline(absl::ZeroDuration()));
    return member.ended;
  });
}

std::shared_ptr<Peer> AgentState::Outbound(const std::string& id) const {
  for (const Member& member : members_) {
    if (member.peer->outbound() && !member.peer->closed() && member.peer->identity().id == id)
      return member.peer;
  }
  return nullptr;
}

absl::StatusOr<std::shared_ptr<Peer>> AgentState::Reach(const Address& address,
                                                        const std::string& token,
                                                        const std::string& id) {
  MORI_RETURN_IF_ERROR(CheckOpen());
  const std::string place = address.ToString();
  MutexLock lock(mutex_);
  // Another thread's attempt has its own deadline. If nobody answers that attempt, nobody would
  // answer this thread's either.
  while (dialing_.contains(place)) {
    const std::shared_ptr<Attempt> other = dialing_.at(place);
    MORI_RETURN_IF_ERROR(
        Await(changed_, lock, Deadline(kMaxTimeout), [&] { return other->ended; }).status());
    if (absl::IsDeadlineExceeded(other->status) || absl::IsUnavailable(other->status))
      return other->status;
  }
  if (auto peer = Outbound(id)) return peer;
  const auto attempt = std::make_shared<Attempt>();
  dialing_[place] = attempt;
  lock.Unlock();
  absl::Status outcome;
  const absl::Cleanup done = [&] {
    const MutexLock relock(mutex_);
    *attempt = {true, outcome};
    dialing_.erase(place);
    changed_.notify_all();
  };
  absl::StatusOr<std::shared_ptr<Peer>> peer = DialAnew(address, token, id);
  outcome = peer.status();
  return peer;
}

absl::StatusOr<std::shared_ptr<Peer>> AgentState::DialAnew(const Address& address,
                                                           const std::string& token,
                                                           const std::string& id) {
  const auto is_wanted = [&](const Identity& found) {
    const MutexLock lock(mutex_);
    return id.empty() ? Outbound(found.id) == nullptr : found.id == id;
  };
  absl::StatusOr<Dialed> dialed = Dial(context, address, token, listen(), is_wanted);
  if (!id.empty() &&
      (dialed.ok() ? dialed->session == nullptr : absl::IsPermissionDenied(dialed.status()))) {
    return absl::PermissionDeniedError(
        absl::StrCat("the agent at ", address.ToString(),
                     " is not the one that made the descriptor; after a restart, get a new one"));
  }
  MORI_RETURN_IF_ERROR(dialed.status());
  if (dialed->session == nullptr) return Find(dialed->identity.name);
  MORI_ASSIGN_OR_RETURN(auto peer, Add(dialed->identity, std::move(dialed->session), true));
  absl::StatusOr<bool> ready = peer->Blame(absl::UnavailableError("it has left at once"));
  const absl::StatusOr<bool> decided =
      peer->Await(Deadline(context.timeout), [&](Session& session) {
        ready = static_cast<transport::Initiator&>(session).Ready();
        if (ready.value_or(false) && !session.has_begun()) session.Begin();
        return ready.value_or(true);
      });
  if (decided.value_or(false) && ready.value_or(false)) return peer;
  const absl::Status failure =
      !decided.ok() ? decided.status()
      : ready.ok()  ? absl::DeadlineExceededError("it has not set up the link in time")
                    : ready.status();
  {
    const MutexLock lock(mutex_);
    for (Member& member : members_) member.dismissed |= member.peer == peer;
  }
  Dismiss(*peer, failure, failure);
  return peer->Blame(failure);
}

absl::StatusOr<std::shared_ptr<Peer>> AgentState::Find(absl::string_view name) {
  MORI_RETURN_IF_ERROR(CheckOpen());
  const MutexLock lock(mutex_);
  // The newest agent of that name, and always the same connection to it, which keeps notifications
  // in order.
  std::shared_ptr<Peer> found;
  for (const Member& member : members_) {
    const Identity& identity = member.peer->identity();
    if (identity.name == name && !member.peer->closed() &&
        (found == nullptr || found->identity().id != identity.id))
      found = member.peer;
  }
  if (found != nullptr) return found;
  return absl::UnavailableError(absl::StrCat("peer ", Quoted(name), ": it is not connected"));
}

absl::StatusOr<PeerCounters> AgentState::Counters(absl::string_view name) {
  MORI_ASSIGN_OR_RETURN(const std::shared_ptr<Peer> newest, Find(name));
  MutexLock lock(mutex_);
  const std::shared_ptr<Peer> peer = Outbound(newest->identity().id);
  lock.Unlock();
  PeerCounters counters;
  if (peer == nullptr) return counters;
  MORI_RETURN_IF_ERROR(peer->Drive([&](Session& session) {
    counters = static_cast<transport::Initiator&>(session).counters();
    return absl::OkStatus();
  }));
  return counters;
}

std::vector<std::shared_ptr<Peer>> AgentState::Peers(Side side) const {
  const MutexLock lock(mutex_);
  std::vector<std::shared_ptr<Peer>> peers;
  for (const Member& member : members_) {
    if (side == Side::kBoth || member.peer->outbound() == (side == Side::kOutbound))
      peers.push_back(member.peer);
  }
  return peers;
}

absl::Status AgentState::Withdraw(transport::Buffer& buffer, absl::Duration timeout) {
  if (forked()) return absl::OkStatus();
  buffer.Withdraw();
  context.directory.Remove(buffer.key());
  MORI_RETURN_IF_ERROR(WithdrawFrom(Peers(Side::kBoth), buffer, timeout));
  buffer.LeaveNics();
  return absl::OkStatus();
}

absl::Status AgentState::Release(transport::Buffer& buffer) {
  if (forked()) return absl::OkStatus();
  if (buffer.owns_memory()) {
    // Each plan keeps the buffer, and so the memory.
    context.directory.Remove(buffer.key());
    return WithdrawFrom(Peers(Side::kInbound), buffer, kLastWait);
  }
  for (const auto& peer : Peers(Side::kOutbound)) {
    peer->Await(Deadline(kMaxTimeout), [&](Session& session) { return !session.Uses(buffer); })
        .IgnoreError();
  }
  return Withdraw(buffer, kLastWait);
}

void AgentState::FinishTransfers() {
  if (!CheckOpen().ok()) return;
  for (const auto& peer : Peers(Side::kOutbound)) {
    peer->Await(Deadline(kMaxTimeout),
                [](Session& session) {
                  return !static_cast<transport::Initiator&>(session).has_work() &&
                         !session.awaits_ack();
                })
        .IgnoreError();
  }
}

absl::Status AgentState::Revoke(const std::string& name) {
  MORI_RETURN_IF_ERROR(CheckOpen());
  context.directory.Bar(name);
  std::vector<std::shared_ptr<Peer>> peers;
  {
    const MutexLock lock(mutex_);
    for (Member& member : members_) {
      if (member.peer->outbound() || member.peer->identity().name != name) continue;
      member.dismissed = true;
      peers.push_back(member.peer);
    }
  }
  for (const auto& peer : peers) {
    Dismiss(*peer, absl::UnavailableError("it has been revoked"),
            absl::PermissionDeniedError("this peer is revoked"));
  }
  const Deadline deadline(context.timeout);
  for (const auto& peer : peers) {
    MORI_ASSIGN_OR_RETURN(const bool settled,
                          peer->Await(deadline, std::mem_fn(&Session::Settled)));
    if (!settled) return StillCopying(*peer);
  }
  return absl::OkStatus();
}

absl::Status AgentState::Close() {
  if (forked()) return absl::OkStatus();
  const MutexLock once(closing_);
  listener_->Stop();
  MutexLock lock(mutex_);
  if (std::exchange(closed_, true)) return close_result_;
  for (Member& member : members_) member.dismissed = true;
  const std::vector<Member> members = members_;
  lock.Unlock();
  for (const Member& member : members)
    Dismiss(*member.peer, Closed(), absl::UnavailableError("the agent has closed"));
  const Deadline deadline(kLastWait);
  for (const Member& member : members) {
    if (!member.peer->Join(deadline)) close_result_.Update(StillCopying(*member.peer));
  }
  if (context.track != nullptr) context.track->Flush();
  notifications.Close();
  losses.Close();
  return close_result_;
}

}  // namespace mori::io

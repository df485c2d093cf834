#include "mori/io/agent_state.h"

#include "absl/cleanup/cleanup.h"
#include "mori/base/log.h"
#include "mori/io/session/aside.h"

namespace mori::io {
namespace {

void Dismiss(Session& session, const absl::Status& failure, const absl::Status& reason) {
  session.DriveIfRunning([&] { session.Close(failure, reason); });
}

absl::Status StillCopying(const Session& session) {
  return session.Blame(
      absl::DeadlineExceededError("it is in the middle of a copy and does not get on, so that "
                                  "memory may still change; continue or end its process"));
}

absl::Status Closed() { return absl::FailedPreconditionError("the agent is closed"); }

}  // namespace

absl::StatusOr<std::shared_ptr<AgentState>> AgentState::Create(const std::string& name,
                                                               const AgentOptions& options) {
  std::shared_ptr<AgentState> state(new AgentState, [](AgentState* owned) {
    if (!owned->forked()) delete owned;
  });
  MORI_RETURN_IF_ERROR(state->context.Configure(name, options));
  // No session takes a notification once the agent has closed it.
  state->context.listen = std::bind_front(&AgentState::HandlerFor, state.get());
  const auto arrived = [weak = state->weak_from_this()](Caller control, Caller data) {
    RunAside([weak, both = std::make_shared<std::pair<Caller, Caller>>(std::move(control),
                                                                       std::move(data))] {
      if (const auto own = weak.lock()) own->Admit(std::move(both->first), std::move(both->second));
    });
  };
  MORI_ASSIGN_OR_RETURN(state->listener_, Listener::Start(state->context, options.listen, arrived));
  return state;
}

absl::Status AgentState::CheckOpen() const {
  MORI_RETURN_IF_ERROR(origin_.Check("an agent"));
  const MutexLock lock(mutex_);
  return closed_ ? Closed() : absl::OkStatus();
}

NotificationHandler AgentState::HandlerFor(const Identity& peer) {
  return [this, name = peer.name](std::string message, absl::FunctionRef<void()> confirm) {
    const size_t bytes = name.size() + message.size();
    absl::Status status = notifications.Put({name, std::move(message)}, bytes, confirm);
    // A sender that has dropped its transfer does not see the failure.
    if (!inbox_is_full_.exchange(!status.ok()) && !status.ok()) {
      Log(LogLevel::kWarning, absl::StrCat("agent ", Quoted(context.identity.name),
                                           " refuses notifications: ", status.message()));
    }
    return status;
  };
}

void AgentState::Admit(Caller control, Caller data) {
  const std::string name = control.hello->identity.name;
  const auto target = Receive(context, std::move(control), std::move(data));
  if (!target.ok()) {
    Log(LogLevel::kWarning,
        absl::StrCat("peer ", Quoted(name), " was turned away: ", target.status().message()));
  } else if (*target != nullptr) {
    Add({*target}).IgnoreError();  // the peer sees that the agent has closed
  }
}

absl::Status AgentState::Add(const Member& member) {
  MutexLock lock(mutex_);
  if (closed_) return Closed();
  members_.push_back(member);
  lock.Unlock();
  member.session->Run([weak = weak_from_this()](Session& session) {
    if (const auto own = weak.lock()) own->NoteEnd(session);
  });
  return absl::OkStatus();
}

void AgentState::NoteEnd(Session& session) {
  const MutexLock lock(mutex_);
  const auto member =
      std::ranges::find(members_, &session, [](const Member& each) { return each.session.get(); });
  const bool is_loss = !member->dismissed && (session.has_begun() || member->inherits_loss);
  members_.erase(member);
  changed_.notify_all();
  bool has_other = false;
  for (Member& other : members_) {
    if (other.dismissed || other.session->peer().id != session.peer().id) continue;
    has_other = true;
    other.inherits_loss |= is_loss;
  }
  if (!is_loss || has_other) return;
  const absl::Status& failure = session.failure();
  losses.Put({session.peer().name, session.Blame(failure)}, failure.message().size()).IgnoreError();
}

absl::StatusOr<Dialed> AgentState::Reach(const Address& address, const Credential& credential,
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
  // An agent elsewhere can claim any id, and must get neither a proof nor bytes that are for
  // another.
  for (const Member& member : members_) {
    const std::shared_ptr<Initiator>& session = member.initiator;
    if (session != nullptr && !session->closed() && !id.empty() && session->peer().id == id &&
        (session->same_node() || member.address == place)) {
      return Dialed{session->peer(), session};
    }
  }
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
  absl::StatusOr<Dialed> dialed = DialAnew(address, credential, id);
  outcome = dialed.status();
  return dialed;
}

absl::StatusOr<Dialed> AgentState::DialAnew(const Address& address, const Credential& credential,
                                            const std::string& id) {
  const auto is_wanted = [&](const Identity& found) {
    if (!id.empty()) return found.id == id;
    return std::ranges::none_of(Members(), [&](const Member& member) {
      return member.initiator != nullptr && !member.session->closed() &&
             member.session->peer().id == found.id;
    });
  };
  absl::StatusOr<Dialed> dialed = Dial(context, address, credential, is_wanted);
  if (!id.empty() &&
      (dialed.ok() ? dialed->session == nullptr : absl::IsPermissionDenied(dialed.status()))) {
    return absl::PermissionDeniedError(
        absl::StrCat("the agent at ", address.ToString(),
                     " is not the one that made the descriptor; after a restart, get a new one"));
  }
  if (!dialed.ok() || dialed->session == nullptr) return dialed;
  Initiator& session = *dialed->session;
  MORI_RETURN_IF_ERROR(Add({dialed->session, dialed->session, address.ToString()}));
  absl::StatusOr<bool> ready = absl::UnavailableError("it has left at once");
  const absl::StatusOr<bool> decided = session.Await(Deadline(context.timeout), [&] {
    ready = session.Ready();
    return ready.value_or(true);
  });
  if (decided.value_or(false) && ready.value_or(false)) {
    session.DriveIfRunning([&] { session.Begin(); });
    return dialed;
  }
  const absl::Status failure =
      !decided.ok() ? decided.status()
      : ready.ok()  ? absl::DeadlineExceededError("it has not set up the link in time")
                    : ready.status();
  {
    const MutexLock lock(mutex_);
    for (Member& member : members_) member.dismissed |= member.initiator == dialed->session;
  }
  Dismiss(session, failure, failure);
  return session.Blame(failure);
}

absl::StatusOr<std::shared_ptr<Session>> AgentState::Find(absl::string_view name) {
  MORI_RETURN_IF_ERROR(CheckOpen());
  const MutexLock lock(mutex_);
  // The newest agent of that name, and always the same connection to it, which keeps notifications
  // in order.
  std::shared_ptr<Session> found;
  for (const Member& member : members_) {
    const Identity& peer = member.session->peer();
    if (peer.name == name && !member.session->closed() &&
        (found == nullptr || found->peer().id != peer.id))
      found = member.session;
  }
  if (found != nullptr) return found;
  return absl::UnavailableError(absl::StrCat("peer ", Quoted(name), ": it is not connected"));
}

absl::StatusOr<PeerCounters> AgentState::Counters(absl::string_view name) {
  MORI_ASSIGN_OR_RETURN(const std::shared_ptr<Session> newest, Find(name));
  PeerCounters sum;
  for (const Member& member : Members()) {
    Initiator* const session = member.initiator.get();
    if (session == nullptr || session->closed() || session->peer().id != newest->peer().id)
      continue;
    session->DriveIfRunning([&] {
      const PeerCounters& more = session->counters();
      sum = {sum.operations + more.operations, sum.bytes + more.bytes,
             sum.network_bytes + more.network_bytes, sum.retries + more.retries,
             sum.wait_ns + more.wait_ns};
    });
  }
  return sum;
}

std::vector<AgentState::Member> AgentState::Members() const {
  const MutexLock lock(mutex_);
  return members_;
}

absl::Status AgentState::WithdrawFrom(absl::FunctionRef<bool(const Member&)> matches,
                                      Buffer& buffer, absl::Duration timeout) const {
  context.directory->Remove(buffer);
  std::vector<Member> members = Members();
  std::erase_if(members, std::not_fn(matches));
  for (const Member& member : members)
    member.session->DriveIfRunning([&] { member.session->Withdraw(buffer); });
  buffer.CloseSegments();
  const Deadline deadline(timeout);
  for (const Member& member : members) {
    Session& session = *member.session;
    MORI_ASSIGN_OR_RETURN(const bool free,
                          session.Await(deadline, [&] { return !session.Uses(buffer); }));
    if (!free) return StillCopying(session);
  }
  return absl::OkStatus();
}

absl::Status AgentState::Withdraw(Buffer& buffer, absl::Duration timeout) {
  if (forked()) return absl::OkStatus();
  buffer.Withdraw();
  absl::Status status =
      WithdrawFrom([](const Member& /*member*/) { return true; }, buffer, timeout);
  // After a timeout too, a peer's NIC must lose its key, since a region's destructor cannot try
  // again. Only this agent's own transfers need the registrations.
  bool is_needed = false;
  for (const Member& member : status.ok() ? std::vector<Member>() : Members()) {
    if (Initiator* const session = member.initiator.get())
      session->DriveIfRunning([&] { is_needed |= session->Uses(buffer); });
  }
  if (!is_needed) buffer.LeaveNics();
  return status;
}

absl::Status AgentState::Release(Buffer& buffer) {
  if (forked()) return absl::OkStatus();
  if (buffer.owns_memory()) {
    // Each plan keeps the buffer, and so the memory.
    return WithdrawFrom([](const Member& member) { return member.initiator == nullptr; }, buffer,
                        kLastWait);
  }
  for (const Member& member : Members()) {
    if (Initiator* const session = member.initiator.get())
      session->Await(Deadline(kMaxTimeout), [&] { return !session->Uses(buffer); }).IgnoreError();
  }
  return Withdraw(buffer, kLastWait);
}

void AgentState::FinishTransfers() {
  if (!CheckOpen().ok()) return;
  for (const Member& member : Members()) {
    Initiator* const session = member.initiator.get();
    const auto is_idle = [&] { return !session->has_work() && !session->awaits_ack(); };
    if (session != nullptr) session->Await(Deadline(kMaxTimeout), is_idle).IgnoreError();
  }
}

absl::Status AgentState::Revoke(const std::string& name) {
  MORI_RETURN_IF_ERROR(CheckOpen());
  context.directory->Bar(name);
  std::vector<std::shared_ptr<Session>> sessions;
  {
    const MutexLock lock(mutex_);
    for (Member& member : members_) {
      if (member.initiator != nullptr || member.session->peer().name != name) continue;
      member.dismissed = true;
      sessions.push_back(member.session);
    }
  }
  for (const auto& session : sessions) {
    Dismiss(*session, absl::UnavailableError("it has been revoked"),
            absl::PermissionDeniedError("this peer is revoked"));
  }
  const Deadline deadline(context.timeout);
  for (const auto& session : sessions) {
    MORI_ASSIGN_OR_RETURN(const bool settled,
                          session->Await(deadline, [&] { return session->Settled(); }));
    if (!settled) return StillCopying(*session);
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
  lock.Unlock();
  for (const Member& member : Members())
    Dismiss(*member.session, Closed(), absl::UnavailableError("the agent has closed"));
  lock.Lock();
  for (const Deadline deadline(kLastWait); !members_.empty() && !deadline.passed();)
    changed_.wait_until(lock, deadline.NextLook());
  lock.Unlock();
  // A session that is left ends in its own time.
  absl::Status result;
  for (const Member& member : Members()) {
    member.session->DriveIfRunning([&] {
      if (!member.session->Settled()) result.Update(StillCopying(*member.session));
    });
  }
  if (context.track != nullptr) context.track->Flush();
  notifications.Close();
  losses.Close();
  return close_result_ = result;
}

}  // namespace mori::io

#include "mori/io/listener.h"

#include <sys/eventfd.h>

#include "mori/base/interfaces.h"
#include "mori/base/log.h"
#include "mori/base/socket.h"
#include "mori/base/system.h"

namespace mori::io {

using transport::Direct;

absl::StatusOr<std::unique_ptr<Listener>> Listener::Start(AgentContext& context,
                                                          const std::string& address, Hooks hooks) {
  std::unique_ptr<Listener> listener(new Listener(context, std::move(hooks)));
  MORI_ASSIGN_OR_RETURN(const Address wanted, Address::Parse(address));
  MORI_ASSIGN_OR_RETURN(Fd tcp, ListenTcp(ListeningAddress(wanted)));
  MORI_ASSIGN_OR_RETURN(listener->address_, BoundAddress(tcp));
  listener->gates_.emplace_back(std::move(tcp), context.token, context.timeout);
  if (absl::StatusOr<Fd> local = ListenLocal(context.LocalName(listener->address_)); local.ok()) {
    listener->gates_.emplace_back(*std::move(local), "", context.timeout);
  } else {
    Log(LogLevel::kWarning,
        absl::StrCat("peers on this node will use TCP: ", local.status().message()));
  }
  if (std::string& host = listener->address_.host; IsWildcard(host)) {
    MORI_ASSIGN_OR_RETURN(host, HostForPeers(host, context.interfaces));
  }
  listener->wake_fd_ = Fd(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!listener->wake_fd_.valid()) return SystemError("making an event descriptor");
  MORI_ASSIGN_OR_RETURN(listener->thread_,
                        StartThread("mori-listener", [own = listener.get()] { own->Run(); }));
  return listener;
}

Listener::~Listener() { Stop(); }

void Listener::Wake() const { eventfd_write(wake_fd_.get(), 1); }

void Listener::Stop() {
  stopping_ = true;
  Wake();
  if (thread_.joinable()) thread_.join();
  gates_.clear();
  callers_.clear();
}

int Listener::PollMilliseconds() const {
  int least = callers_.empty() ? -1 : callers_.front().deadline.PollMilliseconds();
  for (const Gate& gate : gates_) {
    const std::optional<Deadline> deadline = gate.deadline();
    if (!deadline) continue;
    const int left = deadline->PollMilliseconds();
    least = least < 0 ? left : std::min(least, left);
  }
  return least;
}

void Listener::Run() {
  while (!stopping_) {
    std::vector<pollfd> entries = {{.fd = wake_fd_.get(), .events = POLLIN}};
    for (const Gate& gate : gates_) gate.AddPollEntries(entries);
    for (const Caller& caller : callers_) {
      if (!caller.hello) entries.push_back(caller.connection.PollEntry());
    }
    poll(entries.data(), entries.size(), PollMilliseconds());
    if (eventfd_t wakes = 0; eventfd_read(wake_fd_.get(), &wakes) == 0) hooks_.woken();
    for (Gate& gate : gates_) {
      absl::StatusOr<std::vector<Gate::Admitted>> admitted = gate.Admit();
      if (!admitted.ok()) {
        Log(LogLevel::kWarning, admitted.status().message());
        poll(entries.data(), 1, 500);  // waits for a descriptor to become free
        continue;
      }
      for (Gate::Admitted& client : *admitted)
        callers_.push_back(
            {std::move(client.socket), &gate != gates_.data(), Deadline(context_.timeout)});
    }
    callers_.remove_if([&](Caller& caller) { return !Hear(caller); });
    MatchCallers();
  }
}

bool Listener::Hear(Caller& caller) {
  if (caller.hello || caller.deadline.passed()) return !caller.deadline.passed();
  const absl::StatusOr<std::optional<Message>> message = caller.connection.Receive(4096);
  if (!message.ok() || !*message) return message.ok();
  absl::StatusOr<Hello> hello = Hello::Parse(**message);
  if (hello.ok() && !hello->token.empty() && hello->token != context_.token)
    hello = absl::PermissionDeniedError("the token is wrong");
  if (hello.ok() && hello->role != Hello::Role::kInquiry) {
    caller.hello = *std::move(hello);
    return true;
  }
  const Welcome answer{{},
                       context_.identity,
                       context_.token,
                       context_.takes_local() ? Direct::kNode : Direct::kNone};
  caller.connection.Send((hello.ok() ? answer : Welcome{hello.status()}).Serialize());
  return false;
}

void Listener::MatchCallers() {
  for (auto data = callers_.begin(); data != callers_.end();) {
    const auto control = std::ranges::find_if(callers_, [&](const Caller& caller) {
      return data->hello && data->hello->role == Hello::Role::kData && caller.hello &&
             caller.hello->role == Hello::Role::kControl &&
             caller.hello->nonce == data->hello->nonce;
    });
    if (control == callers_.end()) {
      ++data;
      continue;
    }
    Open(std::move(*control), std::move(*data));
    callers_.erase(control);
    data = callers_.erase(data);
  }
}

absl::StatusOr<Direct> Listener::Choose(const Caller& caller) {
  if (caller.local && context_.takes_local()) return Direct::kNode;
  if (caller.local || context_.link == LinkChoice::kLocal)
    return absl::FailedPreconditionError(caller.local ? "it takes no local link"
                                                      : "it takes only local links");
  const Transport own = context_.between_nodes;
  const Transport theirs = caller.hello->between_nodes;
  if (own != Transport::kTcp && theirs != Transport::kTcp && context_.Nics().ok())
    return Direct::kVerbs;
  if (own == Transport::kVerbs)
    return absl::FailedPreconditionError("it takes only verbs, which this side has not offered");
  if (theirs != Transport::kVerbs) return Direct::kNone;
  return own == Transport::kTcp ? absl::FailedPreconditionError("it takes only TCP, and not verbs")
                                : context_.Nics().status();
}

void Listener::Open(Caller control, Caller data) {
  const absl::StatusOr<Direct> direct = Choose(control);
  control.connection.Send(
      Welcome{direct.status(), context_.identity, "", direct.value_or(Direct::kNone)}.Serialize());
  if (!direct.ok()) return;
  const Identity& identity = control.hello->identity;
  auto target = transport::MakeTarget(
      {std::move(control.connection), std::move(data.connection), control.local, identity.name,
       context_.timeout, hooks_.listen(identity)},
      context_.directory, context_.LinkOptionsFor(*direct));
  if (target.ok()) return hooks_.arrived(identity, *std::move(target));
  Log(LogLevel::kWarning, absl::StrCat("peer ", Quoted(identity.name),
                                       " was turned away: ", target.status().message()));
}

}  // namespace mori::io

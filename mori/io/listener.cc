#include "mori/io/listener.h"

#include <mutex>

#include "mori/base/interfaces.h"
#include "mori/base/log.h"
#include "mori/base/socket.h"
#include "mori/base/system.h"

namespace mori::io {
namespace {

constexpr absl::Duration kLookInterval = absl::Milliseconds(10);
constexpr absl::Duration kPause = absl::Milliseconds(500);

// The NICs of the caller's session. If there are none, `lack` says why, unless TCP was asked for.
absl::StatusOr<net::Nics> ChooseNics(AgentContext& context, const Caller& caller,
                                     std::string& lack) {
  if (caller.local && context.takes_local()) return net::Nics();
  if (caller.local || context.link == LinkChoice::kLocal)
    return absl::FailedPreconditionError(caller.local ? "it takes no local link"
                                                      : "it takes only local links");
  const Hello& hello = *caller.hello;
  const auto only = [](Transport own, absl::string_view rest) {
    return absl::FailedPreconditionError(absl::StrCat(
        "it takes only ", own == Transport::kTcp ? "TCP" : net::TransportName(own), rest));
  };
  if (context.transport() == Transport::kTcp && hello.needs_nics)
    return only(Transport::kTcp, absl::StrCat(", and not ", net::TransportName(hello.nics)));
  if (!context.needs_nics() &&
      (context.transport() == Transport::kTcp || hello.nics == Transport::kTcp)) {
    return net::Nics();
  }
  absl::StatusOr<net::Nics> nics = context.Nics();
  if (nics.ok() && nics->front()->info().transport != hello.nics)
    nics = only(nics->front()->info().transport, ", which this side has not offered");
  if (nics.ok() || context.needs_nics() || hello.needs_nics) return nics;
  lack = nics.status().message();
  return net::Nics();
}

}  // namespace

absl::StatusOr<std::shared_ptr<Target>> Receive(AgentContext& context, Caller control,
                                                Caller data) {
  Welcome welcome{.identity = context.identity};
  MORI_ASSIGN_OR_RETURN(welcome.nonce, RandomToken());
  absl::StatusOr<net::Nics> nics = ChooseNics(context, control, welcome.lack_of_nics);
  if (!nics.ok()) {
    control.connection.Send(Welcome{nics.status()}.Serialize());
    return nullptr;
  }
  welcome.takes_nics = !nics->empty();
  MORI_ASSIGN_OR_RETURN(
      SessionSetup setup,
      context.SetupFor(control.hello->identity, std::move(control.connection),
                       std::move(data.connection), control.local, *std::move(nics)));
  setup.nonce = welcome.nonce;
  setup.opening = {welcome.Serialize()};
  return Target::Create(std::move(setup), context.directory);
}

absl::StatusOr<std::unique_ptr<Listener>> Listener::Start(const AgentContext& context,
                                                          const std::string& address,
                                                          Arrived arrived) {
  std::unique_ptr<Listener> listener(new Listener(context, std::move(arrived)));
  MORI_ASSIGN_OR_RETURN(const Address wanted, Address::Parse(address));
  MORI_ASSIGN_OR_RETURN(Fd tcp, ListenTcp(ListeningAddress(wanted)));
  MORI_ASSIGN_OR_RETURN(listener->address_, BoundAddress(tcp));
  listener->AddGate(std::move(tcp), /*local=*/false);
  if (absl::StatusOr<Fd> local = ListenLocal(context.LocalName(listener->address_)); local.ok()) {
    listener->AddGate(*std::move(local), /*local=*/true);
  } else {
    Log(LogLevel::kWarning,
        absl::StrCat("peers on this node will use TCP: ", local.status().message()));
  }
  if (std::string& host = listener->address_.host; IsWildcard(host)) {
    MORI_ASSIGN_OR_RETURN(host, HostForPeers(host, context.interfaces()));
  }
  MORI_ASSIGN_OR_RETURN(listener->loop_, net::Loop::Shared());
  const std::scoped_lock lock(*listener->loop_);
  listener->loop_->Add(*listener);
  return listener;
}

void Listener::AddGate(Fd socket, bool local) {
  const auto secrets = [this, local, token = TokenCredential(context_.token, address_.port)](
                           const std::string& name) -> std::optional<std::string> {
    if (name.empty()) return local ? std::optional("") : std::nullopt;
    return name == token.name ? token.secret : context_.directory->SecretOf(name);
  };
  gates_.emplace_back(std::move(socket), secrets, context_.timeout);
}

void Listener::Stop() {
  const std::shared_ptr<net::Loop> loop = std::move(loop_);
  if (loop == nullptr) return;
  const std::scoped_lock lock(*loop);
  loop->Remove(*this);
  gates_.clear();
  callers_.clear();
}

void Listener::Watch(net::Poller& poller) {
  if (!poller.thorough() || pause_) return;
  entries_.clear();
  for (const Gate& gate : gates_) gate.AddPollEntries(entries_);
  for (const Caller& caller : callers_) {
    if (!caller.hello) entries_.push_back(caller.connection.PollEntry());
  }
  for (const pollfd& entry : entries_) poller.Add(entry, &is_ready_);
}

Pace Listener::Progress(int64_t /*slice*/) {
  if (pause_ && !pause_->passed()) return Pace::kWaiting;
  if (!std::exchange(is_ready_, false) && !(next_look_ && next_look_->passed()))
    return next_look_ ? Pace::kWaiting : Pace::kIdle;
  pause_.reset();
  bool waits = false;
  for (Gate& gate : gates_) {
    absl::StatusOr<std::vector<Gate::Admitted>> admitted = gate.Admit();
    waits |= gate.deadline().has_value();
    if (!admitted.ok()) {
      Log(LogLevel::kWarning, admitted.status().message());
      pause_ = Deadline(kPause);
      continue;
    }
    const bool local = &gate != gates_.data();
    for (Gate::Admitted& client : *admitted) {
      // Peers on one node trust each other fully, so a secret is not enough for that.
      if (!local || PeerIsThisUser(client.socket.socket()))
        callers_.push_back({std::move(client.socket), local, Deadline(context_.timeout)});
    }
  }
  callers_.remove_if([&](Caller& caller) { return !Hear(caller); });
  MatchCallers();
  next_look_.reset();
  if (!waits && !pause_ && callers_.empty()) return Pace::kIdle;
  next_look_ = Deadline(kLookInterval);
  return Pace::kWaiting;
}

bool Listener::Hear(Caller& caller) const {
  if (caller.hello || caller.deadline.passed()) return !caller.deadline.passed();
  const absl::StatusOr<std::optional<Message>> message = caller.connection.Receive(4096);
  if (!message.ok() || !*message) return message.ok();
  absl::StatusOr<Hello> hello = Hello::Parse(**message);
  if (hello.ok() && hello->role != Hello::Role::kInquiry) {
    caller.hello = *std::move(hello);
    return true;
  }
  const Welcome answer{{},
                       context_.identity,
                       context_.takes_local(),
                       caller.local ? context_.directory->SecretOf(kUserSecret) : ""};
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
    arrived_(std::move(*control), std::move(*data));
    callers_.erase(control);
    data = callers_.erase(data);
  }
}

}  // namespace mori::io

#include "mori/io/dial.h"

#include "mori/base/interfaces.h"
#include "mori/base/socket.h"
#include "mori/base/system.h"
#include "mori/io/greeting.h"

namespace mori::io {
namespace {

class Dialer {
 public:
  Dialer(AgentContext& context, const Address& address, Credential credential)
      : context_(context),
        address_(address),
        credential_(std::move(credential)),
        deadline_(context.timeout) {}

  absl::StatusOr<Dialed> Run(absl::FunctionRef<bool(const Identity&)> is_wanted) {
    MORI_ASSIGN_OR_RETURN(const Identity identity, Inquire());
    if (!is_wanted(identity)) return Dialed{identity};
    const bool local = !local_name_.empty();
    if (!local && context_.link == LinkChoice::kLocal)
      return absl::FailedPreconditionError(
          "the link must be local, but it is not this user's on this node, or takes none");
    const bool wants_nics = !local && context_.transport() != Transport::kTcp;
    const absl::StatusOr<net::Nics> nics = wants_nics ? context_.Nics() : net::Nics();
    const bool has_nics = wants_nics && nics.ok();
    Hello hello{.role = Hello::Role::kControl,
                .identity = context_.identity,
                .nics = has_nics ? nics->front()->info().transport : Transport::kTcp,
                .needs_nics = has_nics && context_.needs_nics()};
    MORI_ASSIGN_OR_RETURN(hello.nonce, RandomToken());
    MORI_ASSIGN_OR_RETURN(MessageSocket control, Open(hello));
    hello.role = Hello::Role::kData;
    MORI_ASSIGN_OR_RETURN(MessageSocket data, Open(hello));
    MORI_ASSIGN_OR_RETURN(const Welcome welcome, AwaitWelcome(control));
    if (welcome.takes_nics ? !has_nics : hello.needs_nics)
      return InvalidArgument("it has chosen a link that was not offered");

    InitiatorOptions options{.observer = context_.TracerFor(welcome.identity.name)};
    if (local) {
      MORI_ASSIGN_OR_RETURN(options.greeting, control.Await(deadline_));
    } else if (!is_on_this_node_) {
      options.lack_of_nics = welcome.lack_of_nics.empty()
                                 ? std::string(nics.status().message())
                                 : absl::StrCat("a peer says ", Quoted(welcome.lack_of_nics));
    }
    MORI_ASSIGN_OR_RETURN(SessionSetup setup,
                          context_.SetupFor(welcome.identity, std::move(control), std::move(data),
                                            local, welcome.takes_nics ? *nics : net::Nics()));
    setup.nonce = welcome.nonce;
    MORI_ASSIGN_OR_RETURN(auto session, Initiator::Create(std::move(setup), std::move(options)));
    return Dialed{welcome.identity, std::move(session)};
  }

 private:
  absl::StatusOr<MessageSocket> Greet(Fd socket, const Hello& hello) const {
    MessageSocket connection(std::move(socket));
    MORI_RETURN_IF_ERROR(Prove(connection, credential_, deadline_));
    connection.Send(hello.Serialize());
    return connection;
  }

  absl::StatusOr<MessageSocket> Open(const Hello& hello) const {
    MORI_ASSIGN_OR_RETURN(Fd socket, local_name_.empty() ? ConnectTcp(address_, deadline_)
                                                         : ConnectLocal(local_name_));
    if (!local_name_.empty() && !PeerIsThisUser(socket))
      return absl::UnavailableError("it has just ended");
    return Greet(std::move(socket), hello);
  }

  absl::StatusOr<Welcome> AwaitWelcome(MessageSocket& connection) const {
    MORI_ASSIGN_OR_RETURN(const Message message, connection.Await(deadline_));
    return Welcome::Parse(message);
  }

  // Asks who is there. An agent of this user's on this node also tells whether it takes a local
  // link, and a secret with which to connect if it does not.
  absl::StatusOr<Identity> Inquire() {
    MORI_ASSIGN_OR_RETURN(const std::vector<std::string> hosts, Resolve(address_.host));
    for (const std::string& host : hosts) {
      if (!IsOwn(host)) continue;
      const bool ipv6 = host.find(':') != std::string::npos;
      for (const char* bound : {host.c_str(), ipv6 ? "::" : "0.0.0.0", "::"}) {
        std::string name = context_.LocalName({bound, address_.port});
        absl::StatusOr<Fd> socket = ConnectLocal(name);
        if (absl::IsResourceExhausted(socket.status())) return socket.status();
        // Any user can bind such a name.
        if (!socket.ok() || !PeerIsThisUser(*socket)) continue;
        MORI_ASSIGN_OR_RETURN(MessageSocket connection, Greet(*std::move(socket), {}));
        MORI_ASSIGN_OR_RETURN(const Welcome welcome, AwaitWelcome(connection));
        credential_ = {welcome.user_secret, kUserSecret};
        is_on_this_node_ = true;
        if (welcome.takes_local && context_.takes_local()) local_name_ = std::move(name);
        return welcome.identity;
      }
    }
    MORI_ASSIGN_OR_RETURN(Fd socket, ConnectTcp(address_, deadline_));
    if (credential_.name.empty())
      credential_ = TokenCredential(context_.given_token, address_.port);
    if (credential_.secret.empty())
      return absl::PermissionDeniedError(
          "it is not this user's on this node, so give its token, or set MORI_TOKEN");
    MORI_ASSIGN_OR_RETURN(MessageSocket connection, Greet(std::move(socket), {}));
    MORI_ASSIGN_OR_RETURN(const Welcome welcome, AwaitWelcome(connection));
    return welcome.identity;
  }

  AgentContext& context_;
  const Address& address_;
  Credential credential_;
  Deadline deadline_;
  bool is_on_this_node_ = false;
  std::string local_name_;
};

}  // namespace

absl::StatusOr<Dialed> Dial(AgentContext& context, const Address& address, Credential credential,
                            absl::FunctionRef<bool(const Identity&)> is_wanted) {
  absl::StatusOr<Dialed> dialed = Dialer(context, address, std::move(credential)).Run(is_wanted);
  if (dialed.ok()) return dialed;
  if (Interrupt::Asked()) return absl::CancelledError("connecting was interrupted");
  if (absl::IsResourceExhausted(dialed.status()))
    return Annotate(dialed.status(),
                    absl::StrCat("this process cannot connect to ", address.ToString()));
  return Annotate(dialed.status(), absl::StrCat("the agent at ", address.ToString()));
}

}  // namespace mori::io

#include "mori/io/dial.h"

#include "mori/base/gate.h"
#include "mori/base/interfaces.h"
#include "mori/base/socket.h"
#include "mori/base/system.h"

namespace mori::io {
namespace {

using transport::Direct;

class Dialer {
 public:
  Dialer(AgentContext& context, const Address& address, std::string token)
      : context_(context),
        address_(address),
        token_(std::move(token)),
        deadline_(context.timeout) {}

  absl::StatusOr<Dialed> Run(const Listen& listen,
                             absl::FunctionRef<bool(const Identity&)> is_wanted) {
    MORI_ASSIGN_OR_RETURN(const Identity identity, Inquire());
    if (!is_wanted(identity)) return Dialed{identity};
    const bool local = !local_name_.empty();
    if (!local && context_.link == LinkChoice::kLocal)
      return absl::FailedPreconditionError(
          "the link must be local, but it is not this user's on this node, or takes none");
    Hello hello{.identity = context_.identity, .token = local ? token_ : ""};
    MORI_ASSIGN_OR_RETURN(hello.nonce, RandomToken());
    const bool has_nics =
        !local && context_.between_nodes != Transport::kTcp && context_.Nics().ok();
    hello.between_nodes = has_nics ? context_.between_nodes : Transport::kTcp;
    hello.role = Hello::Role::kControl;
    MORI_ASSIGN_OR_RETURN(MessageSocket control, Open(hello));
    hello.role = Hello::Role::kData;
    MORI_ASSIGN_OR_RETURN(MessageSocket data, Open(hello));
    MORI_ASSIGN_OR_RETURN(const Welcome welcome, AwaitWelcome(control));
    if (welcome.direct == Direct::kNode ? !local : welcome.direct == Direct::kVerbs && !has_nics)
      return InvalidArgument("it has chosen a link that was not offered");
    MORI_ASSIGN_OR_RETURN(
        auto session,
        transport::MakeInitiator({std::move(control), std::move(data), local, welcome.identity.name,
                                  context_.timeout, listen(welcome.identity)},
                                 context_.LinkOptionsFor(welcome.direct)));
    return Dialed{welcome.identity, std::move(session)};
  }

 private:
  absl::StatusOr<MessageSocket> Greet(Fd socket, const std::string& token,
                                      const Hello& hello) const {
    MessageSocket connection(std::move(socket));
    MORI_RETURN_IF_ERROR(Prove(connection, {token}, deadline_));
    connection.Send(hello.Serialize());
    return connection;
  }

  absl::StatusOr<MessageSocket> Open(const Hello& hello) const {
    if (local_name_.empty()) {
      MORI_ASSIGN_OR_RETURN(Fd socket, ConnectTcp(address_, deadline_));
      return Greet(std::move(socket), token_, hello);
    }
    MORI_ASSIGN_OR_RETURN(Fd socket, ConnectLocal(local_name_));
    if (!PeerIsThisUser(socket)) return absl::UnavailableError("it has just ended");
    return Greet(std::move(socket), "", hello);
  }

  absl::StatusOr<Welcome> AwaitWelcome(MessageSocket& connection) const {
    MORI_ASSIGN_OR_RETURN(const Message message, connection.Await(deadline_));
    return Welcome::Parse(message);
  }

  // Asks who is there. An agent of this user's on this node also tells its token, and whether it
  // takes a local link.
  absl::StatusOr<Identity> Inquire() {
    MORI_ASSIGN_OR_RETURN(const std::vector<std::string> hosts, Resolve(address_.host));
    for (const std::string& host : hosts) {
      if (!IsOwn(host)) continue;
      const bool ipv6 = host.find(':') != std::string::npos;
      for (const char* bound : {host.c_str(), ipv6 ? "::" : "0.0.0.0", "::"}) {
        std::string name = context_.LocalName({bound, address_.port});
        absl::StatusOr<Fd> socket = ConnectLocal(name);
        if (absl::IsResourceExhausted(socket.status())) return socket.status();
        // Any user can bind such a name, and another user must not be told the token.
        if (!socket.ok() || !PeerIsThisUser(*socket)) continue;
        MORI_ASSIGN_OR_RETURN(MessageSocket connection,
                              Greet(*std::move(socket), "", {.token = token_}));
        MORI_ASSIGN_OR_RETURN(const Welcome welcome, AwaitWelcome(connection));
        token_ = welcome.token;
        if (welcome.direct == Direct::kNode && context_.takes_local())
          local_name_ = std::move(name);
        return welcome.identity;
      }
    }
    MORI_ASSIGN_OR_RETURN(Fd socket, ConnectTcp(address_, deadline_));
    if (token_.empty()) token_ = context_.given_token;
    if (token_.empty())
      return absl::PermissionDeniedError(
          "it is not this user's on this node, so give its token, or set MORI_TOKEN");
    MORI_ASSIGN_OR_RETURN(MessageSocket connection, Greet(std::move(socket), token_, {}));
    MORI_ASSIGN_OR_RETURN(const Welcome welcome, AwaitWelcome(connection));
    return welcome.identity;
  }

  AgentContext& context_;
  const Address& address_;
  std::string token_;
  Deadline deadline_;
  std::string local_name_;
};

}  // namespace

absl::StatusOr<Dialed> Dial(AgentContext& context, const Address& address, std::string token,
                            const Listen& listen,
                            absl::FunctionRef<bool(const Identity&)> is_wanted) {
  absl::StatusOr<Dialed> dialed = Dialer(context, address, std::move(token)).Run(listen, is_wanted);
  if (dialed.ok()) return dialed;
  if (Interrupt::Asked()) return absl::CancelledError("connecting was interrupted");
  if (absl::IsResourceExhausted(dialed.status()))
    return Annotate(dialed.status(),
                    absl::StrCat("this process cannot connect to ", address.ToString()));
  return Annotate(dialed.status(), absl::StrCat("the agent at ", address.ToString()));
}

}  // namespace mori::io

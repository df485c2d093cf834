#include "mori/base/gate.h"

#include "mori/base/log.h"
#include "mori/base/socket.h"
#include "mori/base/status.h"

namespace mori {
namespace {

// Beyond this many silent clients, the oldest is dropped, so that strangers cannot use up
// descriptors.
constexpr size_t kMaxSilentClients = 256;

// Compares in constant time: how long it takes does not show where the first difference is.
bool SameSecret(const std::string& given, const std::string& secret) {
  if (given.size() != secret.size()) return false;
  volatile unsigned difference = 0;
  for (size_t i = 0; i < secret.size(); ++i) difference = difference | (given[i] ^ secret[i]);
  return difference == 0;
}

}  // namespace

void PresentToken(MessageSocket& connection, const std::string& token) { connection.Send({token}); }

absl::Status AwaitVerdict(MessageSocket& connection, Deadline deadline) {
  MORI_ASSIGN_OR_RETURN(const Message verdict, connection.Await(deadline));
  if (verdict.bytes.empty()) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrCat("refused: ", Quoted(verdict.bytes)));
}

bool Gate::Judge(Client& client, std::vector<MessageSocket>& admitted) const {
  MessageSocket& connection = client.connection;
  absl::StatusOr<std::optional<Message>> token = connection.Receive(kMaxTokenBytes);
  if (token.ok() && !token->has_value()) {
    if (!client.deadline.passed()) return false;
    token = absl::DeadlineExceededError(
        absl::StrCat("no token has come in ", absl::FormatDuration(patience_)));
  }
  if (token.ok() && SameSecret((*token)->bytes, token_)) {
    connection.Send({});
    admitted.push_back(std::move(connection));
    return true;
  }
  const std::string reason(token.ok() ? "the token is wrong" : token.status().message());
  Log(LogLevel::kInfo, absl::StrCat("refused a connection: ", reason));
  connection.Send({reason});
  return true;
}

absl::StatusOr<std::vector<MessageSocket>> Gate::Admit() {
  std::vector<MessageSocket> admitted;
  for (auto it = silent_.begin(); it != silent_.end();) {
    it = Judge(*it, admitted) ? silent_.erase(it) : std::next(it);
  }
  for (size_t taken = 0; taken < kMaxSilentClients; ++taken) {
    absl::StatusOr<Fd> socket = Accept(listener_);
    if (!socket.ok() && admitted.empty()) return socket.status();
    if (!socket.ok() || !socket->valid()) break;
    if (token_.empty() && !PeerIsThisUser(*socket)) continue;
    Client client{MessageSocket(*std::move(socket)), Deadline(patience_)};
    if (!Judge(client, admitted)) silent_.push_back(std::move(client));
    if (silent_.size() > kMaxSilentClients) silent_.pop_front();
  }
  return admitted;
}

void Gate::AddPollEntries(std::vector<pollfd>& entries) const {
  entries.push_back({.fd = listener_.get(), .events = POLLIN});
  for (const Client& client : silent_) entries.push_back(client.connection.PollEntry());
}

std::optional<Deadline> Gate::deadline() const {
  return silent_.empty() ? std::nullopt : std::optional(silent_.front().deadline);
}

}  // namespace mori

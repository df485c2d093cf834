// The handshake has four messages, each of which starts with a byte for its Step:
//
//   client     hello      its nonce, and the secret's name
//   listener   challenge  its nonce
//   client     response   the client's HMAC
//   listener   verdict    the listener's HMAC
//
// In place of either of its messages, the listener may send a refusal with a reason.
//
// An HMAC lets its receiver test guesses at the secret. So the client gives the first: anyone can
// connect to a listener, but a false listener must wait for a client to come to it.
#include "mori/base/gate.h"

#include <sodium/crypto_auth_hmacsha256.h>
#include <sodium/crypto_verify_32.h>

#include "absl/strings/escaping.h"
#include "mori/base/log.h"
#include "mori/base/socket.h"
#include "mori/base/status.h"
#include "mori/base/system.h"
#include "mori/base/wire.h"

namespace mori {
namespace {

// A gate holds no more unproved clients than this, so that strangers cannot use up descriptors.
constexpr size_t kMaxUnprovedClients = 256;
// In a full gate, a newer client takes the place of one that has had this long. The ranks of a
// large job come all at once, and each needs a round trip.
constexpr absl::Duration kGraceOfAClient = absl::Seconds(2);

constexpr size_t kNonceBytes = 32;  // a RandomToken()
constexpr size_t kHmacBytes = crypto_auth_hmacsha256_BYTES;
constexpr size_t kMaxStepBytes = 512;
static_assert(1 + kNonceBytes + kMaxTokenBytes <= kMaxStepBytes);
static_assert(kHmacBytes == crypto_verify_32_BYTES);

enum class Step : char {
  kHello = 'H',
  kChallenge = 'C',
  kResponse = 'R',
  kVerdict = 'V',
  kRefusal = 'N',
};

const unsigned char* Unsigned(absl::string_view bytes) {
  return reinterpret_cast<const unsigned char*>(bytes.data());
}

// The HMAC-SHA-256 of a list of fields, of which the first says what it is for. These functions
// have no state, and so need no sodium_init(), which can abort.
std::string Hmac(absl::string_view secret, std::initializer_list<absl::string_view> fields) {
  WireWriter writer;
  for (const absl::string_view field : fields) writer.String(field);
  // HMAC pads its key with zeros, so only the length tells a secret from itself with a zero added.
  const std::string text = writer.Int(std::ssize(secret)).Take();
  std::string hmac(kHmacBytes, '\0');
  crypto_auth_hmacsha256_state state;
  crypto_auth_hmacsha256_init(&state, Unsigned(secret), secret.size());
  crypto_auth_hmacsha256_update(&state, Unsigned(text), text.size());
  crypto_auth_hmacsha256_final(&state, reinterpret_cast<unsigned char*>(hmac.data()));
  return hmac;
}

// What both ends of one handshake prove that they know.
struct Transcript {
  std::string HmacFor(Step step) const {
    return Hmac(secret, {step == Step::kResponse ? "mori client" : "mori listener", name,
                         client_nonce, listener_nonce});
  }

  // Compares in constant time.
  bool Matches(Step step, absl::string_view hmac) const {
    return hmac.size() == kHmacBytes &&
           crypto_verify_32(Unsigned(hmac), Unsigned(HmacFor(step))) == 0;
  }

  absl::string_view secret;
  absl::string_view name;
  absl::string_view client_nonce;
  absl::string_view listener_nonce;
};

void SendStep(MessageSocket& socket, Step step, absl::string_view body) {
  socket.Send({absl::StrCat(std::string(1, static_cast<char>(step)), body)});
}

// Returns the body of the next message if it has come, which must be `step`.
absl::StatusOr<std::optional<std::string>> ReceiveStep(MessageSocket& socket, Step step) {
  socket.Flush();
  MORI_ASSIGN_OR_RETURN(const std::optional<Message> message, socket.Receive(kMaxStepBytes));
  if (!message) return std::nullopt;
  const std::string& bytes = message->bytes;
  const bool from_listener = step == Step::kChallenge || step == Step::kVerdict;
  if (from_listener && bytes.starts_with(static_cast<char>(Step::kRefusal)))
    return absl::PermissionDeniedError(absl::StrCat("refused: ", Quoted(bytes.substr(1))));
  const size_t least = step == Step::kHello || step == Step::kChallenge ? kNonceBytes : kHmacBytes;
  const size_t most = least + (step == Step::kHello ? kMaxTokenBytes : 0);
  if (!bytes.starts_with(static_cast<char>(step)) || bytes.size() - 1 < least ||
      bytes.size() - 1 > most) {
    return absl::PermissionDeniedError("the peer's handshake is malformed");
  }
  return bytes.substr(1);
}

}  // namespace

std::string DeriveSecret(absl::string_view secret, absl::string_view purpose) {
  if (secret.empty()) return "";
  return absl::BytesToHexString(Hmac(secret, {"mori derived", purpose}).substr(0, 16));
}

absl::StatusOr<bool> Proof::Advance(MessageSocket& socket) {
  if (outcome_.ok() && !*outcome_) outcome_ = TakeSteps(socket);
  return outcome_;
}

absl::StatusOr<bool> Proof::TakeSteps(MessageSocket& socket) {
  const auto transcript = [this] {
    return Transcript{credential_.secret, credential_.name, client_nonce_, listener_nonce_};
  };
  if (client_nonce_.empty()) {
    MORI_RETURN_IF_ERROR(CheckRange("the length of a secret's name", std::ssize(credential_.name),
                                    0, kMaxTokenBytes));
    if (credential_.secret.empty() && !PeerIsThisUser(socket.socket())) {
      return absl::PermissionDeniedError(
          "there is no token, and the listener is not known to be this user's on this node");
    }
    MORI_ASSIGN_OR_RETURN(client_nonce_, RandomToken());
    SendStep(socket, Step::kHello, client_nonce_ + credential_.name);
  }
  if (listener_nonce_.empty()) {
    MORI_ASSIGN_OR_RETURN(std::optional<std::string> nonce, ReceiveStep(socket, Step::kChallenge));
    if (!nonce) return false;
    listener_nonce_ = *std::move(nonce);
    SendStep(socket, Step::kResponse, transcript().HmacFor(Step::kResponse));
  }
  MORI_ASSIGN_OR_RETURN(const std::optional<std::string> hmac, ReceiveStep(socket, Step::kVerdict));
  if (!hmac) return false;
  if (transcript().Matches(Step::kVerdict, *hmac)) return true;
  return absl::PermissionDeniedError("the listener does not know the token");
}

absl::Status Prove(MessageSocket& socket, const Credential& credential, Deadline deadline) {
  Proof proof(credential);
  while (true) {
    MORI_ASSIGN_OR_RETURN(const bool proved, proof.Advance(socket));
    if (proved) return absl::OkStatus();
    if (!WaitFor(socket.socket(), socket.PollEntry().events, deadline))
      return absl::DeadlineExceededError("no answer came in time");
  }
}

Gate::Gate(Fd listener, Secrets secrets, absl::Duration patience)
    : listener_(std::move(listener)), secrets_(std::move(secrets)), patience_(patience) {}

Gate::Gate(Fd listener, std::string secret, absl::Duration patience)
    : Gate(
          std::move(listener),
          [secret = std::move(secret)](const std::string& name) {
            return name.empty() ? std::optional(secret) : std::nullopt;
          },
          patience) {}

absl::StatusOr<bool> Gate::Hear(Client& client) const {
  MessageSocket& socket = client.socket;
  if (client.listener_nonce.empty()) {
    MORI_ASSIGN_OR_RETURN(const std::optional<std::string> hello,
                          ReceiveStep(socket, Step::kHello));
    if (!hello) return false;
    client.client_nonce = hello->substr(0, kNonceBytes);
    client.name = hello->substr(kNonceBytes);
    MORI_ASSIGN_OR_RETURN(client.listener_nonce, RandomToken());
    SendStep(socket, Step::kChallenge, client.listener_nonce);
  }
  MORI_ASSIGN_OR_RETURN(const std::optional<std::string> hmac,
                        ReceiveStep(socket, Step::kResponse));
  if (!hmac) return false;
  // An unknown name gets the same messages as a wrong secret, after the same HMAC.
  const std::optional<std::string> known = secrets_(client.name);
  const std::string secret = known.value_or("");
  const Transcript transcript{secret, client.name, client.client_nonce, client.listener_nonce};
  if (!transcript.Matches(Step::kResponse, *hmac) || !known ||
      (secret.empty() && !PeerIsThisUser(socket.socket()))) {
    return absl::PermissionDeniedError("the token is wrong");
  }
  SendStep(socket, Step::kVerdict, transcript.HmacFor(Step::kVerdict));
  return true;
}

bool Gate::Judge(Client& client, std::vector<Admitted>& admitted) const {
  const absl::StatusOr<bool> proved = Hear(client);
  if (proved.value_or(false)) {
    admitted.push_back({std::move(client.socket), std::move(client.name)});
    return true;
  }
  if (proved.ok() && !client.deadline.passed()) return false;
  const std::string reason =
      proved.ok() ? absl::StrCat("no token was proved in ", absl::FormatDuration(patience_))
                  : std::string(proved.status().message());
  Log(LogLevel::kInfo, absl::StrCat("refused a connection: ", reason));
  SendStep(client.socket, Step::kRefusal, reason);
  return true;
}

bool Gate::Full() const {
  return unproved_.size() == kMaxUnprovedClients && !unproved_.front().grace.passed();
}

absl::StatusOr<std::vector<Gate::Admitted>> Gate::Admit() {
  std::vector<Admitted> admitted;
  for (auto it = unproved_.begin(); it != unproved_.end();) {
    it = Judge(*it, admitted) ? unproved_.erase(it) : std::next(it);
  }
  for (size_t taken = 0; taken < kMaxUnprovedClients && !Full(); ++taken) {
    absl::StatusOr<Fd> socket = Accept(listener_);
    if (!socket.ok() && admitted.empty()) return socket.status();
    if (!socket.ok() || !socket->valid()) break;
    Client client{MessageSocket(*std::move(socket)), Deadline(patience_),
                  Deadline(kGraceOfAClient)};
    if (!Judge(client, admitted)) unproved_.push_back(std::move(client));
    if (unproved_.size() > kMaxUnprovedClients) unproved_.pop_front();
  }
  return admitted;
}

void Gate::AddPollEntries(std::vector<pollfd>& entries) const {
  if (!Full()) entries.push_back({.fd = listener_.get(), .events = POLLIN});
  for (const Client& client : unproved_) entries.push_back(client.socket.PollEntry());
}

std::optional<Deadline> Gate::deadline() const {
  if (unproved_.empty()) return std::nullopt;
  const Client& oldest = unproved_.front();
  return Full() ? std::min(oldest.deadline, oldest.grace) : oldest.deadline;
}

}  // namespace mori

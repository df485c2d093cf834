// Both ends of the handshake, each against a peer that sends the input.
//
// No input can hold the right HMAC, since nonces are random. So a real other end runs beside the
// one under test, and a word in the input stands for the HMAC that it gives.
#include <sys/socket.h>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "mori/base/gate.h"
#include "mori/base/socket.h"
#include "mori/base/system.h"
#include "tests/fuzz/target.h"

namespace mori::testing {
namespace {

constexpr char kSecret[] = "a secret that no input has";
constexpr char kName[] = "name";
constexpr char kNonce[] = "THE NONCE OF THE REAL OTHER END.";
constexpr char kHmac[] = "THE HMAC OF THE REAL OTHER END..";

std::string Framed(const std::string& message) {
  return absl::StrCat("mori", BytesOf(kWireVersion), BytesOf(std::ssize(message)), message);
}

void Write(const MessageSocket& socket, absl::string_view bytes) {
  send(socket.socket().get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

// The next message, or an empty one. It never has the secret.
std::string Next(MessageSocket& socket) {
  std::string bytes = socket.Receive().value_or(std::nullopt).value_or(Message{}).bytes;
  Require(!absl::StrContains(bytes, kSecret), "the secret is not sent");
  return bytes;
}

// A Proof and a Gate, each with a socket to the test.
struct Ends {
  Ends() {
    int fds[2];
    Require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds) == 0, "a pair of sockets");
    client = MessageSocket(Fd(fds[0]));
    to_client = MessageSocket(Fd(fds[1]));
  }

  absl::StatusOr<bool> Advance() { return proof.Advance(client); }
  std::vector<Gate::Admitted> Admit() { return gate.Admit().value(); }

  std::string address = RandomToken().value();
  Gate gate{ListenLocal(address).value(), [](const std::string& name) {
              return name.empty() ? std::nullopt : std::optional<std::string>(kSecret);
            }};
  MessageSocket to_gate{ConnectLocal(address).value()};
  Proof proof{{kSecret, kName}};
  MessageSocket client{Fd()};
  MessageSocket to_client{Fd()};
};

// What of `input` comes before the word for the HMAC, with the real nonce in it, and the rest.
std::pair<std::string, std::string> Split(const std::string& input, const std::string& nonce) {
  const size_t at = std::min(input.find(kHmac), input.size());
  return {absl::StrReplaceAll(input.substr(0, at), {{kNonce, nonce}}), input.substr(at)};
}

bool HearClient(const std::string& input) {
  Ends ends;
  Require(ends.Advance().ok(), "a proof starts");
  const auto [before, rest] = Split(input, Next(ends.to_client).substr(1, sizeof(kNonce) - 1));
  Write(ends.to_gate, before);
  Require(ends.Admit().empty(), "no client gets in without the HMAC");
  ends.to_client.Send({Next(ends.to_gate)});
  if (!Accepted(ends.Advance())) return false;
  Write(ends.to_gate, absl::StrReplaceAll(rest, {{kHmac, Next(ends.to_client).substr(1)}}));
  const std::vector<Gate::Admitted> admitted = ends.Admit();
  const bool has_verdict = Next(ends.to_gate).starts_with('V');
  Require(has_verdict != admitted.empty(), "only an admitted client gets the listener's HMAC");
  Require(admitted.empty() || admitted[0].name == kName, "a client gets in by the name it proved");
  return has_verdict;
}

std::vector<std::string> Clients() {
  return {Framed(absl::StrCat("H", kNonce, kName)) + Framed(absl::StrCat("R", kHmac))};
}

bool HearListener(const std::string& input) {
  Ends ends;
  Require(ends.Advance().ok(), "a proof starts");
  ends.to_gate.Send({Next(ends.to_client)});
  ends.Admit();
  const auto [before, rest] = Split(input, Next(ends.to_gate).substr(1));
  Write(ends.to_client, before);
  const absl::StatusOr<bool> early = ends.Advance();
  if (!Accepted(early)) return false;
  Require(!*early, "no listener is believed without the HMAC");
  ends.to_gate.Send({Next(ends.to_client)});
  const bool admitted = !ends.Admit().empty();
  Write(ends.to_client, absl::StrReplaceAll(rest, {{kHmac, Next(ends.to_gate).substr(1)}}));
  const absl::StatusOr<bool> proved = ends.Advance();
  if (!Accepted(proved) || !*proved) return false;
  Require(admitted, "a client believes only a listener that has admitted it");
  return true;
}

std::vector<std::string> Listeners() {
  return {Framed(absl::StrCat("C", kNonce)) + Framed(absl::StrCat("V", kHmac))};
}

const bool kAdded = AddFuzzTargets(
    {{"handshake_gate", {HearClient, Clients}}, {"handshake_proof", {HearListener, Listeners}}});

}  // namespace
}  // namespace mori::testing

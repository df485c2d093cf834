// Authentication by a shared secret, which never leaves the process. Each end proves that it knows
// the secret by an HMAC over both ends' nonces. A listener's connections pass through a Gate before
// anything else is read.
#pragma once

#include <poll.h>

#include <functional>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "mori/base/message_socket.h"

namespace mori {

inline constexpr size_t kMaxTokenBytes = 256;

// A secret, and the name by which a listener that has several knows it. The name is sent in clear.
struct Credential {
  std::string secret;
  std::string name = {};
};

// A secret for one `purpose`, from which `secret` cannot be worked out: 32 hexadecimal digits. An
// empty secret gives an empty one, since anyone could derive any other.
std::string DeriveSecret(absl::string_view secret, absl::string_view purpose);

// The connecting side. Nothing else may be sent on the socket until the proof is complete.
class Proof {
 public:
  explicit Proof(Credential credential) : credential_(std::move(credential)) {}

  // Takes the next steps without blocking, and returns whether both ends have proved the secret. It
  // fails with kPermissionDenied if either end does not know it. Call it once at the start, also on
  // a socket that is still connecting, and then whenever the socket's PollEntry() is ready.
  absl::StatusOr<bool> Advance(MessageSocket& socket);

 private:
  absl::StatusOr<bool> TakeSteps(MessageSocket& socket);

  Credential credential_;
  std::string client_nonce_;    // empty until the hello is sent
  std::string listener_nonce_;  // empty until the challenge has come
  absl::StatusOr<bool> outcome_ = false;
};

// Runs a Proof to its end.
absl::Status Prove(MessageSocket& socket, const Credential& credential, Deadline deadline);

// The listening side. A Gate never blocks, so a client that stays silent holds up no other.
class Gate {
 public:
  // Gives the secret that has a name, or nothing if there is none. An empty secret admits only this
  // user's processes, over a Unix socket.
  using Secrets = std::function<std::optional<std::string>(const std::string& name)>;

  struct Admitted {
    MessageSocket socket;
    std::string name;  // of the secret that the client has proved
  };

  // Admit() refuses a client that has not proved a secret within `patience`.
  Gate(Fd listener, Secrets secrets, absl::Duration patience = absl::InfiniteDuration());
  // A gate with one secret, whose name is empty.
  Gate(Fd listener, std::string secret, absl::Duration patience = absl::InfiniteDuration());

  // Returns the connections that have proved a secret since the last call.
  absl::StatusOr<std::vector<Admitted>> Admit();

  // Appends what poll() should watch to learn when Admit() can make progress.
  void AddPollEntries(std::vector<pollfd>& entries) const;

  // When to call Admit() at the latest, or nothing if no client is waiting. A gate that is full of
  // silent clients lets no other in until that call.
  std::optional<Deadline> deadline() const;

 private:
  struct Client {
    MessageSocket socket;
    Deadline deadline;
    Deadline grace;  // until which no newer client takes its place
    std::string name = {};
    std::string client_nonce = {};
    std::string listener_nonce = {};  // empty until the hello has come
  };

  // Whether a new connection must stay in the listener's backlog for now.
  bool Full() const;
  // Answers what `client` has sent, and returns whether it has proved its secret.
  absl::StatusOr<bool> Hear(Client& client) const;
  // Returns true once `client` is dealt with: moved to `admitted`, or refused.
  bool Judge(Client& client, std::vector<Admitted>& admitted) const;

  Fd listener_;
  Secrets secrets_;
  absl::Duration patience_;
  std::list<Client> unproved_;  // oldest first
};

}  // namespace mori

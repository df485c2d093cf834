// How two agents' connections start, once both ends have proved a secret at the gate.
#pragma once

#include "mori/base/gate.h"
#include "mori/io/session/session.h"

namespace mori::io {

// The secrets that an agent's gate knows, beside those of passes: the one that it tells its user's
// processes on its node, and the one that follows from its token. A listener at another port cannot
// pass a proof of the token on.
inline constexpr char kUserSecret[] = "user";
inline Credential TokenCredential(const std::string& token, uint16_t port) {
  return {DeriveSecret(token, absl::StrCat("agent/", port)), "token"};
}

// A connection says what it is for. A session has two, with the same nonce.
struct Hello {
  enum class Role : uint8_t { kInquiry, kControl, kData };

  Message Serialize() const;
  static absl::StatusOr<Hello> Parse(const Message& message);

  Role role{};
  std::string nonce = {};
  Identity identity = {};
  Transport nics = Transport::kTcp;  // that of the NICs which it offers, if any
  bool needs_nics = false;
};

// The answer to an inquiry, or on a session's control connection.
struct Welcome {
  Message Serialize() const;
  // A refusal in the message becomes the error.
  static absl::StatusOr<Welcome> Parse(const Message& message);

  absl::Status refusal;
  Identity identity = {};
  // For an inquiry over a Unix socket.
  bool takes_local = false;
  std::string user_secret = {};
  // For a session.
  std::string nonce = {};
  bool takes_nics = false;
  std::string lack_of_nics = {};  // why not, unless TCP was asked for
};

}  // namespace mori::io

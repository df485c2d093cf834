// How two programs swap endpoint handles and descriptors: over TCP, after a shared secret.
#pragma once

#include <string>

#include "mori/base/message_socket.h"

namespace example {

// The server prints its address and a secret, and waits for a client that has both.
absl::StatusOr<mori::MessageSocket> AwaitClient(const std::string& address);
absl::StatusOr<mori::MessageSocket> ReachServer(const std::string& address,
                                                const std::string& secret);

// Sends `bytes`, and returns what the other side has sent.
absl::StatusOr<std::string> Swap(mori::MessageSocket& connection, const std::string& bytes);

}  // namespace example

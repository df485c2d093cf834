// Token authentication. A listener's connections pass through a Gate before anything else is read.
#pragma once

#include <poll.h>

#include <list>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "mori/base/message_socket.h"

namespace mori {

inline constexpr size_t kMaxTokenBytes = 256;

// Sends the token, which must be the connecting side's first message. More may follow at once.
void PresentToken(MessageSocket& connection, const std::string& token);
// Waits for the Gate's verdict, which is the first message that the connecting side receives.
absl::Status AwaitVerdict(MessageSocket& connection, Deadline deadline);

// The listening side. A Gate never blocks, so a client that stays silent holds up no other. With an
// empty token, it admits only this user's processes, over a Unix socket.
class Gate {
 public:
  // Admit() refuses a client that has been silent for longer than `patience`.
  Gate(Fd listener, std::string token, absl::Duration patience = absl::InfiniteDuration())
      : listener_(std::move(listener)), token_(std::move(token)), patience_(patience) {}

  // Returns the connections that have presented the token since the last call.
  absl::StatusOr<std::vector<MessageSocket>> Admit();

  // Appends what poll() should watch to learn when Admit() can make progress.
  void AddPollEntries(std::vector<pollfd>& entries) const;

  // When to call Admit() at the latest, or nothing if no client is waiting.
  std::optional<Deadline> deadline() const;

 private:
  struct Client {
    MessageSocket connection;
    Deadline deadline;
  };

  // Returns true once `client` is dealt with: moved to `admitted`, or refused.
  bool Judge(Client& client, std::vector<MessageSocket>& admitted) const;

  Fd listener_;
  std::string token_;
  absl::Duration patience_;
  std::list<Client> silent_;  // clients whose token has not come, oldest first
};

}  // namespace mori

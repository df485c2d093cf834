// Connects a rank to a peer when either first needs that, so that the proxy's sockets grow with
// use. The bootstrap keeps a socket of its own to every other process.
#pragma once

#include <list>
#include <optional>
#include <string>
#include <vector>

#include "mori/base/address.h"
#include "mori/base/gate.h"

namespace mori::proxy {

// One of the connections between two ranks.
struct Line {
  int peer = 0;
  int index = 0;
};

// Not thread-safe. Only the lower rank dials, so that two ranks that start together share one
// connection. The higher one knocks, to ask it to.
class Switchboard {
 public:
  struct Event {
    enum class Kind : uint8_t { kKnock, kDialed, kAnswered };

    Kind kind{};
    Line line;
    // An error says why a call has failed. A knock has none.
    absl::StatusOr<MessageSocket> connection = absl::UnknownError("");
  };

  // While the process is out of descriptors, calls wait for up to `patience`.
  static absl::StatusOr<Switchboard> Open(int rank, int lines, const std::string& host,
                                          absl::Duration patience);

  // What peers need to call this rank: its address and its token. It is a secret.
  const std::string& card() const { return card_; }
  // Takes the card() of every rank, in the order of the ranks.
  absl::Status Introduce(const std::vector<std::string>& cards);

  // Once for each line. A rank that calls itself gets both ends.
  void Call(Line line);

  std::vector<Event> Progress();
  void AddPollEntries(std::vector<pollfd>& entries) const;
  bool has_events() const { return !events_.empty() || shortage_.has_value(); }

 private:
  struct Peer {
    Address address;
    std::string token;
  };
  struct Pending {
    MessageSocket connection;
    std::optional<Line> dialed;  // it waits for `proof`, or else for the caller's name
    std::optional<Proof> proof;
  };

  Switchboard(int rank, int lines, Gate gate, std::string card, absl::Duration patience)
      : rank_(rank),
        lines_(lines),
        gate_(std::move(gate)),
        card_(std::move(card)),
        patience_(patience) {}

  // For an attempt that has failed. Returns whether to make it again in the next step.
  bool OutlastShortage(const absl::Status& status);

  // Returns whether it is dealt with.
  bool Advance(Pending& pending);

  int rank_;
  int lines_;
  Gate gate_;
  std::string card_;
  absl::Duration patience_;
  std::vector<Fd> spares_;            // closed to make room for connections
  std::optional<Deadline> shortage_;  // of descriptors, while there is one
  std::vector<Line> postponed_;       // by it
  std::vector<Peer> peers_;
  std::list<Pending> pending_;
  std::vector<Event> events_;
};

}  // namespace mori::proxy

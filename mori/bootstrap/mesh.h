// Ordered messages between any two ranks, and word of when a rank's process ends.
//
// Ranks in different processes share a Unix socket within a node, and a TCP socket between nodes.
// Ranks in one process use each other's mailbox, so that many threads need few descriptors.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "mori/base/connection.h"
#include "mori/base/interrupt.h"
#include "mori/bootstrap/bootstrap.h"
#include "mori/bootstrap/nodes.h"

namespace mori {

struct Payload {
  std::string bytes;
  std::shared_ptr<const Fd> fd;  // arrives only within a node, and if there is room for it
  std::shared_ptr<void> object;  // arrives only within a process
};

struct Delivery {
  int from = 0;
  // An error if that rank's connection broke. Nothing more comes from it then.
  absl::StatusOr<Payload> payload;
};

// Where a rank says that it is.
struct Whereabouts {
  std::string node_id;     // tells nodes of one machine apart
  std::string interfaces;  // like MORI_SOCKET_IFNAME
};

class Mesh {
 public:
  // Collective. If any rank's `readiness` is an error, all ranks fail with it.
  static absl::StatusOr<std::unique_ptr<Mesh>> Connect(Bootstrap& bootstrap, absl::Duration timeout,
                                                       const absl::Status& readiness,
                                                       const Whereabouts& whereabouts = {});
  ~Mesh();

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(peers_.size()); }
  const Nodes& nodes() const { return nodes_; }
  bool OnThisNode(int rank) const { return nodes_.NodeOf(rank) == nodes_.NodeOf(rank_); }
  // And on this node.
  bool InThisProcess(int rank) const { return peers_[rank].mailbox != nullptr && OnThisNode(rank); }
  // With several nodes: the numeric host by which the others reach this one.
  const std::string& host() const { return host_; }

  // Thread-safe, and never blocks. A `droppable` payload is not queued behind others.
  void Send(int to, const Payload& payload, bool droppable = false);

  // For one thread. Returns what has arrived, after waiting for something until the deadline.
  std::vector<Delivery> Receive(Deadline deadline);

  // Makes Receive() return now.
  void Interrupt();

 private:
  struct Mailbox;
  struct Card;
  struct Peer {
    std::shared_ptr<Mailbox> mailbox;
    std::optional<Connection> connection;
    Fd process;
  };

  Mesh(int rank, int size) : rank_(rank), peers_(size) {}

  absl::StatusOr<Card> Open(const std::string& node_id, Fd& listener);
  absl::StatusOr<std::string> OpenToNodes(const std::vector<Card>& cards,
                                          const std::string& interfaces, Fd& listener);
  absl::StatusOr<Fd> Reach(int peer, const Card& card, absl::Duration timeout) const;
  absl::Status Dial(const std::vector<Card>& cards, absl::Duration timeout);
  absl::Status Answer(Fd listener, bool this_node, const std::string& token,
                      absl::Duration timeout);
  absl::Status AwaitVerdicts(Deadline deadline);
  void Attach(int rank, Connection connection, absl::Duration timeout);
  void Drain(int rank, bool process_ended, std::vector<Delivery>& deliveries);

  int rank_;
  std::string name_;
  Nodes nodes_;
  std::string host_;
  std::mutex connections_mutex_;
  std::vector<Peer> peers_;
};

}  // namespace mori

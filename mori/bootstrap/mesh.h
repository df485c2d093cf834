// Ordered messages between any two ranks, and word of when a rank's process ends.
//
// Ranks in different processes share a Unix socket within a node, and a TCP socket between nodes.
// Ranks in one process use each other's inbox, so that many threads need few descriptors.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "mori/base/interrupt.h"
#include "mori/base/message_socket.h"
#include "mori/base/mutex.h"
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
struct RankLocation {
  std::string node_id;      // tells nodes of one machine apart
  std::string interfaces;   // like MORI_SOCKET_IFNAME
  std::string island = {};  // tells a node's GPUs apart if they cannot map each other
};

class Mesh {
 public:
  // Collective. If any rank's `readiness` is an error, all ranks fail with it.
  static absl::StatusOr<std::unique_ptr<Mesh>> Connect(Bootstrap& bootstrap, absl::Duration timeout,
                                                       const absl::Status& readiness,
                                                       const RankLocation& location = {});
  ~Mesh();

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(peers_.size()); }
  const Nodes& nodes() const { return nodes_; }
  bool OnThisNode(int rank) const { return nodes_.NodeOf(rank) == nodes_.NodeOf(rank_); }
  // Whether `rank` is in this process and also on this node. A node id can put the threads of one
  // process on different nodes.
  bool InThisProcess(int rank) const { return peers_[rank].inbox != nullptr && OnThisNode(rank); }
  // The numeric host by which other nodes reach this one. Empty if there is only one node.
  const std::string& host() const { return host_; }
  // A secret that all ranks of this mesh have, and that mori has sent over no network.
  const std::string& secret() const { return secret_; }

  // Sends `payload` to the rank `to`. Thread-safe, and never blocks. A `droppable` payload is
  // dropped if it would have to queue behind many others.
  void Send(int to, const Payload& payload, bool droppable = false);

  // Returns what has arrived, after waiting for something until the deadline. Only one thread may
  // call it.
  std::vector<Delivery> Receive(Deadline deadline);

  // Makes Receive() return now.
  void Interrupt();

 private:
  struct Inbox;
  struct RankInfo;
  struct PeerLink {
    std::shared_ptr<Inbox> inbox;             // if the rank is in this process
    std::optional<MessageSocket> connection;  // if it is in another process
    Fd process;                               // becomes readable when that process ends
  };

  Mesh(int rank, int size) : rank_(rank), peers_(size) {}

  absl::StatusOr<RankInfo> Open(const RankLocation& location, Fd& listener);
  absl::StatusOr<std::string> OpenToNodes(const std::vector<RankInfo>& infos,
                                          const std::string& interfaces, Fd& listener);
  absl::StatusOr<Fd> Reach(int peer, const RankInfo& info, absl::Duration timeout) const;
  absl::Status Dial(const std::vector<RankInfo>& infos, absl::Duration timeout);
  absl::Status Answer(Fd intranode, Fd internode, absl::Duration timeout);
  void Attach(int rank, MessageSocket connection, absl::Duration timeout);
  void Drain(int rank, bool process_ended, std::vector<Delivery>& deliveries)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(connections_mutex_);

  int rank_;
  std::string name_;
  Nodes nodes_;
  std::string host_;
  std::string secret_;
  // Guards the `connection` of each of `peers_` once Connect() has returned. The rest of `peers_`
  // is constant by then and is read without the lock, so the vector carries no mark.
  Mutex connections_mutex_;
  std::vector<PeerLink> peers_;
};

}  // namespace mori

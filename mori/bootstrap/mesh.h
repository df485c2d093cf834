// Ordered messages between any two ranks of a node, and word of when a rank's process ends.
//
// Ranks in different processes share a Unix socket. Ranks in one process use each other's mailbox,
// so that many threads need few descriptors.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "mori/base/connection.h"
#include "mori/bootstrap/bootstrap.h"

namespace mori {

struct Parcel {
  std::string bytes;
  std::shared_ptr<const Fd> fd;
  std::shared_ptr<void> object;  // arrives only within a process
};

struct Delivery {
  int from = 0;
  // An error if that rank's connection broke. Nothing more comes from it then.
  absl::StatusOr<Parcel> parcel;
};

class Mesh {
 public:
  // Collective. If any rank's `readiness` is an error, all ranks fail with it.
  static absl::StatusOr<std::unique_ptr<Mesh>> Connect(Bootstrap& bootstrap, absl::Duration timeout,
                                                       const absl::Status& readiness);
  ~Mesh();

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(peers_.size()); }
  bool InThisProcess(int rank) const { return peers_[rank].mailbox != nullptr; }

  // Thread-safe, and never blocks. A `droppable` parcel is not queued behind others.
  void Send(int to, const Parcel& parcel, bool droppable = false);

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

  absl::StatusOr<Card> Open(Fd& listener);
  absl::Status Dial(const std::vector<Card>& cards);
  absl::Status Answer(Fd listener, const std::string& token, Deadline deadline);
  void Attach(int rank, Connection connection);
  void Drain(int rank, bool process_ended, std::vector<Delivery>& deliveries);

  int rank_;
  std::string name_;
  std::mutex connections_mutex_;
  std::vector<Peer> peers_;
};

}  // namespace mori

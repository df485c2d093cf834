// Ordered messages from any rank of a group to all others, and word of when a rank leaves.
//
// A mesh is a Relay on channels of the process's ControlPlane, so it has no thread or descriptor of
// its own.
#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "mori/base/interrupt.h"
#include "mori/base/message_socket.h"
#include "mori/base/mutex.h"
#include "mori/bootstrap/bootstrap.h"
#include "mori/bootstrap/control_plane.h"
#include "mori/bootstrap/nodes.h"
#include "mori/bootstrap/overlay.h"
#include "mori/bootstrap/payload.h"
#include "mori/bootstrap/relay.h"

namespace mori {

// Where a rank says that it is.
struct RankLocation {
  std::string node_id;      // tells nodes of one machine apart
  std::string interfaces;   // like MORI_SOCKET_IFNAME
  std::string island = {};  // tells a node's GPUs apart if they cannot map each other
};

// Thread-safe. Sending never blocks.
class Mesh final : private ControlPlane::Client, private Relay::Channels {
 public:
  // Its methods run one at a time, mostly on the watcher, where they hold up all other groups.
  class Receiver {
   public:
    virtual ~Receiver() = default;
    virtual void Receive(Delivery delivery) = 0;
    // Called once in each ControlPlane::kTick.
    virtual void Tick() = 0;
  };

  // Collective. If any rank's `readiness` is an error, all ranks fail with it.
  static absl::StatusOr<std::unique_ptr<Mesh>> Connect(Bootstrap& bootstrap, absl::Duration timeout,
                                                       const absl::Status& readiness,
                                                       const RankLocation& location = {});
  ~Mesh() override { Detach(); }

  int rank() const { return rank_; }
  int size() const { return overlay_.size(); }
  const Overlay& overlay() const { return overlay_; }
  const Nodes& nodes() const { return overlay_.nodes(); }
  bool OnThisNode(int rank) const { return overlay_.ShareNode(rank, rank_); }
  // Whether `rank` is in this process and also on this node. A node id can put the threads of one
  // process on different nodes.
  bool InThisProcess(int rank) const {
    return overlay_.ShareProcess(rank, rank_) && OnThisNode(rank);
  }
  // The numeric host by which other nodes reach this one. Empty if there is only one node.
  const std::string& host() const { return host_; }
  // A secret that all ranks of this mesh have, and that mori has sent over no network.
  const std::string& secret() const { return secret_; }

  // Gives `receiver`, which may be null, what has come so far and all that follows. The earlier
  // receiver is no longer in use when this returns.
  void SetReceiver(Receiver* receiver);

  // See Relay.
  void Broadcast(const Payload& payload);
  void SendOnNode(int to, absl::string_view bytes);
  void Notify(absl::string_view bytes);
  void PassNoticesOn();
  void Alarm(absl::string_view bytes);

  // Waits until the receiver has been given what is in the sockets now.
  void CatchUp();

  // Tells the peers that this rank has closed. Nothing is sent or received afterwards.
  void Close();

 private:
  Mesh(int rank, Overlay overlay, std::string secret, std::shared_ptr<ControlPlane> plane);

  // Lets the peers open channels, and returns the address for those on other nodes.
  absl::StatusOr<std::string> Attach(bool one_machine, const std::string& interfaces,
                                     absl::Duration timeout);
  void Detach();
  absl::Status OpenChannels(Bootstrap& bootstrap, std::vector<ControlPlane::Place> places,
                            absl::Duration timeout);
  // Waits up to `time`, and returns whether the channels to all neighbours are open.
  absl::StatusOr<bool> AwaitChannels(absl::Duration time, bool last_chance);
  absl::Status Unreachable(int peer, const absl::Status& why) const;
  void Take(const ControlPlane::Event& event) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  void Serve(std::vector<ControlPlane::Event> events, bool tick) override;
  bool Send(int peer, const Payload& payload, bool droppable) override;
  void Open(int peer) override;

  const int rank_;
  const Overlay overlay_;
  const std::string secret_;
  std::string host_;

  Mutex mutex_;
  std::condition_variable changed_;
  std::shared_ptr<ControlPlane> plane_ ABSL_GUARDED_BY(mutex_);
  ControlPlane::Member* member_ ABSL_GUARDED_BY(mutex_) = nullptr;  // null unless it is attached
  std::vector<ControlPlane::Place> places_ ABSL_GUARDED_BY(mutex_);
  Relay relay_ ABSL_GUARDED_BY(mutex_);
  // The neighbours whose channels have not opened yet, each with why the last attempt failed.
  std::map<int, absl::Status> unopened_ ABSL_GUARDED_BY(mutex_);
  absl::Status set_up_error_ ABSL_GUARDED_BY(mutex_);

  Mutex receiver_mutex_;  // held while the receiver runs; taken before `mutex_`
  Receiver* receiver_ ABSL_GUARDED_BY(receiver_mutex_) = nullptr;
  std::vector<Delivery> held_ ABSL_GUARDED_BY(receiver_mutex_);  // while there is no receiver
};

}  // namespace mori

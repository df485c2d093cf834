// A process's one watcher thread and its control connections, which all of its groups share.
//
// A channel joins two ranks of one group, and delivers in order. All channels between two processes
// go over one connection: a Unix socket within a node, and TCP between nodes. Ranks in one process
// need none. A connection proves the secret of the group that needed it first, and lasts while it
// has a channel.
#pragma once

#include <condition_variable>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "mori/base/gate.h"
#include "mori/base/mutex.h"
#include "mori/bootstrap/payload.h"

namespace mori {

// Thread-safe. Only Get(), Remove(), CatchUp() and the destructor wait, and never for a peer's
// call.
class ControlPlane {
 public:
  static constexpr absl::Duration kTick = absl::Milliseconds(25);

  struct Event {
    // kClosed also tells that Open() has failed. kCannotAccept is about no one peer.
    enum class Kind : uint8_t { kOpened, kMessage, kClosed, kCannotAccept };

    Kind kind;
    int peer;
    Payload payload = {};
    absl::Status why = {};
  };

  // One rank of one group.
  class Client {
   public:
    virtual ~Client() = default;
    // Called on the watcher when there are events, and with `tick` once in each kTick. All groups
    // wait meanwhile.
    virtual void Serve(std::vector<Event> events, bool tick) = 0;
  };
  struct Member;

  // Where a rank's control plane listens.
  struct Place {
    std::string id;
    std::string address;  // empty for its Unix socket
  };

  // The process's control plane, which ends with its last owner.
  static absl::StatusOr<std::shared_ptr<ControlPlane>> Get();
  // Whether this thread is a watcher.
  static bool OnWatcher();
  ~ControlPlane();

  const std::string& id() const { return id_; }
  // Makes sure that it listens on the numeric `host`, and returns the address.
  absl::StatusOr<std::string> ListenOn(const std::string& host);

  // Adds `rank` of the group that has `secret`. The other ranks can then open channels to it.
  absl::StatusOr<Member*> Add(Client& client, const std::string& secret, int rank, int size,
                              absl::Duration timeout);
  // Begins the ticks. Until a group's set-up is over, an idle watcher has no reason to wake.
  void StartTicking();
  // Closes the member's channels, after what it has sent. Its client is not called again.
  void Remove(Member& member);

  void Open(Member& member, int peer, const Place& place);
  // Does nothing unless the channel is open. Returns false, and sends nothing, if a `droppable`
  // payload would have to queue behind many others.
  bool Send(Member& member, int peer, const Payload& payload, bool droppable);

  // Waits until the clients have been served what is in the sockets now.
  void CatchUp();

 private:
  struct Connection;
  struct Listener {
    Gate gate;
    std::string address;          // empty for the Unix socket
    bool waits_for_tick = false;  // after it could not accept; watcher only
  };
  enum class Frame : uint8_t { kOpen, kAccept, kData, kClose };

  ControlPlane();

  absl::Status Start();
  void AddListener(const std::string& host, Fd socket, std::string address)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Wake() const;

  void Watch();
  void WaitAndRead(Deadline tick);
  void Admit(Listener& listener);
  void ServeClients(bool tick);

  void Post(Member& member, Event event) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Write(Connection& connection, Frame frame, int64_t channel, const Payload& payload = {})
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OpenLocked(Member& member, int peer, const Place& place)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<Connection*> Dial(const Member& member, const Place& place)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Bind(Member& member, int peer, Connection& connection, int64_t channel)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Unbind(Member& member, int peer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Request(Connection& connection, int64_t channel) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Read(Connection& connection) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Take(Connection& connection, Message message) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Answer(Connection& connection, int64_t channel, absl::string_view request)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Break(Connection& connection, const absl::Status& why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::string id_;
  Fd wake_fd_;
  std::thread watcher_;

  Mutex mutex_;
  std::condition_variable changed_;
  bool ticking_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  // By host, which is empty for the Unix socket. Only the watcher uses their gates.
  std::map<std::string, Listener> listeners_ ABSL_GUARDED_BY(mutex_);
  // Only the watcher removes a connection.
  std::list<Connection> connections_ ABSL_GUARDED_BY(mutex_);
  // By their group's tag and their rank.
  std::map<std::pair<std::string, int>, std::unique_ptr<Member>> members_ ABSL_GUARDED_BY(mutex_);
  std::list<Member*> ready_ ABSL_GUARDED_BY(mutex_);  // the members that are to be served
  Member* serving_ ABSL_GUARDED_BY(mutex_) = nullptr;
  int64_t passes_ ABSL_GUARDED_BY(mutex_) = 0;  // the watcher's, over the sockets and the clients
};

}  // namespace mori

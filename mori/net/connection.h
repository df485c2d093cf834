// One ordering domain to one peer, in both directions: this side's ops go to the peer's regions,
// and the peer's ops are carried out on this side's.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "mori/net/loop.h"
#include "mori/net/tcp/socket.h"

namespace mori::net {

// The receives that a client has posted for the peer's kSend ops.
class Receives {
 public:
  virtual ~Receives() = default;

  // Where the next message goes, which has `bytes`. Nothing if no receive is posted yet, which
  // holds up all that the peer sends. It is asked for each piece, and once more before Complete().
  virtual std::optional<Place> Match(int64_t bytes) = 0;
  // The message is in its place.
  virtual void Complete(int64_t bytes) = 0;
};

// Which of a peer's ops wait until its earlier gets have been read, and are refused once any of its
// ops has been. Only a connection whose ops all go one way can have more than kNone, since two
// sides that waited so could wait for each other. With NICs, kAll is kSignals.
enum class Strictness : uint8_t { kNone, kSignals, kAll };

struct ConnectionOptions {
  const RegionTable* regions = nullptr;  // what the peer can reach; it must outlive the connection
  Receives* receives = nullptr;
  Strictness strictness = Strictness::kNone;  // the same on both sides
  std::string peer_name = "a peer";           // for the log

  // With NICs, puts, gets and stores go over rails, and the socket carries atomics, the rails' own
  // messages, and whatever the NICs cannot. Both sides must have NICs of one transport, or none.
  Nics nics = {};
  Device* gpu = nullptr;  // whose nearest NICs short ops take, until an op names other memory
  RdmaSettings rdma = {};
  RailOptions rail = {};
  // If set, ops wait while no rail is up and do not take the socket, and after this long the
  // connection fails.
  std::optional<absl::Duration> patience_for_rails = {};
};

struct Traffic {
  int64_t bytes = 0;      // what this side's ops put on the wire or ask for, with their frames
  int64_t nic_bytes = 0;  // the payload that NICs have moved from memory to memory
  int64_t full_sends = 0;
  int64_t replays = 0;  // ops that were sent again after their rail had failed
};

// A connection has no thread or lock: its owner is a task of `loop`, and passes Watch() and
// Progress() on. Once it is destroyed it touches no memory, and nothing of the peer's lands.
class Connection {
 public:
  static std::unique_ptr<Connection> Create(Loop& loop, const ConnectionOptions& options);
  virtual ~Connection() = default;

  // Gives the connection its socket, whose ends have proved who they are. Ops can be posted before.
  virtual void Start(std::unique_ptr<Socket> socket) = 0;

  // Queues an op, which has at least one byte and at most kMaxOpBytes, unless it is a kQuiet, a
  // kFlush or an empty kSend. It always takes the op, but callers should hold back while full().
  virtual void Post(const Op& op) = 0;
  bool full() const { return full_; }
  // Ops count from 1. All up to completed() are complete, or have been refused.
  uint64_t posted() const { return posted_; }
  uint64_t completed() const { return completed_; }
  // The refusals since the last call. A kGet's or a kFetch's is here once that op is complete, and
  // any other's once a later kQuiet is.
  std::vector<Refusal> TakeRefusals() { return std::exchange(refusals_, {}); }
  bool has_refusals() const { return !refusals_.empty(); }

  // Sends what it can of what is queued.
  virtual void Push(int64_t slice) = 0;
  // Whether something is queued that needs Progress() to go.
  virtual bool has_unsent() const = 0;
  virtual void Watch(Poller& poller) = 0;
  // Pushes and receives. After an error, completed() is final and the connection must be destroyed.
  // An error of kUnavailable says that the peer has gone or cannot be reached.
  virtual absl::StatusOr<Pace> Progress(int64_t slice) = 0;

  // Takes back the local memory of the ops with `tag`: their puts still go, from a copy, and what
  // their gets bring is dropped. Ops that a NIC has cannot be called back, which Uses() tells. This
  // can wait for a GPU.
  virtual void Release(uint64_t tag) = 0;
  virtual bool Uses(uint64_t /*tag*/) const { return false; }

  // Whether Release(), Withdraw() and the destructor would find the GPUs that they wait for at
  // work. If not, a long kernel may hold those up, and a later turn should ask again.
  virtual bool CanLetGo() = 0;

  // Gives the peer's NICs their keys to a region of the table now, and not when they first ask.
  virtual void Offer(Region& /*region*/) {}
  // For a region that has left the table, or is this side's only: does Release() for its ops, and
  // ends the peer's access. Until Uses() is false, at the latest after a NIC's retries, NICs may
  // reach the region. Region::LeaveNics() ends that at once, but can cost a rail a new start.
  virtual void Withdraw(const Region& region) = 0;
  virtual bool Uses(const Region& /*region*/) const { return false; }

  // Whether ops can go the best way yet. With NICs it tries to bring a rail up, and gives the
  // reason once none has come up.
  virtual absl::StatusOr<bool> Ready() { return true; }
  // Why ops on `remote` would take the socket now, as far as is known. It is
  // kUnimplemented without NICs, and kUnavailable while no rail is up.
  virtual absl::Status CheckOneSided(RemoteAddress /*remote*/) {
    return absl::UnimplementedError("the connection has no NIC");
  }

  const Traffic& traffic() const { return traffic_; }

 protected:
  bool full_ = false;
  uint64_t posted_ = 0;
  uint64_t completed_ = 0;
  std::vector<Refusal> refusals_;
  Traffic traffic_;
};

}  // namespace mori::net

// Connects a runtime to another when either first needs that. A connection then serves all
// communicators that have both, and lasts until one of the two runtimes ends.
#pragma once

#include <array>
#include <atomic>
#include <list>
#include <map>
#include <set>

#include "mori/base/address.h"
#include "mori/base/gate.h"
#include "mori/net/connection.h"

namespace mori::proxy {

// What a runtime tells the ranks of a communicator about itself. It has no secret.
struct RuntimeAddress {
  std::string id;
  Address listener;
  Transport transport = Transport::kTcp;  // of its NICs, if it has any
};

struct SharedConnection;

// Another runtime, or this one.
struct RemoteRuntime {
  RuntimeAddress address;
  std::string name;  // for the log
  std::array<std::weak_ptr<SharedConnection>, kMaxConnections> connections = {};
  std::atomic<int> unbroken = 0;  // how many connections it has, with those being made
};

struct SharedConnection {
  struct Dial {
    MessageSocket socket;
    Proof proof;
    uint32_t by;
    bool has_proved = false;
  };

  uint64_t completed() const { return connection ? connection->completed() : finally_completed; }

  std::shared_ptr<RemoteRuntime> peer;
  int index = 0;
  std::unique_ptr<net::Connection> connection;  // null once it has broken
  bool has_socket = false;
  absl::Status problem = {};  // why it has broken
  uint64_t finally_completed = 0;

  std::optional<Dial> dial = {};
  Deadline next_dial{absl::ZeroDuration()};
  std::set<uint32_t> refused = {};  // the keys of the communicators whose secrets the peer lacks
};

// It belongs to its loop. The caller proves the secret of a communicator that has both runtimes,
// and names itself. If both call at once, the one with the lower id refuses the other's call.
class ConnectionManager {
 public:
  using Wrap = std::function<std::unique_ptr<net::Socket>(Fd)>;

  // `options` are those of a connection to a runtime with the same transport.
  ConnectionManager(net::Loop& loop, RuntimeAddress own, Gate gate, net::ConnectionOptions options,
                    Wrap wrap);

  // Only runtimes that are known can call, which they are while the result is kept.
  std::shared_ptr<RemoteRuntime> Know(const RuntimeAddress& address, const std::string& name);
  // The connection takes ops at once, and has its socket after a Dial() by either side.
  std::shared_ptr<SharedConnection> ConnectionTo(const std::shared_ptr<RemoteRuntime>& peer,
                                                 int index);
  // For a user of a connection without a socket, in every turn. `by` is its communicator's key
  // here.
  void Dial(SharedConnection& shared, uint32_t by, absl::FunctionRef<Credential()> credential);
  static void Break(SharedConnection& shared, const absl::Status& problem);

  // Those that have not broken before the last Progress().
  const std::vector<std::shared_ptr<SharedConnection>>& connections() const { return connections_; }
  // An error while the process has no descriptor left for a connection.
  const absl::Status& shortage() const { return shortage_; }

  void Watch(net::Poller& poller);
  net::Pace Progress();

 private:
  std::shared_ptr<SharedConnection> NewConnection(const std::shared_ptr<RemoteRuntime>& peer,
                                                  int index);
  void Start(SharedConnection& shared, MessageSocket socket);
  bool IsShortage(const absl::Status& status);
  absl::Status AdvanceDial(SharedConnection& shared);
  // Returns whether the caller is dealt with.
  bool Answer(MessageSocket& caller);

  net::Loop& loop_;
  const RuntimeAddress own_;
  Gate gate_;
  const net::ConnectionOptions options_;
  const Wrap wrap_;
  std::map<std::string, std::weak_ptr<RemoteRuntime>> known_;  // by id
  std::vector<std::shared_ptr<SharedConnection>> connections_;
  std::list<MessageSocket> callers_;  // that have proved a secret, and not yet named themselves
  bool has_news_ = false;
  std::vector<pollfd> entries_;

  std::vector<Fd> spares_;  // closed to make room for connections
  absl::Status shortage_;
  Deadline shortage_ends_{absl::ZeroDuration()};
};

}  // namespace mori::proxy

// Moves the requests of all of a port's rails, for any number of loops.
//
// Endpoints are few, so all active ends post to one, the *initiator*. libfabric cannot cancel a put
// or a get. To take back memory from a peer that does not answer, the engine lets the other rails'
// requests finish, closes the initiator, and opens another. Peers never address the initiator.
#pragma once

#include <atomic>
#include <map>
#include <optional>

#include "mori/base/fd.h"
#include "mori/base/mutex.h"
#include "mori/net/fabric/aliases.h"

namespace mori::net::fabric {

struct Request {
  fi_context2 context;  // the provider's; a completion gives its address
  const Pinned* local;
  iovec bytes;
  uint64_t remote_address;
  uint64_t remote_key;
  bool reads;
  bool is_in_flight;
  bool is_done;
};

// The requests of one active end. The engine's lock guards it, but only the calls of the flow's own
// rail change `posted` and `completed`.
struct Flow {
  explicit Flow(int depth) : ring(depth) {}
  Request& At(uint64_t number) { return ring[number % ring.size()]; }

  std::vector<Request> ring;
  uint64_t posted = 0;
  uint64_t issued = 0;  // the provider has taken these
  uint64_t completed = 0;
  int in_flight = 0;
  std::string peer;  // empty unless the initiator has met it
  fi_addr_t address = FI_ADDR_NOTAVAIL;
  uint64_t salt = 0;
  bool shares_peer = false;  // Handle::is_shared
  absl::Status status;
  uint64_t reads_seen = 0;
  std::optional<Deadline> patience;  // set while none of its requests gets on
  int refusals = 0;                  // in a row, with nothing in flight
  Deadline next_try{absl::ZeroDuration()};
};

// Thread-safe. A forked child can only remove, release and leave, which then do nothing.
class Engine {
 public:
  // A rail fails when none of its requests has completed for `patience`.
  static absl::StatusOr<std::shared_ptr<Engine>> Open(Port port, absl::Duration patience);

  const SharedDomain& domain() const { return *domain_; }
  Aliases& aliases() { return aliases_; }

  // For active ends. Add() gives the initiator's handle. After Remove(), the provider has let go of
  // the flow's memory.
  absl::StatusOr<Handle> Add(Flow& flow);
  absl::Status Connect(Flow& flow, const Handle& peer);
  void Post(Flow& flow, std::span<const RailRequest> requests);
  absl::Status Poll(Flow& flow, uint64_t& completed);
  void Remove(Flow& flow);
  // Fails the flows that still use `memory`, and has the provider let go of it.
  void Release(const Pinned& memory);

  // For passive ends, which use an endpoint only through these.
  absl::StatusOr<std::unique_ptr<Endpoint>> NewEndpoint();
  absl::Status Meet(Endpoint& endpoint, const std::string& peer);
  void Leave(Endpoint& endpoint, const std::string& peer, std::unique_ptr<Endpoint> own);
  // Reads the queue, unless another rail has since the caller's last call. So a turn of a loop
  // reads it once, however many rails it has.
  void Progress(uint64_t& reads_seen);
  void Watch(Poller& poller);

 private:
  Engine(std::unique_ptr<SharedDomain> domain, absl::Duration patience)
      : domain_(std::move(domain)), patience_(patience) {}

  void Issue(Flow& flow) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns whether any request has ended.
  bool Read() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void End(void* context, absl::Status status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Abandon(Flow& flow, absl::string_view why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Restart() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Address(Flow& flow, const std::string& peer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::unique_ptr<SharedDomain> domain_;
  Aliases aliases_{*domain_};
  const absl::Duration patience_;
  const Origin origin_;
  Fd timer_;  // for a domain without a descriptor
  std::atomic<uint64_t> reads_ = 0;

  Mutex mutex_;
  std::unique_ptr<Endpoint> initiator_ ABSL_GUARDED_BY(mutex_);
  std::map<const void*, Flow*> flows_ ABSL_GUARDED_BY(mutex_);  // by where their rings start
  int in_flight_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace mori::net::fabric

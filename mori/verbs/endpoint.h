// One end of a reliable connection.
#pragma once

#include <optional>
#include <span>

#include "mori/verbs/completion_queue.h"
#include "mori/verbs/handle.h"
#include "mori/verbs/shared_receive_queue.h"

namespace mori {

namespace verbs {
struct EndpointState;
}

// Sizes are lowered to what the device has.
struct RdmaEndpointOptions {
  int port = 0;  // zero is the first active port
  int send_depth = 256;
  int receive_depth = 256;
  int pieces = 16;  // the most pieces in one scatter list
  int inline_bytes = 64;
  std::optional<RdmaCompletionQueue> completion_queue;         // if unset, one of its own
  std::optional<RdmaSharedReceiveQueue> shared_receive_queue;  // if set, Post() takes no receive
  // The limit on a wait for the peer. The default is MORI_TIMEOUT.
  std::optional<absl::Duration> timeout;
  // The defaults of the rest are the site's, from the variables of docs/settings.md. Without those,
  // they are the best GID that the peer can reach, and zeros.
  std::optional<int> gid_index;
  std::optional<int> traffic_class;  // for RoCE, four times the DSCP
  std::optional<int> service_level;
  std::optional<int> partition_index;  // an index into an InfiniBand port's table of P_Keys
};

enum class RdmaMigrationState : uint8_t { kMigrated = 1, kRearming = 2, kArmed = 3 };

// Thread-safe. Copies share one endpoint. When the last copy is destroyed, the NIC lets go of all
// its requests' memory, and requests that have not completed never do.
class RdmaEndpoint {
 public:
  explicit RdmaEndpoint(std::shared_ptr<verbs::EndpointState> state) : state_(std::move(state)) {}

  const RdmaEndpointHandle& handle() const;
  RdmaCompletionQueue completion_queue() const;
  int inline_bytes() const;

  // Starts the requests in order, with one doorbell for every 32. An error means that none has
  // started. Otherwise each completes or fails as its RdmaRequest says.
  //
  // While the send queue is full, it waits. If the peer takes nothing for the timeout, that fails
  // the endpoint. Receives never wait, and can be posted before connecting.
  absl::Status Post(std::span<const RdmaRequest> requests) const;
  absl::Status Post(const RdmaRequest& request) const { return Post({&request, 1}); }

  // Posts any request but a receive and waits for it. The completion queue gets nothing for it.
  absl::Status Execute(const RdmaRequest& request) const;

  // How many requests Post() takes now without waiting, if none has to be split. Unsignaled ones
  // can keep up to half of the depth until a later request completes.
  int room() const;

  // The endpoint's first failure. It stays, and every request that was under way fails too.
  absl::Status status() const;
  // Fails the endpoint, so that its requests complete without waiting for the peer.
  void Abort() const;

  // Path migration, which only InfiniBand has. Each side gives the other HandleOnPort(), loads the
  // other's, and arms. The NIC then moves to that path when the first fails, or when asked. A
  // device that cannot do a step gives kUnimplemented, and the connection goes on.
  absl::StatusOr<RdmaEndpointHandle> HandleOnPort(int port) const;
  absl::Status LoadAlternatePath(int port, const RdmaEndpointHandle& peer) const;
  absl::Status ArmAlternatePath() const;
  absl::Status MigrateToAlternatePath() const;
  absl::StatusOr<RdmaMigrationState> migration_state() const;

 private:
  friend class RdmaDeviceContext;

  std::shared_ptr<verbs::EndpointState> state_;
};

}  // namespace mori

// What copies of an RdmaEndpoint share.
#pragma once

#include "mori/verbs/extras/receive_pool.h"
#include "mori/verbs/internal/receive_queue.h"
#include "mori/verbs/internal/send_queue.h"

namespace mori::verbs {

struct EndpointState {
  // `pool` may be null.
  static absl::StatusOr<std::shared_ptr<EndpointState>> Create(std::shared_ptr<Poller> poller,
                                                               std::shared_ptr<ReceivePool> pool,
                                                               const RdmaEndpointOptions& options);

  EndpointState(std::shared_ptr<Poller> own_poller, std::shared_ptr<ReceivePool> own_pool,
                QueuePair own_pair, absl::Duration timeout);
  ~EndpointState();

  absl::Status Connect(const RdmaEndpointHandle& peer);
  // Checks that the endpoint can start `requests`, and that each is valid.
  absl::Status Admit(std::span<const RdmaRequest> requests) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(poller->mutex());

  const std::shared_ptr<Poller> poller;
  const std::shared_ptr<ReceivePool> pool;
  QueuePair pair;
  SendQueue sends;
  ReceiveQueue receives;
};

// Holds the mutex of an endpoint's poller. It tells clang that the two queues have the same mutex.
class ABSL_SCOPED_LOCKABLE EndpointLock : public LightLock {
 public:
  explicit EndpointLock(const EndpointState& state)
      ABSL_EXCLUSIVE_LOCK_FUNCTION(state.poller->mutex(), state.sends.mutex(),
                                   state.receives.mutex())
      : LightLock(state.poller->mutex()) {}
  ~EndpointLock() ABSL_UNLOCK_FUNCTION() {}
};

}  // namespace mori::verbs

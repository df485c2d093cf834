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
  // Whether requests may start. It needs the poller's mutex held.
  absl::Status Admit(std::span<const RdmaRequest> requests) const;

  const std::shared_ptr<Poller> poller;
  const std::shared_ptr<ReceivePool> pool;
  QueuePair pair;
  SendQueue sends;
  ReceiveQueue receives;
};

}  // namespace mori::verbs

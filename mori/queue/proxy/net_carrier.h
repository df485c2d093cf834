// Carries a proxy's requests over mori/net, to another endpoint that does the same.
#pragma once

#include <memory>

#include "mori/queue/context.h"
#include "mori/queue/proxy/carrier.h"
#include "mori/queue/proxy/network.h"

namespace mori::queue {

// The carrier is for the loop of `network`, and listens until its peer has connected. `options` has
// a device and a timeout.
absl::StatusOr<std::unique_ptr<Carrier>> NewNetCarrier(std::shared_ptr<Network> network,
                                                       const QueueEndpointOptions& options);

}  // namespace mori::queue

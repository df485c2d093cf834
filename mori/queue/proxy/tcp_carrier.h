// Carries a proxy's requests over TCP, to another endpoint that has no NIC.
#pragma once

#include <memory>
#include <string>

#include "absl/time/time.h"
#include "mori/queue/proxy/carrier.h"
#include "mori/queue/proxy/regions.h"

namespace mori::queue {

// It listens on `address` until its peer has connected. Its handle has the token for that.
absl::StatusOr<std::unique_ptr<Carrier>> NewTcpCarrier(std::shared_ptr<Regions> regions,
                                                       const std::string& address,
                                                       absl::Duration timeout);

}  // namespace mori::queue

// A loop's task that stands in for a NIC: it takes an endpoint's requests from rings in host
// memory, hands them to a carrier, and writes their completions.
#pragma once

#include <memory>

#include "absl/time/time.h"
#include "mori/device/device.h"
#include "mori/net/loop.h"
#include "mori/queue/proxy/carrier.h"

namespace mori::queue {

struct ProxyOptions {
  int send_depth;
  int receive_depth;
  absl::Duration timeout;
  // No task of this loop may call a GPU's driver. Null gives the proxy a loop of its own, which a
  // carrier needs that waits, or that calls the driver.
  std::shared_ptr<net::Loop> loop = nullptr;
};

absl::StatusOr<std::unique_ptr<Backend>> StartProxy(Device& device,
                                                    std::unique_ptr<Carrier> carrier,
                                                    const ProxyOptions& options);

}  // namespace mori::queue

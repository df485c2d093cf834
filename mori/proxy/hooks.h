// What stands in for a rank's network, in benchmarks and tests.
#pragma once

#include <functional>
#include <memory>

#include "mori/net/nic.h"
#include "mori/net/tcp/socket.h"
#include "mori/queue/context.h"

namespace mori::proxy {

// What direct queues need of a NIC: to register memory, and to open endpoints.
struct DirectNic {
  std::function<absl::StatusOr<QueueRegion>(const void*, int64_t, const RdmaRegionOptions&)> add;
  std::function<absl::StatusOr<QueueEndpoint>(const QueueEndpointOptions&)> open;
};

// Only communicators with the same Hooks share a runtime.
struct Hooks {
  std::function<net::Nics()> open_nics = {};
  std::function<std::unique_ptr<net::Socket>(Fd)> wrap_socket = {};
  // Gives the rank direct queues on this NIC, in place of the one nearest to its device.
  DirectNic (*open_direct_nic)() = nullptr;
};

}  // namespace mori::proxy

// Where the queues' suite gets its endpoints: two sides, numbered 0 and 1, that can reach each
// other.
#pragma once

#include <memory>

#include "mori/queue/context.h"
#include "mori/queue/proxy/network.h"

namespace mori::testing {

class EndpointFactory {
 public:
  virtual ~EndpointFactory() = default;

  virtual absl::StatusOr<QueueRegion> Register(int side, const void* data, int64_t bytes,
                                               const RdmaRegionOptions& options) = 0;
  // `options` has a device and a timeout.
  virtual absl::StatusOr<QueueEndpoint> CreateEndpoint(int side,
                                                       const QueueEndpointOptions& options) = 0;
};

std::unique_ptr<EndpointFactory> NewFactoryOf(QueueContext one, QueueContext other);
// Proxies on networks that no context would make.
std::unique_ptr<EndpointFactory> NewProxyFactory(queue::NetworkOptions one,
                                                 queue::NetworkOptions other);
// Kernels drive software NICs of that format.
std::unique_ptr<EndpointFactory> NewSoftFactory(ProviderType provider);

}  // namespace mori::testing

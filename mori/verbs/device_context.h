// An opened RDMA device. A region works with the endpoints of the context that registered it.
#pragma once

#include <optional>

#include "mori/verbs/endpoint.h"

namespace mori {

// Thread-safe. Copies share it, and what it makes keeps it alive, so any order of destruction
// works.
class RdmaDeviceContext {
 public:
  explicit RdmaDeviceContext(std::shared_ptr<const verbs::Domain> domain)
      : domain_(std::move(domain)) {}

  const RdmaDeviceInfo& info() const;

  absl::StatusOr<RdmaEndpoint> CreateRdmaEndpoint(const RdmaEndpointOptions& options = {}) const;

  // Both sides call ConnectEndpoint(), each with the other's handle. A request that reaches a peer
  // that has not connected yet is repeated for about 2 s.
  absl::Status ConnectEndpoint(const RdmaEndpoint& endpoint, const RdmaEndpointHandle& peer) const;

  // Fails with kUnimplemented if the NIC cannot reach a GPU's memory: then stage it through the
  // host's.
  absl::StatusOr<RdmaMemoryRegion> RegisterRdmaMemoryRegion(
      const void* data, int64_t bytes, const RdmaRegionOptions& options = {}) const;

  // Once it has succeeded, no request of either side reaches the memory.
  absl::Status DeregisterRdmaMemoryRegion(RdmaMemoryRegion& region) const;

  // Makes a completion queue for endpoints to share. Where the device can, the queue grows beyond
  // `entries` to hold their depths.
  absl::StatusOr<RdmaCompletionQueue> CreateCompletionQueue(int entries = 4096) const;

  absl::StatusOr<RdmaSharedReceiveQueue> CreateSharedReceiveQueue(
      const RdmaSharedReceiveOptions& options = {}) const;

  // Takes the device's oldest event, or returns none if none comes within `timeout`.
  absl::StatusOr<std::optional<RdmaEvent>> NextEvent(absl::Duration timeout) const;

  // For mori's own layers.
  const std::shared_ptr<const verbs::Domain>& domain() const { return domain_; }

 private:
  friend class RdmaMulticastGroup;

  std::shared_ptr<const verbs::Domain> domain_;
};

}  // namespace mori

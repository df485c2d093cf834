// A rank's NIC, and the allocations that it reads and writes without the proxy's help.
#pragma once

#include <map>
#include <memory>
#include <span>

#include "mori/device/device.h"
#include "mori/verbs/device_context.h"

namespace mori::proxy {

inline bool Fits(uint64_t offset, uint64_t bytes, uint64_t size) {
  return bytes <= size && offset <= size - bytes;
}

class Fabric {
 public:
  // A NIC keeps the pages of what it has registered, so an area can outlive its allocation.
  struct Area {
    std::span<char> memory;
    RdmaMemoryRegion region;
  };
  using Pin = std::shared_ptr<const Area>;

  // On the port that is best for `device`.
  static absl::StatusOr<Fabric> Open(Device& device, absl::Duration timeout);

  // These are thread-safe. Register() gives null if the NIC cannot reach the memory.
  const RdmaDeviceContext& nic() const { return nic_; }
  const RdmaEndpointOptions& endpoint_options() const { return endpoint_options_; }
  Pin Register(std::span<char> memory) const;

  void Add(uint64_t key, const Pin& area);
  void Remove(uint64_t key);
  const std::map<uint64_t, Pin>& areas() const { return by_key_; }
  uint64_t changes() const { return changes_; }
  // Null unless an area has all of `memory`.
  const Pin* Holding(std::span<const char> memory) const;

 private:
  Fabric(Device& device, RdmaDeviceContext nic, RdmaEndpointOptions options)
      : device_(&device), nic_(std::move(nic)), endpoint_options_(std::move(options)) {}

  Device* device_;
  RdmaDeviceContext nic_;
  RdmaEndpointOptions endpoint_options_;
  std::map<uint64_t, Pin> by_key_;
  std::map<const char*, Pin> by_start_;
  uint64_t changes_ = 0;
};

}  // namespace mori::proxy

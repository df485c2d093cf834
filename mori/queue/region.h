// Memory that the requests of kernels can name.
#pragma once

#include <memory>

#include "mori/queue/request.h"

namespace mori {

class RdmaMemoryRegion;

// Registered memory, which must outlive the region. Copies share one registration, and the last
// copy deregisters it.
struct QueueRegion {
  QueueAddress local;  // the first byte, for this side's requests
  // The first byte, for a peer's requests. It lets any connected peer in, so treat it as a secret.
  QueueAddress remote;
  std::shared_ptr<const void> registration;
  RdmaMemoryRegion* on_nic = nullptr;  // owned by `registration`; null without a NIC
};

}  // namespace mori

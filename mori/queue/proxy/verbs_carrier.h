// Carries a proxy's requests over an ordinary RdmaEndpoint.
#pragma once

#include <memory>

#include "mori/queue/proxy/carrier.h"
#include "mori/verbs/device_context.h"

namespace mori::queue {

// `endpoint` is of `nic`, and has a completion queue of its own.
std::unique_ptr<Carrier> NewVerbsCarrier(RdmaDeviceContext nic, RdmaEndpoint endpoint);

}  // namespace mori::queue

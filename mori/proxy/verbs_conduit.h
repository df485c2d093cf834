// A conduit over an RDMA connection. Its stream goes in messages through registered buffers, and
// the NIC writes long puts in place. Nothing is sent again after a failure.
#pragma once

#include "mori/proxy/conduit.h"
#include "mori/proxy/fabric.h"

namespace mori::proxy {

// The two ends meet on `connection`, and keep it to hear when the other has gone. `fabric` must
// outlive the result.
absl::StatusOr<std::unique_ptr<Conduit>> VerbsConduit(const Fabric& fabric,
                                                      MessageSocket connection);

}  // namespace mori::proxy

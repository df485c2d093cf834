// NICs that libfabric drives, such as EFA and Slingshot.
#pragma once

#include "mori/net/nic.h"

namespace mori::net {

// OpenNics(), for libfabric. With MORI_TRANSPORT=auto, it takes only providers that drive a NIC.
absl::StatusOr<Nics> OpenFabricNics(const Settings& settings, const Nics& known);

}  // namespace mori::net

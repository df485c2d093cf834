// NICs that libfabric drives, such as EFA and Slingshot.
#pragma once

#include "mori/net/nic.h"

namespace mori::net {
namespace fabric {

struct Library;

struct Surroundings {
  const Library* library = nullptr;  // the system's, if null
  std::string sysfs = "/sys";
  // How long a rail waits for a completion. A provider may wait for ever for a peer that has gone.
  absl::Duration patience = absl::Seconds(20);
};

}  // namespace fabric

// OpenNics(), for libfabric. With MORI_TRANSPORT=auto, it takes only providers that drive a NIC.
absl::StatusOr<Nics> OpenFabricNics(const Settings& settings, const Nics& known,
                                    const fabric::Surroundings& surroundings = {});

}  // namespace mori::net

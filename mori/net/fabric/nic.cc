#include "mori/net/fabric/nic.h"

namespace mori::net {

absl::StatusOr<Nics> OpenFabricNics(const Settings& /*settings*/, const Nics& /*known*/) {
  return absl::FailedPreconditionError("this build has no libfabric");
}

}  // namespace mori::net

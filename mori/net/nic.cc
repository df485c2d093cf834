#include "mori/net/nic.h"

#include <algorithm>
#include <climits>

#include "mori/net/fabric/nic.h"
#include "mori/net/verbs/nic.h"

namespace mori::net {

NicSet Nearest(const Nics& nics, Device* gpu) {
  NicSet nearest;
  int least = INT_MAX;
  for (size_t i = 0; i < nics.size(); ++i) {
    const int distance = nics[i]->DistanceFrom(gpu);
    if (distance < least) nearest.reset();
    least = std::min(least, distance);
    nearest[i] = distance == least;
  }
  return nearest;
}

absl::StatusOr<Nics> OpenNics(const Settings& settings, const Nics& known) {
  const Transport transport = known.empty() ? settings.transport : known[0]->info().transport;
  if (transport == Transport::kTcp) return absl::FailedPreconditionError("TCP was asked for");
  if (transport == Transport::kVerbs) return OpenVerbsNics(settings, known);
  // Beside EFA, a machine can have active InfiniBand ports that only manage its NVLink switches.
  absl::StatusOr<Nics> fabric = OpenFabricNics(settings, known);
  if (fabric.ok() || transport == Transport::kLibfabric) return fabric;
  absl::StatusOr<Nics> verbs = settings.rdma.avoid_verbs
                                   ? absl::FailedPreconditionError("NCCL_IB_DISABLE is 1")
                                   : OpenVerbsNics(settings, known);
  if (verbs.ok()) return verbs;
  return absl::Status(verbs.status().code(),
                      absl::StrCat(verbs.status().message(), "; ", fabric.status().message()));
}

absl::string_view TransportName(Transport transport) {
  constexpr absl::string_view kNames[] = {"auto", "tcp", "verbs", "libfabric"};
  return kNames[static_cast<int>(transport)];
}

}  // namespace mori::net

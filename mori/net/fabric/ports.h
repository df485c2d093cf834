// Chooses one of libfabric's providers, and lists its ports.
#pragma once

#include <vector>

#include "mori/base/settings.h"
#include "mori/net/fabric/library.h"
#include "mori/verbs/internal/topology.h"

namespace mori::net::fabric {

// Those that drive a NIC which verbs cannot, and all the rest.
enum class Provider : uint8_t { kEfa, kCxi, kOther };

struct Port {
  const Library* library = nullptr;
  std::shared_ptr<fi_info> info;
  Provider provider{};
  std::string network;  // the same for ports that speak one protocol
  verbs::NicPort place;
};

// The providers to try, best first. With Transport::kAuto those are the ones whose devices `sysfs`
// has, so libfabric need not be loaded to find that there is none.
std::vector<Provider> ProvidersToTry(Transport transport, const std::string& sysfs);

// The allowed ports of the first of `providers` that has any. If none has, the error says why.
absl::StatusOr<std::vector<Port>> FindPorts(const Library& library,
                                            std::span<const Provider> providers,
                                            const Settings& settings);

}  // namespace mori::net::fabric

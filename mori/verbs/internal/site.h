// Applies a site's RDMA settings to a port. What a program has chosen comes first.
#pragma once

#include <optional>

#include "mori/base/settings.h"
#include "mori/verbs/internal/domain.h"

namespace mori::verbs {

// Leaves `port` with only the GID that `chosen` or else the settings name, if they name one.
absl::Status NarrowGids(const Domain& domain, std::optional<int> chosen,
                        const RdmaSettings& settings, RdmaPortInfo& port);

// The index into the port's table of P_Keys that `chosen` or else the settings name.
absl::StatusOr<uint16_t> PartitionIndex(const Domain& domain, std::optional<int> chosen,
                                        const RdmaSettings& settings, int port);

uint8_t AckTimeout(const RdmaSettings& settings);
uint8_t Retries(const Domain& domain, const RdmaSettings& settings);

}  // namespace mori::verbs

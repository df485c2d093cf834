// An opened device with a protection domain. Everything that is made on it keeps it alive.
#pragma once

#include <optional>

#include "mori/base/wait_limit.h"
#include "mori/verbs/internal/library.h"
#include "mori/verbs/port.h"

namespace mori::verbs {

struct Domain {
  static absl::StatusOr<std::shared_ptr<const Domain>> Open(const Library& library,
                                                            ibv_device* device,
                                                            std::vector<int> near_cores);

  absl::StatusOr<RdmaPortInfo> QueryPort(int number) const;
  // Like QueryPort(), but fails if the port is down. Port zero is the first that is active.
  absl::StatusOr<RdmaPortInfo> ActivePort(int number) const;
  absl::StatusOr<std::optional<RdmaEvent>> NextEvent(absl::Duration timeout) const;
  absl::Status CheckOrigin() const { return origin.Check("an RDMA device context"); }

  const Library& library;
  std::shared_ptr<ibv_context> context;
  std::shared_ptr<ibv_pd> pd;
  ibv_device_attr limits{};
  RdmaDeviceInfo info;
  Origin origin = {};
};

}  // namespace mori::verbs

// Membership of an IP multicast group, which rdma_cm arranges with the network.
#pragma once

#include "mori/verbs/internal/domain.h"
#include "mori/verbs/multicast.h"

namespace mori::verbs {

struct Membership {
  std::shared_ptr<rdma_cm_id> id;  // releasing it leaves the group
  int port = 0;
  uint16_t partition_index = 0;
  ibv_ah_attr path{};
  uint32_t destination = 0;
  uint32_t key = 0;
};

absl::StatusOr<Membership> JoinGroup(const Domain& domain, const RdmaMulticastOptions& options);

}  // namespace mori::verbs

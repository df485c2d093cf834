// How an agent is set up.
#pragma once

#include <optional>
#include <string>

#include "absl/time/time.h"

namespace mori {

// A link that is named is the only one used, also within a node.
enum class LinkChoice : uint8_t { kAuto = 0, kLocal = 1, kVerbs = 2, kTcp = 3, kLibfabric = 4 };

struct AgentOptions {
  // Port 0, or none, picks a free one. For peers on other machines, give one of this machine's
  // addresses, or 0.0.0.0 or [::] for all.
  std::string listen = "127.0.0.1:0";
  // What peers that have no descriptor must know. The default is MORI_TOKEN, or else a random one.
  std::string token;
  LinkChoice link = LinkChoice::kAuto;
  // How long to wait for a peer that makes no progress. The default is MORI_TIMEOUT.
  std::optional<absl::Duration> timeout;
  std::string rdma_devices;  // as MORI_RDMA_DEVICES, which is the default
  int queue_depth = 256;     // the depth of each RDMA connection
};

}  // namespace mori

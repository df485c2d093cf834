// The options of a Communicator.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "mori/device/device.h"

namespace mori {
namespace proxy {
struct Hooks;
}  // namespace proxy

struct CommunicatorOptions {
  // From Device::Open(). Null is the CPU.
  Device* device = nullptr;
  // How long any one wait for a peer may last. By default MORI_TIMEOUT, or else 120 s.
  std::optional<absl::Duration> timeout;
  // Ranks of one machine with different ids act as if on different nodes. By default MORI_NODE_ID.
  std::optional<std::string> node_id = {};
  // The most connections to each rank on another node, from 1 to 8, and the same on all ranks.
  // Different thread blocks use different ones. By default MORI_CONNECTIONS, or else one.
  std::optional<int> connections = {};

  // The rest is for mori's own layers.

  std::shared_ptr<const proxy::Hooks> hooks = nullptr;
  // The rank's RankLocation::island, and why it has one. A split or a shrink inherits both.
  std::string island = {};
  std::string no_peer_access = {};
};

}  // namespace mori

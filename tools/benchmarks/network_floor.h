// Plain sockets between the ranks of a benchmark on several nodes, which move as much as mori does.
#pragma once

#include <map>
#include <vector>

#include "tools/benchmarks/harness.h"
#include "tools/benchmarks/socket_stream.h"

namespace mori::bench {

// Its steps run on the host, and it must outlive them.
class NetworkFloor {
 public:
  explicit NetworkFloor(Harness& harness) : harness_(harness) {}

  // Collective. A step that sends each peer its bytes, and receives what the peers have for this
  // rank. A pair of ranks has as many connections as the communicator may have.
  absl::StatusOr<Step> Carrying(const std::map<int, int64_t>& bytes_by_peer);
  // Collective. A step of `laps` round trips of 8 bytes with `peer`, which must name this rank.
  absl::StatusOr<Step> RoundTrips(int peer, int laps);

 private:
  absl::StatusOr<std::map<int, int64_t>> BytesFromPeers(const std::map<int, int64_t>& to_peers);
  absl::Status Connect(std::vector<int> peers);

  Harness& harness_;
  std::map<int, std::vector<SocketStream>> streams_;  // by peer
};

}  // namespace mori::bench

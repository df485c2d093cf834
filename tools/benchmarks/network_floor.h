// What a benchmark on several nodes puts on the network, and plain sockets that move as much.
#pragma once

#include <vector>

#include "tools/benchmarks/harness.h"
#include "tools/benchmarks/socket_stream.h"

namespace mori::bench {

// All calls are collective.
class NetworkFloor {
 public:
  // Whether each rank has a partner on another node, which the floor needs.
  static bool Suits(const Nodes& nodes);
  // Makes as many connections to the partner as the communicator may have.
  static absl::StatusOr<NetworkFloor> Connect(Harness& harness);

  // The bytes that this rank's proxy sends for one `step`, with their frames.
  absl::StatusOr<int64_t> SentBy(const Step& step) const;

  // A step that sends the partner `sent_bytes`, and receives the partner's bytes. It runs on the
  // host, and this object must outlive it.
  absl::StatusOr<Step> Swapping(int64_t sent_bytes) const;
  // A step of `laps` round trips of 8 bytes. It runs on the host, and this object must outlive it.
  Step RoundTrips(int laps) const;

 private:
  NetworkFloor(Harness& harness, int partner) : harness_(&harness), partner_(partner) {}

  Harness* harness_;
  int partner_;
  std::vector<SocketStream> streams_;
};

}  // namespace mori::bench

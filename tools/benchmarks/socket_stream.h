// A plain TCP connection between two ranks: the floor of what crosses a network.
#pragma once

#include <map>
#include <span>

#include "absl/status/statusor.h"
#include "mori/base/fd.h"
#include "tools/benchmarks/harness.h"

namespace mori::bench {

class SocketStream {
 public:
  // What Swap() moves through one stream.
  struct Share {
    const SocketStream* stream;
    std::span<const char> out;
    std::span<char> in;
  };

  // Collective. The rank `peer` must pass this rank as its peer.
  static absl::StatusOr<SocketStream> Connect(Harness& harness, int peer);
  // Collective. Connect() for each of any number of `peers`.
  static absl::StatusOr<std::map<int, SocketStream>> ConnectAll(Harness& harness,
                                                                std::span<const int> peers);

  // Blocks until all of `data` is sent.
  absl::Status Send(std::span<const char> data) const;
  // Blocks until `data` is full.
  absl::Status Receive(std::span<char> data) const;
  // Sends and receives all of the `shares` at once.
  static absl::Status Swap(std::vector<Share> shares);

 private:
  explicit SocketStream(Fd socket) : socket_(std::move(socket)) {}

  Fd socket_;
};

}  // namespace mori::bench

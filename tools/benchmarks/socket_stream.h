// A plain TCP connection between two ranks: the floor of what crosses a network.
#pragma once

#include <span>

#include "absl/status/statusor.h"
#include "mori/base/fd.h"
#include "tools/benchmarks/harness.h"

namespace mori::bench {

class SocketStream {
 public:
  // Collective. The rank `peer` must pass this rank as its peer.
  static absl::StatusOr<SocketStream> Connect(Harness& harness, int peer);

  // Blocks until all of `data` is sent.
  absl::Status Send(std::span<const char> data) const;
  // Blocks until `data` is full.
  absl::Status Receive(std::span<char> data) const;
  // Sends and receives at once, an equal part of the bytes on each of the `streams`.
  static absl::Status Swap(std::span<const SocketStream> streams, std::span<const char> out,
                           std::span<char> in);

 private:
  explicit SocketStream(Fd socket) : socket_(std::move(socket)) {}

  Fd socket_;
};

}  // namespace mori::bench

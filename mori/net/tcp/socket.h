// An ordered stream of bytes in both directions: a TCP or Unix socket.
#pragma once

#include <sys/uio.h>

#include <span>

#include "absl/status/statusor.h"
#include "mori/base/fd.h"

namespace mori::net {

// Nothing blocks. After an error from Send(), what the peer has sent can still be received.
class Socket {
 public:
  explicit Socket(Fd fd) : fd_(std::move(fd)) {}
  virtual ~Socket() = default;

  // These give how many bytes they have moved, which may be none.
  virtual absl::StatusOr<size_t> Send(std::span<const iovec> parts);
  absl::StatusOr<size_t> Receive(std::span<const iovec> parts) const;

  // How many of the bytes that Send() has taken would be lost if this process ended now.
  size_t Unsent() const;
  int fd() const { return fd_.get(); }

 private:
  Fd fd_;
};

}  // namespace mori::net

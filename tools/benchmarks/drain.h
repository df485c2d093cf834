// A socket that can be told to discard what it is given, to time a proxy alone.
#pragma once

#include <atomic>
#include <memory>

#include "mori/net/tcp/socket.h"

namespace mori::bench {

class Drain final : public net::Socket {
 public:
  struct Control {
    std::atomic<bool> discards = false;  // it may change only while nothing is on its way
    std::atomic<int64_t> discarded_bytes = 0;
  };

  Drain(Fd fd, std::shared_ptr<Control> control)
      : Socket(std::move(fd)), control_(std::move(control)) {}

  absl::StatusOr<size_t> Send(std::span<const iovec> parts) override {
    if (!control_->discards) return Socket::Send(parts);
    size_t bytes = 0;
    for (const iovec& part : parts) bytes += part.iov_len;
    control_->discarded_bytes += static_cast<int64_t>(bytes);
    return bytes;
  }

 private:
  std::shared_ptr<Control> control_;
};

}  // namespace mori::bench

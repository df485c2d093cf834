// A socket that holds bytes back at random, and so reorders those of different connections.
#pragma once

#include <random>

#include "mori/base/deadline.h"
#include "mori/net/tcp/socket.h"

namespace mori::testing {

class Jitter final : public net::Socket {
 public:
  Jitter(Fd fd, uint32_t seed) : Socket(std::move(fd)), random_(seed) {}

  // Besides holding bytes back, Send() cuts what it sends at any byte.
  absl::StatusOr<size_t> Send(std::span<const iovec> parts) override {
    if (!held_.passed()) return 0;
    if (random_() % 4 == 0) held_ = Deadline(absl::Microseconds(random_() % 1500));
    if (random_() % 2 == 0) return Socket::Send(parts);
    const iovec part{parts[0].iov_base, 1 + random_() % parts[0].iov_len};
    return Socket::Send({&part, 1});
  }

 private:
  std::mt19937 random_;
  Deadline held_{absl::ZeroDuration()};
};

}  // namespace mori::testing

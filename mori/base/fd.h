// An owned file descriptor. In a forked child it is closed, and invalid.
#pragma once

#include <unistd.h>

#include <utility>

#include "mori/base/fork.h"

namespace mori {

class Fd {
 public:
  Fd() = default;
  // Takes over `fd`. To keep a forked child from ever having the descriptor, open it under a
  // ForkGuard.
  explicit Fd(int fd) : fd_(fd) {
    if (fd >= 0) ForkGuard().Withhold(fd);
  }
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)), origin_(other.origin_) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(origin_, other.origin_);
    return *this;
  }
  ~Fd() {
    if (!valid()) return;
    const ForkGuard guard;
    guard.Forget(fd_);
    close(fd_);
  }

  int get() const { return origin_.inherited() ? -1 : fd_; }
  bool valid() const { return get() >= 0; }

 private:
  int fd_ = -1;
  Origin origin_;
};

}  // namespace mori

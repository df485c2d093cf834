// A link that holds bytes back at random, and so reorders those of different connections.
#pragma once

#include <algorithm>
#include <random>

#include "mori/base/deadline.h"
#include "mori/proxy/conduit.h"

namespace mori::testing {

class Jitter final : public proxy::Conduit {
 public:
  Jitter(std::unique_ptr<Conduit> inner, uint32_t seed) : inner_(std::move(inner)), random_(seed) {}

  // Besides holding bytes back, Send() cuts what it sends at any byte.
  absl::StatusOr<size_t> Send(std::span<const iovec> parts) override {
    if (!held_.passed()) return 0;
    if (random_() % 4 == 0) held_ = Deadline(absl::Microseconds(random_() % 1500));
    if (random_() % 2 == 0) return inner_->Send(parts);
    const iovec part{parts[0].iov_base, 1 + random_() % parts[0].iov_len};
    return inner_->Send({&part, 1});
  }
  absl::StatusOr<size_t> Receive(std::span<const iovec> parts) override {
    return inner_->Receive(parts);
  }
  size_t Unsent() const override { return inner_->Unsent(); }
  pollfd PollEntry(bool sending, bool sleeps) override {
    return inner_->PollEntry(sending, sleeps);
  }

 private:
  std::unique_ptr<Conduit> inner_;
  std::mt19937 random_;
  Deadline held_{absl::ZeroDuration()};
};

}  // namespace mori::testing

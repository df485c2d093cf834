// A link that can be told to discard what it is given, to time a proxy alone.
#pragma once

#include <atomic>
#include <memory>

#include "mori/proxy/conduit.h"

namespace mori::bench {

class Drain final : public proxy::Conduit {
 public:
  // The drain discards while `*open` is true, which may change only while nothing is on its way.
  Drain(std::unique_ptr<Conduit> inner, std::shared_ptr<const std::atomic<bool>> open)
      : inner_(std::move(inner)), open_(std::move(open)) {}

  absl::StatusOr<size_t> Send(std::span<const iovec> parts) override {
    if (!*open_) return inner_->Send(parts);
    size_t bytes = 0;
    for (const iovec& part : parts) bytes += part.iov_len;
    return bytes;
  }
  absl::StatusOr<size_t> Receive(std::span<const iovec> parts) override {
    return inner_->Receive(parts);
  }
  pollfd PollEntry(bool sending, bool sleeps) override {
    return inner_->PollEntry(sending, sleeps);
  }

 private:
  std::unique_ptr<Conduit> inner_;
  std::shared_ptr<const std::atomic<bool>> open_;
};

}  // namespace mori::bench

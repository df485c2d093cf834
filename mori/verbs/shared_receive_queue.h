// Receive buffers that many endpoints share, and that are posted again without the user's help.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"

namespace mori {

namespace verbs {
class ReceivePool;
}

struct RdmaMessage {
  absl::string_view bytes;  // valid until the handler returns
  // The number of the endpoint that received the message, or of a multicast's sender.
  uint32_t endpoint = 0;
  std::optional<uint32_t> immediate;
  absl::Status status;  // a failure is of that endpoint alone
};

using RdmaMessageHandler = absl::FunctionRef<void(const RdmaMessage&)>;

struct RdmaSharedReceiveOptions {
  int buffers = 256;  // while all are taken, senders wait
  int buffer_bytes = 4096;
};

// Thread-safe. Copies share it.
class RdmaSharedReceiveQueue {
 public:
  explicit RdmaSharedReceiveQueue(std::shared_ptr<verbs::ReceivePool> pool)
      : pool_(std::move(pool)) {}

  // Waits up to `timeout` for a message, and passes all that have come to `handler`, in order.
  // Returns how many. No lock is held during `handler`, so it can call anything.
  absl::StatusOr<int> Receive(RdmaMessageHandler handler, absl::Duration timeout) const;

 private:
  friend class RdmaDeviceContext;

  std::shared_ptr<verbs::ReceivePool> pool_;
};

}  // namespace mori

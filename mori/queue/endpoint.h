// One end of a reliable connection, whose requests kernels post.
#pragma once

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "mori/base/fork.h"
#include "mori/queue/view.h"

namespace mori {

namespace queue {
class Backend;
}

// Thread-safe. Copies share one endpoint, and a copy must outlive the kernels that use it.
// Destroying the last copy ends its requests, and on a GPU waits for all running kernels.
class QueueEndpoint {
 public:
  explicit QueueEndpoint(std::shared_ptr<queue::Backend> backend);

  // For the calls of mori/queue/device.h.
  const QueueView& view() const;

  // Bytes for the peer's Connect(). With verbs, they are a serialized RdmaEndpointHandle, so the
  // peer can also be an RdmaEndpoint.
  std::string Handle() const;
  // Both sides call Connect(), before their kernels post anything but receives.
  absl::Status Connect(absl::string_view peer) const;

  // The first failure that a kernel has met, or an abort. It does not wait for kernels.
  absl::Status status() const;
  // Fails the endpoint, so that kernels stop waiting. Once it returns, no request reaches memory.
  void Abort() const;

 private:
  std::shared_ptr<queue::Backend> backend_;
  Origin origin_;
};

}  // namespace mori
